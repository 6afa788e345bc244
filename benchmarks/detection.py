"""Detection on the reference KITTI frames: accuracy, the evaluator, and speed beside Open3D-ML."""

import argparse
import csv
import json
import re
import shutil
import sys
from pathlib import Path

import yaml

from benchmarks.measure import PEERS, POINTMILL, SHARED, measure, print_header, print_row, run_parts

KITTI = SHARED / "data/kitti"
_STUDY_DRIVES = {f"2011_09_26_drive_{number:04}_sync" for number in (1, 5)}
_TIMING = """
import json, statistics, sys, time, pointmill
predictor, seconds = pointmill.Predictor(sys.argv[1], device="cpu"), []
list(predictor(sys.argv[3:5]))
for path in sys.argv[3:]:
    started = time.perf_counter()
    next(predictor(path, score_threshold=json.loads(sys.argv[2])))
    seconds.append(time.perf_counter() - started)
print(predictor.engine, 1000 * statistics.median(seconds))
"""


def score(run: Path, data: Path = KITTI) -> dict:
    """Of the last weights: the best were picked by the frames that are scored."""
    measure(POINTMILL, "export", run, "--checkpoint", "last.pt", "--out", run / "last")
    return json.loads(measure(POINTMILL, "evaluate", run / "last", data, "--json").stdout)["ap"]


def print_scores(title: str, ap: dict) -> None:
    figures = [*ap["Car"]["3d"].values(), *(ap["Car"][kind]["moderate"] for kind in ("bev", "2d"))]
    figures += [ap[name]["3d"]["moderate"] for name in ("Pedestrian", "Cyclist")]
    print_row(title, *(f"{figure:.1f}" for figure in figures))


def accuracy(out: Path, time: str, **_: object) -> None:
    cars = "3D easy", "3D moderate", "3D hard", "Bird's-eye moderate", "2D moderate"
    print_header("Car", *cars, "Pedestrian", "Cyclist")
    for backbone in ("pillars", "voxels"):
        run = out / backbone
        measure(
            POINTMILL, "train", KITTI, f"network.backbone={backbone}", "--time", time, "--out", run
        )
        print_scores(backbone, score(run))


def study(out: Path, time: str, settings: list[str], **_: object) -> None:
    """For choosing settings. Two of the training drives train, and the others score."""
    with (KITTI / "frames.tsv").open() as table:
        rows = [row for row in csv.DictReader(table, delimiter="\t") if row["split"] == "train"]
    config = {"data": {"path": str(KITTI)}}
    for split in ("train", "val"):
        frames = [
            int(r["frame"]) for r in rows if (r["raw_drive"] in _STUDY_DRIVES) == (split == "train")
        ]
        config["data"][split] = [{"options": {"frames": frames}}]
    out.mkdir(parents=True, exist_ok=True)
    (path := out / "study.yaml").write_text(yaml.safe_dump(config))
    measure(POINTMILL, "train", path, *settings, "--time", time, "--out", out / "study")


def evaluator(out: Path, **_: object) -> None:
    oracle = KITTI / "eval_oracle"
    for name in ("label_2", "results"):
        shutil.unpack_archive(oracle / f"{name}.tar.gz", out / name, filter="data")
    labels = next((out / "label_2").rglob("000000.txt")).parent
    (labels / "007480.txt").unlink()  # the official figures leave the last frame out
    command = POINTMILL, "evaluate", out / "results", labels, "--json"
    cold, warm = (measure(*command, NUMBA_CACHE_DIR=out / "numba") for _ in range(2))
    ours = json.loads(warm.stdout)["ap"]["Car"]
    official = json.loads((oracle / "expected_ap.json").read_text())["ap"]
    kinds = {"2d": "detection", "bev": "detection_ground", "3d": "detection_3d"}
    worst = max(
        abs(ap - official[n][level]["AP_R40"])
        for k, n in kinds.items()
        for level, ap in ours[k].items()
    )
    print(f"\nWithin {worst:.5f} AP, in {warm.seconds:.1f} s; {cold.seconds:.1f} s with compiling")


def scans(step: int = 1) -> list[Path]:
    names = (KITTI / "ImageSets/val.txt").read_text().split()
    return [KITTI / f"training/velodyne_reduced/{name}.bin" for name in names[::step]]


def published_pointpillars(out: Path) -> Path:
    config = SHARED / "data/configs/open3d-ml/ml3d/configs/pointpillars_kitti.yml"
    given = [f"dataset.dataset_path={KITTI}", "pipeline.batch_size=1", "--steps", 1]
    given += ["data.val.0.options.frames=[1]"]
    measure(POINTMILL, "train", config, *given, "--out", out / "pointpillars")
    return out / "pointpillars"


def time_peer(peer: Path, step: int = 1) -> tuple[float, int]:
    """It has random weights, and its time does not include reading the scan."""
    paths = scans(step)
    run = measure(peer, PEERS / "open3d_pointpillars.py", *paths, "--runs", len(paths))
    return float(re.search(r"TOTAL\s+([\d.]+)", run.stdout)[1]), run.peak_bytes


def time_scans(model: Path, step: int = 1, least: float | None = 0) -> tuple[str, float, int]:
    """The engine that `auto` takes, the median milliseconds, and the peak memory."""
    measure(POINTMILL, "bench", model, scans()[0])
    run = measure(sys.executable, "-c", _TIMING, model, json.dumps(least), *scans(step))
    engine, taken = run.stdout.split()
    return engine, float(taken), run.peak_bytes


def speed(out: Path, peer: Path | None, model: Path | None, **_: object) -> None:
    models = {
        "PointPillars, published": published_pointpillars(out),
        "The default": model or out / "pillars/last",
    }
    rows = {"Open3D-ML's PointPillars": ("PyTorch", *time_peer(peer))} if peer else {}
    rows |= {title: time_scans(path) for title, path in models.items()}
    print_header("Detector", "Engine", "Scan to boxes", "Peak memory", "Times as fast as the first")
    first = next(iter(rows.values()))[1]
    for title, (engine, taken, peak) in rows.items():
        print_row(title, engine, f"{taken:.1f} ms", f"{peak / 1e6:.0f} MB", f"{first / taken:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", default="10m")
    parser.add_argument("--settings", nargs="*", default=[], metavar="KEY=VALUE", help="to study")
    parser.add_argument("--model", type=Path, help="to time, in place of the one of `accuracy`")
    parser.add_argument("--peer", type=Path, metavar="PYTHON", help="an interpreter with Open3D-ML")
    run_parts(parser, [accuracy, study, evaluator, speed], "runs/detection")


if __name__ == "__main__":
    main()
