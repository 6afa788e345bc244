"""What int8 costs and gains, for segmentation and for detection."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import accuracy, detection
from benchmarks.measure import (
    AERIAL,
    CLASSES,
    POINTMILL,
    measure,
    print_header,
    print_row,
    run_parts,
    tool,
)
from benchmarks.speed import VILLAGE, make_mosaic
from pointmill.runtime.trials import integer_instructions

_MODES = {"ptq": ["--mode", "ptq"], "qat": ["--mode", "qat", "--time", "2m"]}
_ENGINES = ("onnxruntime", "openvino")
_ROUNDS = 5
_AGREEMENT = """
import sys, pointmill
from pointmill.pipelines import SemanticSegmentation
cloud = pointmill.read(sys.argv[2])
pipeline = SemanticSegmentation(sys.argv[1], device="cpu")
ours = pipeline.run_inference({"point": cloud.xyz, **cloud.fields})
for engine in sys.argv[3:]:
    scores = next(pointmill.Predictor(sys.argv[1], engine=engine, keep=())(cloud)).scores
    print(engine, f"{(scores.argmax(axis=1) == ours['predict_labels']).mean():.2%}")
"""


def variants(run: Path, out: Path) -> dict[str, Path]:
    for name, options in _MODES.items():
        measure(POINTMILL, "quantize", run, *options, "--out", out / name)
    return {"float32": run, **{name: out / name for name in _MODES}}


def graph_size(run: Path) -> str:
    size = json.loads(measure(POINTMILL, "inspect", run / "model", "--json").stdout)["bytes"]
    return f"{size / 1e3:,.0f} kB"


def timings(runs: dict[str, Path], sample: Path, job: Callable[[Path], float]) -> np.ndarray:
    """For each run, the network's milliseconds on each engine, and then the job's time.

    They are medians of several rounds, in which the runs take turns.
    """

    def once(run: Path) -> list[float]:
        engines = json.loads(measure(POINTMILL, "bench", run, sample, "--json").stdout)["engines"]
        engines = [engine for engine in engines if engine["engine"] != "fused"]  # it has no int8
        return [*(1e3 * e["seconds"] if e["agrees"] else np.nan for e in engines), job(run)]

    return np.median([[once(run) for run in runs.values()] for _ in range(_ROUNDS)], axis=0)


def segmentation(out: Path, segmenter: Path | None, **_: object) -> None:
    if segmenter is None:
        segmenter = out / "aerial"
        measure(POINTMILL, "train", AERIAL, *CLASSES, "--time", "2m", "--out", segmenter)
    runs = variants(segmenter, out / "segmentation")
    cleared = accuracy.copy_tiles(AERIAL / "test", out / "cleared", None, clear=True)
    make_mosaic(mosaic := out / "mosaic.laz", VILLAGE, 5e6, round_trip=False)

    def classify(run: Path) -> float:
        return measure(POINTMILL, "predict", run, mosaic, "--out", out / "out.laz").seconds

    times = timings(runs, VILLAGE, classify)
    print_header("Segmentation", "Test mIoU", "Graph", *_ENGINES, "5 M points, file to file")
    for (name, run), (*network, whole) in zip(runs.items(), times, strict=True):
        measure(POINTMILL, "predict", run, cleared, "--out", out / name)
        miou = tool("score.py", AERIAL / "test", out / name).split()[-1]
        cells = (f"{taken:.1f} ms" for taken in network)
        print_row(name, miou, graph_size(run), *cells, f"{whole:.1f} s")
    agreement = measure(sys.executable, "-c", _AGREEMENT, runs["qat"], VILLAGE, *_ENGINES).stdout
    print(f"\nLabels as in PyTorch: {', '.join(agreement.splitlines())}")


def boxes(out: Path, detector: Path | None, **_: object) -> None:
    if detector is None:
        detector = out / "kitti"
        measure(POINTMILL, "train", detection.KITTI, "--time", "10m", "--out", detector)
    runs = variants(detector, out / "detection")
    times = timings(runs, detection.scans()[0], lambda run: detection.time_scans(run)[1])
    print_header("Detection", "Car 3D AP", "Graph", *_ENGINES, "Scan to boxes")
    for (name, run), row in zip(runs.items(), times, strict=True):
        evaluation = measure(POINTMILL, "evaluate", run, detection.KITTI, "--json")
        ap = json.loads(evaluation.stdout)["ap"]["Car"]["3d"]["moderate"]
        print_row(name, f"{ap:.1f}", graph_size(run), *(f"{taken:.1f} ms" for taken in row))


def full_size(out: Path, peer: Path | None, **_: object) -> None:
    """For speed alone, so it is all but untrained, and its tolerance is lifted."""
    run = detection.published_pointpillars(out)
    everything = "quantization.tolerance=1e9", "quantization.batches=1"
    measure(POINTMILL, "quantize", run, *everything, "--out", out / "pointpillars-int8")
    print_header("PointPillars", "Engine", "Scan to boxes")
    if peer:
        print_row("Open3D-ML's", "PyTorch", f"{detection.time_peer(peer, 4)[0]:.0f} ms")
    for name, path in {"float32": run, "int8": out / "pointpillars-int8"}.items():
        engine, taken, _memory = detection.time_scans(path, 4)
        print_row(name, engine, f"{taken:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--segmenter", type=Path, metavar="RUN", help="in place of training one")
    parser.add_argument("--detector", type=Path, metavar="RUN", help="likewise")
    parser.add_argument("--peer", type=Path, metavar="PYTHON", help="an interpreter with Open3D-ML")
    print(integer_instructions())
    run_parts(parser, [segmentation, boxes, full_size], "runs/quantization")


if __name__ == "__main__":
    main()
