"""Areas of a survey on a server, the cost of a slow network, and retiling beside PDAL."""

import argparse
import shutil
import statistics
from pathlib import Path

import laspy
import numpy as np

import pointmill
from benchmarks.measure import AERIAL, POINTMILL, measure, print_header, print_row, run_parts, tool
from benchmarks.orders import cleared
from tests.tiles import inside, table
from tests.web import serving

_HECTARES, _DELAY = 12, 0.05


def auckland(out: Path, large: Path) -> list[Path]:
    if not (folder := out / "auckland").exists():
        cleared(sorted(large.glob("auckland/*/*.laz")), folder)
    return sorted(folder.glob("*.laz"))


def hectares(out: Path, large: Path, copc: Path | None, **_: object) -> None:
    """Each lies around a random point of a random tile."""
    tiles, rng, boxes = auckland(out, large), np.random.default_rng(1), []
    copc = copc or pointmill.convert(tiles, out / "copc", grid=10**6, format="copc").outputs[0]
    for number in rng.choice(len(tiles), _HECTARES, replace=False):
        centre = rng.choice(laspy.read(tiles[number]).xyz)[:2].round()
        boxes.append([*centre - 50, *centre + 50])
    whole = measure(POINTMILL, "predict", "aerial", copc, "--out", out / "whole.laz").seconds
    pointmill.convert(out / "whole.laz", out / "whole", grid=500)
    print_header("Corner", "Points", "Same class", "Bytes fetched", "Requests", "Seconds")
    for box in boxes:
        expected = pointmill.convert(out / "whole", out / "expected", area=box).outputs
        with serving(copc.parent, delay=_DELAY) as site:
            area, result = ",".join(map(str, box)), out / f"hectares/{box[0]:.0f}_{box[1]:.0f}.laz"
            address = f"{site.url}/{copc.name}"
            run = measure(POINTMILL, "predict", "aerial", address, "--area", area, "--out", result)
        ours, theirs = (table(own, "gps_time", "classification") for own in ([result], expected))
        assert (ours[:, :4] == inside(theirs, box)[:, :4]).all()
        same, share = (ours[:, 4] == theirs[:, 4]).mean(), site.sent / copc.stat().st_size
        figures = f"{same:.2%}", f"{share:.1%}", len(site.requests), f"{run.seconds:.1f}"
        print_row(result.stem, f"{len(ours):,}", *figures)
    print(f"\nThe whole file takes {whole:.1f} s.")


def latency(out: Path, large: Path, runs: int, **_: object) -> None:
    labelled, small = out / "labelled", out / "small"
    pointmill.convert(sorted(large.glob("auckland/*/*.laz")), labelled)
    pointmill.convert(auckland(out, large)[:12], small, grid=150)
    jobs = {
        "`predict`, Auckland": (["predict", "aerial"], out / "auckland"),
        "`raster`, Auckland": (["raster"], labelled),
        "`convert --grid 700`, Auckland": (["convert", "--grid", 700], labelled),
        "`predict`, small tiles": (["predict", "aerial"], small),
    }
    print_header("Job", "Files", "Local", "From the server", "Ratio", "Requests")
    for name, (command, folder) in jobs.items():
        times: list[list[float]] = [[], []]
        paths = sorted(folder.glob("*.laz"))
        for _ in range(runs):
            with serving(folder, delay=_DELAY) as site:
                for own, inputs in zip(
                    times, (paths, [f"{site.url}/{p.name}" for p in paths]), strict=True
                ):
                    own.append(measure(POINTMILL, *command, *inputs, "--out", out / "done").seconds)
                    shutil.rmtree(out / "done")
        local, remote = map(statistics.median, times)
        figures = f"{local:.1f} s", f"{remote:.1f} s", f"{remote / local:.2f}"
        print_row(name, len(paths), *figures, len(site.requests))


def retiling(out: Path, large: Path, pdal: Path | None, **_: object) -> None:
    (out / "mosaic").mkdir(parents=True)
    village = AERIAL / "test/0563_6449_village.laz"
    tool("mosaic.py", out / "mosaic/a.laz", "--points", 10**8, "--tile", village)
    print_header("Input", "Grid", "Tiles", "pointmill", "Memory", "PDAL", "Memory", "Ratio")
    for folder, size in (
        (out / "mosaic", 500),
        (auckland(out, large)[0].parent, 700),
        (out / "auckland", 100),
    ):
        tiles, theirs = out / "tiles", ["", "", ""]
        ours = measure(POINTMILL, "convert", folder, "--out", tiles, "--grid", size)
        counts = sorted(laspy.open(path).header.point_count for path in tiles.glob("*.laz"))
        if pdal:
            shutil.rmtree(tiles)
            tiles.mkdir()
            grid = f"--length={size}", "--origin_x=0", "--origin_y=0", "--writers.las.forward=all"
            peer = measure(pdal, "tile", folder / "*.laz", tiles / "#.laz", *grid)
            assert sum(laspy.open(p).header.point_count for p in tiles.glob("*.laz")) == sum(counts)
            theirs = [
                f"{peer.seconds:.0f} s",
                f"{peer.peak_bytes / 1e6:,.0f} MB",
                f"{peer.seconds / ours.seconds:.1f}",
            ]
        shutil.rmtree(tiles)
        own = f"{ours.seconds:.1f} s", f"{ours.peak_bytes / 1e6:,.0f} MB"
        print_row(f"{folder.name}, {sum(counts) / 1e6:.0f} M", size, len(counts), *own, *theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=Path, required=True, help="the folder of the whole surveys")
    parser.add_argument("--copc", type=Path, help="Auckland, cleared, as another tool's COPC")
    parser.add_argument("--pdal", type=Path, default=shutil.which("pdal"))
    parser.add_argument("--runs", type=int, default=3)
    run_parts(parser, [hectares, latency, retiling], "runs/areas")
