"""Simulated drives in nuScenes' layout: its scores beside the devkit's, velocities, and fusion."""

import argparse
import json
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import pointmill
from benchmarks.measure import PEERS, POINTMILL, SHARED, measure, print_header, print_row, run_parts
from pointmill.boxes import Boxes
from pointmill.detection.camera_picture import camera_picture
from pointmill.detection.datasets.nuscenes import NuScenes
from pointmill.formats.boxes.nuscenes import ATTRIBUTES, CLASSES
from pointmill.formats.boxes.submission import read_submission, write_submission
from pointmill.formats.cameras import views_of
from pointmill.outputs import Output

_TWINS = "truck", "construction_vehicle"  # which differ only in colour
_STATES = sorted({state for pair in ATTRIBUTES.values() for state in pair})


def write_imperfect(root: Path, path: Path, seed: int, noise: float) -> None:
    """The true boxes with errors, some missed and some twice. Many scores are equal."""
    rng, samples = np.random.default_rng(seed), []
    for frame in NuScenes({"dataset": {"path": str(root)}}, "val"):
        true = frame.on_map.true
        found = true[
            rng.permutation(
                np.arange(len(true)).repeat(rng.choice(3, len(true), p=[0.2, 0.6, 0.2]))
            )
        ]
        count = len(found)
        values = found.values + noise * rng.normal(size=(count, 7)) * [1, 1, 0.2, 0, 0, 0, 0.5]
        values[:, 3:6] *= np.exp(noise * rng.normal(0, 0.2, (count, 3)))
        found = replace(
            found,
            values=values,
            names=np.where(rng.random(count) < 0.1, rng.choice(CLASSES, count), found.names),
            scores=rng.random(count).round(2),
            velocities=np.nan_to_num(found.velocities) + noise * rng.normal(size=(count, 2)),
            attributes=np.where(
                rng.random(count) < 0.2, rng.choice(_STATES, count), found.attributes
            ),
        )
        samples.append((frame.on_map.token, found))
    shuffled = [samples[number] for number in rng.permutation(len(samples))]
    write_submission(Output.unrecorded(path), shuffled, cameras=False)


def _simulated(root: Path, **options: object) -> Path:
    return root if root.exists() else pointmill.simulate(root, **options)


def _beside_devkit(title: str, python: Path, root: Path, submission: Path, model: Path) -> None:
    run = measure(python, PEERS / "nuscenes_devkit.py", root, submission, "mini_val")
    ours = measure(POINTMILL, "evaluate", model, root, "--json")
    sides = json.loads(ours.stdout), json.loads(run.stdout)
    figures = [f"{side[key]:.6f}" for key in ("map", "nds") for side in sides]
    gap = max(abs(sides[0][key] - sides[1][key]) for key in ("map", "nds"))
    print_row(title, *figures, f"{gap:.0e}", f"{ours.seconds:.1f}", f"{run.seconds:.1f}")


def scores(out: Path, devkit: Path | None, runs: Path | None, **_: object) -> None:
    if not devkit:
        sys.exit("Give --devkit, the Python of an environment with nuscenes-devkit.")
    root = _simulated(out / "long", scenes=3, seconds=20, seed=2, cameras=False)
    print_header("Results", "mAP", "devkit", "NDS", "devkit", "Difference", "Seconds", "devkit")
    for seed, noise in enumerate((0.1, 0.4, 1.2)):
        write_imperfect(root, path := out / "imperfect.json", seed, noise)
        _beside_devkit(f"Errors of {noise} m", devkit, root, path, path)
    if (model := (runs or out) / "CenterPoint").exists():
        measure(POINTMILL, "predict", model, root, "--suffix", "nuscenes", "--out", out / "own")
        _beside_devkit("A trained detector", devkit, root, out / "own/submission.json", model)


