"""How the time of a batch grows with its number of files."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import POINTMILL, measure, print_header, print_machine, print_row
from pointmill import PointCloud
from pointmill.datasets.simulated import simulate
from pointmill.formats import write

SIDE = 10  # metres


def write_tiles(folder: Path, count: int) -> None:
    """Copies of one tiny simulated tile, side by side in a square, so that each has neighbours."""
    tile, across = simulate(SIDE, 2), int(np.ceil(count**0.5))
    for number in range(count):
        shift = np.array([*divmod(number, across), 0]) * SIDE
        write(folder / f"{number:05}.laz", PointCloud(tile.xyz + shift, tile.fields))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[1_000, 10_000])
    counts = parser.parse_args().files

    print_machine()
    with tempfile.TemporaryDirectory() as name:
        rows = []
        for count in [1, *counts]:  # the first compiles the kernels
            write_tiles(tiles := Path(name, f"in{count}"), count)
            command = POINTMILL, "predict", "aerial", tiles, "--out", Path(name, f"out{count}")
            rows.append((count, *(measure(*command, "--engine", "onnxruntime") for _ in range(2))))
    print_header("Files", "Time", "Rerun, which skips all", "Peak memory")
    for count, first, again in rows[1:]:
        times = f"{first.seconds:.1f} s", f"{again.seconds:.1f} s"
        print_row(f"{count:,}", *times, f"{first.peak_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
