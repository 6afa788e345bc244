"""Train on the aerial benchmark from scratch, and score the test tiles."""

import argparse
import json
import shutil
import statistics
from pathlib import Path

import laspy
import numpy as np

from benchmarks.measure import (
    AERIAL,
    CLASSES,
    POINTMILL,
    measure,
    print_header,
    print_machine,
    print_row,
    tool,
)


def copy_tiles(source: Path, target: Path, density: float | None, clear: bool) -> Path:
    """Copies of the tiles, thinned at random to a density, with or without their labels."""
    target.mkdir(parents=True)
    for path in sorted(source.glob("*.la[sz]")):
        las = laspy.read(path)
        if density:
            area = 25 * len(np.unique(las.xyz[:, :2] // 5, axis=0))
            las.points = las.points[
                np.random.default_rng(0).random(len(las)) < density * area / len(las)
            ]
        if clear:
            las.classification[:] = 1
        las.write(target / path.name)
    return target


def train_and_score(data: Path, run: Path, time: str, seed: int) -> float:
    """From an empty cache, so that the budget pays for reading the data."""
    options = [*CLASSES, "--time", time, "--seed", seed, "--out", run]
    measure(POINTMILL, "train", data, *options, POINTMILL_CACHE=run / "cache")
    shutil.rmtree(run / "cache")
    return score(data, run)


def score(data: Path, run: Path) -> float:
    cleared = copy_tiles(data / "test", run / "cleared", None, clear=True)
    measure(POINTMILL, "predict", run, cleared, "--out", run / "classified")
    pooled = tool("score.py", data / "test", run / "classified").splitlines()[-1].split()
    own = json.loads(measure(POINTMILL, "evaluate", run, data / "test", "--json").stdout)
    scores = [pooled[pooled.index(name) + 1] for name in ("ground", "vegetation", "building")]
    print_row(run.name, *scores, pooled[-1], f"{own['miou']:.2f}")
    return float(pooled[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--time", default="5m")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--densities", type=float, nargs="*", default=[2, 0.2])
    parser.add_argument("--thinned-time", default="1m")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists; remove it or name another --out")

    print_machine()
    print_header("Run", "Ground", "Vegetation", "Building", "mIoU", "`evaluate`")
    runs = [args.out / f"seed-{seed}" for seed in args.seeds]
    scores = [
        train_and_score(AERIAL, r, args.time, s) for r, s in zip(runs, args.seeds, strict=True)
    ]
    for density in args.densities:
        data = args.out / f"data-{density:g}"
        for split in ("train", "val", "test"):
            copy_tiles(AERIAL / split, data / split, density, clear=False)
        train_and_score(data, args.out / f"density-{density:g}", args.thinned_time, args.seeds[0])
    print(f"\nMedian mIoU of the seeds: {statistics.median(scores):.1f}")


if __name__ == "__main__":
    main()