def _moving_error(model: Path, root: Path, out: Path) -> float:
    """The mean error of velocity on moving objects, by the best confident box within 2 m."""
    measure(POINTMILL, "predict", model, root, "--suffix", "nuscenes", "--out", out, "--overwrite")
    samples, errors = read_submission(out / "submission.json"), []
    for frame in NuScenes({"dataset": {"path": str(root)}}, "val"):
        true, found = frame.on_map.true[frame.on_map.counted], samples[frame.on_map.token]
        found = found[found.scores >= 0.5]
        for box in true[np.hypot(*true.velocities.T) > 0.1]:
            if len(near := found[np.hypot(*(found.values[:, :2] - box.center[:2]).T) < 2]):
                errors.append(np.hypot(*(near.velocities[0] - box.velocity)))
    return float(np.mean(errors))


def _row(title: str, model: Path, test: Path, out: Path) -> None:
    figures = json.loads(measure(POINTMILL, "evaluate", model, test, "--json").stdout)
    twins = [[*figures["nuscenes"]["classes"][name]["ap"].values()] for name in _TWINS]
    errors = figures["nuscenes"]["errors"]["velocity"], _moving_error(model, test, out / "moving")
    predictor, seconds = pointmill.Predictor(model), []
    predictor.warmup()
    for path in sorted(test.glob("samples/LIDAR_TOP/*"))[:40]:
        started = time.perf_counter()
        next(predictor(path))
        seconds.append(time.perf_counter() - started)
    shares = (f"{100 * own:.1f}" for own in (figures["nds"], figures["map"], np.mean(twins)))
    print_row(
        title, *shares, *(f"{e:.2f}" for e in errors), f"{1000 * statistics.median(seconds):.0f}"
    )


def train(out: Path, time: str, **_: object) -> None:
    data = _simulated(out / "drives")
    for name in ("CenterPoint", "BEVFusion"):
        arguments = f"network.name={name}", "--time", time, "--out", out / name, "--overwrite"
        measure(POINTMILL, "train", data, *arguments)


def accuracy(out: Path, runs: Path | None, **_: object) -> None:
    """On drives of another seed, which have had no say in any choice."""
    test = _simulated(out / "test", scenes=6, seconds=10, seed=1)
    (test / "ImageSets/val.txt").write_text(
        "\n".join(own["name"] for own in json.loads((test / "v1.0-mini/scene.json").read_text()))
    )
    print_header("Detector", "NDS", "mAP", "AP of twins", "Velocity", "If moving", "ms a scan")
    for name in ("CenterPoint", "BEVFusion"):
        _row(name, (runs or out) / name, test, out)
    for title, pattern in (("without CAM_FRONT", "CAM_FRONT"), ("with no camera", "CAM_*")):
        hidden = {own: own.with_name(f".{own.name}") for own in (test / "samples").glob(pattern)}
        try:
            for folder, away in hidden.items():
                folder.rename(away)
            _row(f"BEVFusion {title}", (runs or out) / "BEVFusion", test, out)
        finally:
            for folder, away in hidden.items():
                away.rename(folder)


def picture(out: Path, **_: object) -> None:
    """The one real frame, with its points and true boxes over its six images."""
    frame = NuScenes({"dataset": {"path": str(SHARED / "data/nuscenes")}}, "val")[0]
    boxes: Boxes = frame.boxes[np.isin(frame.boxes.names, CLASSES)]
    views, nothing = views_of(SHARED / "data/nuscenes_cameras"), Image.new("RGB", (1, 1))
    out.mkdir(parents=True, exist_ok=True)
    camera_picture(frame.cloud().xyz, boxes, CLASSES, views, nothing).save(out / "real.png")
    print(out / "real.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devkit", type=Path, help="the Python that has nuscenes-devkit")
    parser.add_argument("--time", default="10m")
    parser.add_argument("--runs", type=Path, help="the --out of an earlier `train`")
    run_parts(parser, [train, accuracy, scores, picture], "runs/driving")
