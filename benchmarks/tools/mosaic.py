"""Make a large benchmark file by laying copies of a real tile side by side.

Classes are cleared. With --round-trip, also time laspy reading the result and writing it back in
chunks: the least that any LAZ-to-LAZ classifier has to do.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import laspy


def write_mosaic(tile: Path, out: Path, points: float) -> int:
    las = laspy.read(tile)
    las.classification[:] = 1
    x, y = las.X.copy(), las.Y.copy()
    width, height = int(x.max() - x.min()) + 1, int(y.max() - y.min()) + 1
    copies = math.ceil(points / len(x))
    columns = math.ceil(math.sqrt(copies))
    with laspy.open(out, mode="w", header=las.header) as writer:
        for copy in range(copies):
            las.X, las.Y = x + copy % columns * width, y + copy // columns * height
            writer.write_points(las.points)
    return copies * len(x)


def round_trip_seconds(path: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        with (
            laspy.open(path) as reader,
            laspy.open(Path(folder) / path.name, mode="w", header=reader.header) as writer,
        ):
            for chunk in reader.chunk_iterator(1_000_000):
                writer.write_points(chunk)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--points", type=float, default=1e7)
    parser.add_argument("--tile", type=Path, required=True)
    parser.add_argument("--round-trip", action="store_true")
    args = parser.parse_args()
    print(f"{write_mosaic(args.tile, args.out, args.points):,} points in {args.out}")
    if args.round_trip:
        print(f"round trip {round_trip_seconds(args.out):.2f} s")


if __name__ == "__main__":
    main()
