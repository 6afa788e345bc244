"""Training, export and prediction on a GPU, each checked and timed beside the CPU.

All data is simulated. A step that fails does not stop the others, and the status is then 1.
With `--device cpu` it tests only this script.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import pointmill
from benchmarks.measure import POINTMILL, print_header, print_machine, print_row
from pointmill.cloud import concatenate_clouds
from pointmill.datasets.simulated import simulate
from pointmill.formats import write
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.run_folder import Run
from tests.clouds import moved
from tests.drives import write_drives

_CLASSES = ["--class", "ground=2", "--class", "vegetation=5", "--class", "building=6"]
_LEAST_MIOU, _LEAST_AGREEMENT = 70, 0.999
_DEADLINE = time.monotonic() + 460  # so that even a step which hangs ends within 8 minutes


class CheckError(Exception):
    """A step failed, or gave a wrong result."""


def require(holds: bool, figures: str) -> str:
    if not holds:
        raise CheckError(figures)
    return figures


def command(*arguments: object) -> str:
    """Run pointmill, and give its stdout."""
    words, left = [POINTMILL, *map(str, arguments)], _DEADLINE - time.monotonic()
    done = subprocess.run(words, capture_output=True, text=True, timeout=left)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        raise CheckError(f"status {done.returncode}: {done.stderr.strip().splitlines()[-1:]}")
    return done.stdout


def write_data(folder: Path) -> None:
    for seed, split in enumerate(["train"] * 3 + ["val"]):
        write(folder / f"tiles/{split}/{seed}.laz", moved(simulate(100, 8, seed), 1000 * seed, 0))
    town = simulate(160, 8, 11)
    town.fields["classification"][:] = 0
    copies = [moved(town, 160 * (n % 3), 160 * (n // 3)) for n in range(9)]
    write(folder / "survey.laz", concatenate_clouds(copies))
    write_drives(folder / "drives")


def train(data: Path, out: Path, device: str, *options: object) -> str:
    command("train", data, *options, "--device", device, "--time", "25s", "--out", out)
    progress = Checkpoint.load(out / "checkpoints/last.pt").training["progress"]
    steps, scores = f"{progress['step']} steps in 25 s", Run(out).metrics
    if "miou" in scores:
        return require(scores["miou"] > _LEAST_MIOU, f"{steps}, mIoU {scores['miou']:.1f}")
    losses = progress["history"]["train/loss"][1]
    return require(losses[-1] < losses[0], f"{steps}, loss {losses[0]:.2f} to {losses[-1]:.2f}")


def export(run: Path) -> str:
    command("export", run, "--checkpoint", "last.pt", "--out", run.with_name("exported"))
    points = len(next(pointmill.Predictor(run.with_name("exported"))(simulate(40, 8, 0))).labels)
    return require(points > 0, "the bundle gives the trained network's output")


def predict(model: object, source: Path, out: Path, device: str, engine: str) -> dict:
    """The report. It fails to parse if an engine prints to stdout."""
    options = "--device", device, "--engine", engine, "--json"
    report = json.loads(command("predict", model, source, "--out", out, *options))
    require(report["device"].startswith(device), f"it ran on {report['device']}")
    return report


def classify(folder: Path, name: str, device: str, engine: str) -> str:
    report = predict("aerial", folder / "survey.laz", folder / f"{name}.laz", device, engine)
    ours, reference = (
        pointmill.read(folder / f"{own}.laz").fields["classification"] for own in (name, "floor")
    )
    same = float(np.mean(ours == reference))
    figures = f"{len(ours):,} points on {report['engine']}, {same:.3%} as on the CPU"
    return require(same > _LEAST_AGREEMENT, figures)


def detect(folder: Path, device: str) -> str:
    """Each scan has a canvas of another shape."""
    scores, times = [], []
    for own in (device, "cpu"):
        predictor = pointmill.Predictor(folder / "detector", device=own, score_threshold=0.05)
        started, results = time.perf_counter(), list(predictor(folder / "drives/val"))
        times.append(1000 * (time.perf_counter() - started) / len(results))
        scores.append([max((box.score for box in r.boxes), default=0) for r in results])
    error = float(np.abs(np.subtract(*scores)).max())
    figures = f"{times[0]:.0f} ms a scan, {times[1]:.0f} on the CPU; scores off by {error:.1g}"
    return require(error < 0.01 < max(scores[1]), figures)


def steps_for(folder: Path, device: str) -> dict[str, Callable[[], str]]:
    segmenter = partial(train, folder / "tiles")
    steps = {
        "Classify on the CPU": partial(classify, folder, "floor", "cpu", "auto"),
        "Classify": partial(classify, folder, "ours", device, "onnxruntime"),
        "Train on the CPU": partial(segmenter, folder / "floor", "cpu", *_CLASSES),
        "Train": partial(segmenter, folder / "run", device, *_CLASSES),
        "Export": partial(export, folder / "run"),
        "Train a detector": partial(train, folder / "drives", folder / "detector", device),
        "Detect": partial(detect, folder, device),
    }
    if device != "cpu" and torch.cuda.device_count() > 1:
        steps["Classify on cuda:1"] = partial(classify, folder, "second", "cuda:1", "onnxruntime")
        steps["Train on cuda:1"] = partial(segmenter, folder / "second", "cuda:1", *_CLASSES)
        both = *_CLASSES, "--processes", 2
        steps["Train on two GPUs"] = partial(segmenter, folder / "both", "cuda", *both)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tensorrt", action="store_true", help="also classify with TensorRT")
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Check the driver, and that PyTorch is a CUDA build.")
    print_machine()
    print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep="\n")
    failed = False
    with tempfile.TemporaryDirectory() as name:
        write_data(folder := Path(name))
        steps = steps_for(folder, args.device)
        if args.tensorrt:
            steps["TensorRT"] = partial(classify, folder, "plan", args.device, "tensorrt")
        command("predict", "aerial", folder / "tiles/val", "--out", folder / "compiled")
        print_header(f"Step, on {args.device}", "Outcome", "Time", "Figures")
        for title, step in steps.items():
            started = time.perf_counter()
            try:
                outcome, figures = "passed", step()
            except Exception as error:
                outcome, figures, failed = "FAILED", repr(error), True
            print_row(title, outcome, f"{time.perf_counter() - started:.1f} s", figures)
    sys.exit(failed)


if __name__ == "__main__":
    main()
