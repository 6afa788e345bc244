"""The tracker on KITTI's drives with PointRCNN's detections, scored by AB3DMOT's evaluator.

DATA has the folders Car, Pedestrian and Cyclist of detections. AB3DMOT is a checkout of
github.com/xinshuoweng/AB3DMOT, which has the evaluator, the labels and the calibrations.
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import print_header, print_row, run_parts
from pointmill import Box, Tracker
from pointmill.boxes import Boxes
from pointmill.formats.boxes.kitti import SCORED, Camera, Objects

REPORTING = 1, 6, 8, 10, 12, 13, 14, 15, 16, 18, 19
DRIVES = {"reporting": REPORTING, "tuning": [n for n in range(21) if n not in REPORTING]}
RATE = 10

# The evaluator works out each overlap again for each of 40 thresholds. A cache changes no figure.
# It imports its author's toolbox without using it, and has kernels that only an old Numba compiles.
_EVALUATE = """
import functools, os, runpy, sys, unittest.mock
os.environ["NUMBA_DISABLE_JIT"] = "1"
sys.modules["xinshuo_io"] = unittest.mock.Mock()
from AB3DMOT_libs import dist_metrics
dist_metrics.iou = functools.cache(dist_metrics.iou)
sys.path.insert(0, "scripts/KITTI")
runpy.run_path("scripts/KITTI/evaluate.py", run_name="__main__")
"""
_FIGURES = {"MOTA": r"\(MOTA\)", "MOTP": r"\(MOTP\)"}
_COUNTS = "ID-switches", "Fragmentations", "False Positives", "False Negatives"


def detections(data: Path, ab3dmot: Path, name: str) -> tuple[Camera, list[list[Box]]]:
    """A drive's camera, and each scan's boxes of all classes in the lidar's frame."""
    camera = Camera.read(ab3dmot / "data/KITTI/mini/training/calib" / name)
    count = np.loadtxt(ab3dmot / "scripts/KITTI/label" / name, int, usecols=0).max() + 1
    scans: list[list[Box]] = [[] for _ in range(count)]
    for kind in SCORED:
        # A row has the frame, the type, the 2D box, the score, the 3D box and alpha.
        rows = np.loadtxt(data / kind / name, delimiter=",", ndmin=2)
        objects = Objects(
            np.full(len(rows), kind), rows[:, [1, 1, 14, *range(2, 6), *range(7, 14), 6]]
        )
        for frame, box in zip(rows[:, 0].astype(int), camera.boxes(objects), strict=True):
            scans[frame].append(box)
    return camera, scans


def accuracy(out: Path, data: Path, ab3dmot: Path, drives: str, tolerant: bool) -> None:
    shutil.copytree(ab3dmot / "scripts/KITTI", out / "scripts/KITTI")
    (results := out / "results/KITTI/pointmill/data_0").mkdir(parents=True)
    listing = []
    for number in DRIVES[drives]:
        camera, scans = detections(data, ab3dmot, name := f"{number:04}.txt")
        tracker = Tracker()
        with (results / name).open("w") as stream:
            for frame, boxes in enumerate(scans):
                tracked = Boxes.gather(tracker.update(boxes, frame / RATE))
                stream.write(camera.tracking_text(frame, tracked))
        listing.append(f"{number:04} empty 0 {len(scans)}\n")
    (out / "scripts/KITTI/evaluate_tracking.seqmap.val").write_text("".join(listing))
    shutil.copytree(ab3dmot / "AB3DMOT_libs", out / "AB3DMOT_libs")
    if tolerant:
        script, test = out / "scripts/KITTI/evaluate.py", "average_score < threshold"
        script.write_text(script.read_text().replace(test, f"{test} - 1e-9"))
    command = [sys.executable, "-W", "ignore", "-c", _EVALUATE, "pointmill", "1", "3D", "0.25"]
    subprocess.run(command, cwd=out, check=True, stdout=subprocess.DEVNULL)

    print_header("Class", "sAMOTA", *_FIGURES, *_COUNTS)
    for kind in SCORED:
        text = (results.parent / f"summary_{kind.lower()}_average_eval3D.txt").read_text()
        labels = ["sAMOTA +AMOTA +AMOTP", *_FIGURES.values(), *(f"\n{c}" for c in _COUNTS)]
        values = [re.findall(rf"{label}\s+([-\d.]+)", text)[0] for label in labels]
        print_row(kind, *(f"{100 * float(value):.2f}" for value in values[:3]), *values[3:])


def crowd(count: int, scans: int = 100) -> list[list[Box]]:
    """Cars that drive at random, with 100 m² for each. A tenth of the boxes are missed."""
    rng = np.random.default_rng(0)
    starts = rng.uniform(-5, 5, (count, 2)) * count**0.5
    velocities = rng.normal(0, 3, (count, 2))
    rest = np.tile([-1, 4.2, 1.8, 1.5], (count, 1)), np.arctan2(*velocities.T[::-1])
    centres = starts + velocities * np.arange(scans)[:, None, None] / RATE
    centres += rng.normal(0, 0.1, centres.shape)
    found = (Boxes.of(np.column_stack([xy, *rest]), ["Car"] * count, 0.9) for xy in centres)
    return [list(boxes[rng.random(count) > 0.1]) for boxes in found]


def speed(data: Path, ab3dmot: Path, drives: str, **_: object) -> None:
    cases = {"KITTI": [detections(data, ab3dmot, f"{n:04}.txt")[1] for n in DRIVES[drives]]}
    cases |= {f"{count} simulated cars": [crowd(count)] for count in (100, 200, 500)}
    print_header("Scans", "Boxes in a scan", "Mean ms", "99th percentile", "Mean ms with poses")
    for title, own in cases.items():
        plain, posed = _milliseconds(own, None), _milliseconds(own, np.eye(4))
        boxes = np.mean([len(boxes) for scans in own for boxes in scans])
        times = plain.mean(), np.quantile(plain, 0.99), posed.mean()
        print_row(title, f"{boxes:.0f}", *(f"{each:.2f}" for each in times))


def _milliseconds(drives: list[list[list[Box]]], pose: np.ndarray | None) -> np.ndarray:
    seconds = []
    for scans in drives:
        tracker = Tracker()
        for frame, boxes in enumerate(scans):
            started = time.perf_counter()
            tracker.update(boxes, frame / RATE, pose)
            seconds.append(time.perf_counter() - started)
    return 1000 * np.array(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("ab3dmot", type=Path, metavar="AB3DMOT")
    parser.add_argument("--drives", choices=DRIVES, default="reporting")
    parser.add_argument(
        "--tolerant", action="store_true", help="keep a track that ties with the threshold"
    )
    run_parts(parser, [accuracy, speed], "build/tracking")
