"""Time and memory from file to file, beside laspy's read and write and beside Open3D-ML."""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

import laspy
import numpy as np

from benchmarks.measure import (
    AERIAL,
    PEERS,
    POINTMILL,
    Measured,
    measure,
    print_header,
    print_machine,
    print_row,
    tool,
)
from benchmarks.stages import print_stages

VILLAGE, FOREST = AERIAL / "test/0563_6449_village.laz", AERIAL / "test/0737_6385_forest.laz"


def make_mosaic(path: Path, tile: Path, points: float, round_trip: bool) -> float | None:
    """Write the mosaic, with labels cleared, and give the seconds that laspy takes to copy it."""
    said = tool(
        "mosaic.py", path, "--tile", tile, "--points", points, *["--round-trip"] * round_trip
    )
    return float(said.split()[-2]) if round_trip else None


def shuffle(source: Path, target: Path) -> None:
    las = laspy.read(source)
    order = np.random.default_rng(0).permutation(len(las))
    with laspy.open(target, "w", header=las.header) as writer:
        for points in np.array_split(order, 100):
            writer.write_points(las.points[points])


def predict(model: Path, path: Path) -> Measured:
    measured = measure(POINTMILL, "predict", model, path, "--out", out := path.with_stem("out"))
    out.unlink()
    return measured


def report(name: str, path: Path, runs: list[Measured], round_trips: list[float]) -> None:
    with laspy.open(path) as reader:
        points = reader.header.point_count
    seconds = statistics.median(r.seconds for r in runs)
    peak = max(r.peak_bytes for r in runs)
    floor = statistics.median(round_trips) if round_trips else None
    beside = [f"{floor:.1f} s", f"{seconds / floor:.2f}"] if floor else ["", ""]
    rate = f"{round(points / seconds, -3):,.0f}"
    print_row(
        name, f"{points / 1e6:.1f} M", f"{seconds:.1f} s", *beside, rate, f"{peak / 1e6:.0f} MB"
    )


def compare_with_peer(python: Path, model: Path, folder: Path) -> None:
    """Both classify the village tile. The peer's speed does not depend on its training."""
    script = PEERS / "open3d_randlanet.py"
    weights = folder / "peer"
    path = folder / "tile.laz"
    make_mosaic(path, VILLAGE, 1, round_trip=False)
    data = ["--train", AERIAL / "val", "--val", AERIAL / "val"]
    classes = '{"2": 0, "5": 1, "3": 1, "4": 1, "6": 2}'
    measure(python, script, "train", *data, "--classes", classes, "--seconds", 55, "--out", weights)
    peer = measure(python, script, "predict", "--model", weights, path, folder / "peer.laz")
    ours = predict(model, path)
    report("Village tile", path, [ours], [])
    report("The same, Open3D-ML RandLA-Net", path, [peer], [])
    rate = re.search(r"([\d,]+) points per second", peer.stdout)[1]
    print(f"\nOpen3D-ML without its start-up: {rate} points/s")


def time_start_up(folder: Path) -> None:
    helps = statistics.median(measure(POINTMILL, "--help").seconds for _ in range(5))
    empty_caches = {"NUMBA_CACHE_DIR": folder / "numba", "POINTMILL_CACHE": folder / "cache"}
    demo = measure(POINTMILL, "demo", "--out", folder / "demo", **empty_caches)
    print(f"\n--help: {helps:.2f} s; first demo, compiling every kernel: {demo.seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=Path("aerial"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--large", action="store_true", help="add 100 M points; needs 12 GB of RAM")
    parser.add_argument("--peer", type=Path, metavar="PYTHON", help="an interpreter with Open3D-ML")
    args = parser.parse_args()

    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mosaics = {"Village": folder / "village.laz", "Forest": folder / "forest.laz"}
        measure(POINTMILL, "predict", args.model, FOREST, "--out", folder / "compiled.laz")
        print_header("File", "Points", "Time", "Round trip", "Ratio", "Points/s", "Peak memory")
        for (title, path), tile in zip(mosaics.items(), (VILLAGE, FOREST), strict=True):
            floors, runs = [], []
            for _ in range(args.repeats):
                floors.append(make_mosaic(path, tile, 1e7, round_trip=True))
                runs.append(predict(args.model, path))
            report(f"{title} mosaic", path, runs, floors)
        if args.large:
            large, shuffled = folder / "large.laz", folder / "shuffled.laz"
            make_mosaic(large, VILLAGE, 1e8, round_trip=False)
            report("Village mosaic", large, [predict(args.model, large)], [])
            shuffle(large, shuffled)
            report("The same, shuffled", shuffled, [predict(args.model, shuffled)], [])
        if args.peer:
            compare_with_peer(args.peer, args.model, folder)
        print_stages(args.model, FOREST, {"Village": VILLAGE, "Forest": FOREST})
        time_start_up(folder)


if __name__ == "__main__":
    main()
