"""Whole orders beside lasR and laspy's round trip, and how their time grows and shrinks."""

import argparse
import json
import shutil
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import laspy
import numpy as np

from benchmarks.measure import POINTMILL, SHARED, measure, print_header, print_row, run_parts
from benchmarks.products import write_mosaic
from benchmarks.speed import FOREST, VILLAGE

_LASR = SHARED / "peers/lasr_jobs.py"
_AS_LASR = "--product=points,dtm,dsm,chm,trees"

Command = Callable[[Path], Sequence[object]]  # takes the folder to write to


def write_cut(source: Path, folder: Path, side: int) -> None:
    las = laspy.read(source)
    x, y = (side * (own - own.min()).astype(float) // (np.ptp(own) + 1) for own in (las.X, las.Y))
    folder.mkdir(parents=True)
    for number in range(side**2):
        las[x * side + y == number].write(folder / f"{number}.laz")


def cleared(tiles: Sequence[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    for tile in tiles:
        las = laspy.read(tile)
        las.classification[:] = 1
        las.write(folder / tile.name)


def surveys(out: Path, survey: Path | None) -> dict[str, tuple[list[Path], list[Path]]]:
    """For each survey, its files with the producer's classes and with none. They are made once."""
    found = {}
    for name, tile in {"Village": VILLAGE, "Forest": FOREST}.items():
        if not (folder := out / name).exists():
            write_cut(write_mosaic(folder / "whole.laz", tile, 1e7), folder / "classified", 2)
        found[name] = sorted(folder.glob("classified/*.laz"))
    found |= {survey.name.title(): sorted(survey.rglob("*.laz"))} if survey else {}
    for name, tiles in found.items():
        if not (out / name / "raw").exists():
            cleared(tiles, out / name / "raw")
    return {name: (own, sorted((out / name).glob("raw/*.laz"))) for name, own in found.items()}


def medians(commands: Mapping[str, Command], out: Path, runs: int) -> dict[str, float]:
    """Seconds of interleaved runs, each into an empty folder."""
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            seconds[name].append(measure(*command(out / "result")).seconds)
            shutil.rmtree(out / "result")
    return {name: statistics.median(own) for name, own in seconds.items()}


def round_trip(tiles: Sequence[Path], out: Path) -> float:
    started = time.perf_counter()
    for tile in tiles:
        with laspy.open(tile) as reader, laspy.open(out, "w", header=reader.header) as writer:
            for points in reader.chunk_iterator(1_000_000):
                writer.write_points(points)
    return time.perf_counter() - started


def ours(*words: object, name: str = "") -> Command:
    return lambda out: [POINTMILL, *words, "--units=m", "--out", f"{out}/{name}"]


def peer(out: Path, lasr: Path | None, survey: Path | None, runs: int) -> None:
    measure(*ours("deliver", VILLAGE, "--height")(out / "compiled"))
    rows = []
    for name, (classified, raw) in surveys(out, survey).items():
        jobs = {
            "order": (ours("deliver", *raw, _AS_LASR), raw),
            "dtm": (ours("raster", *classified, "--water=none"), classified),
            "dtm, with flat water": (ours("raster", *classified), classified),
            "trees": (ours("trees", *classified, name="trees.gpkg"), classified),
        }
        for job, (command, files) in jobs.items():
            own_job = job.partition(",")[0]
            theirs = {"lasR": lambda to: [lasr, _LASR, own_job, to, *files]} if lasr else {}  # noqa: B023
            seconds = medians({"ours": command, **theirs}, out, runs)
            own, other = seconds["ours"], seconds.get("lasR", np.nan)
            rows.append((name, job, f"{own:.1f} s", f"{other:.1f} s", f"{other / own:.1f}"))
    print_header("Survey", "lasR's job", "pointmill", "lasR", "Times as fast")
    for row in rows:
        print_row(*row)


def floor(out: Path, runs: int, **_: object) -> None:
    _, raw = surveys(out, None)["Village"]
    commands = {
        "`deliver`": ours("deliver", *raw),
        "`predict`": ours("predict", "aerial", *raw),
        "`predict --height`": ours("predict", "aerial", *raw, "--height"),
    }
    trips, rounds = [], []
    for _ in range(runs):
        trips.append(round_trip(raw, out / "copy.laz"))
        rounds.append(medians(commands, out, 1))
    trip = statistics.median(trips)
    print_header("The village in four files", "Time", f"Round trips of {trip:.1f} s")
    for name in commands:
        seconds = statistics.median(own[name] for own in rounds)
        print_row(name, f"{seconds:.1f} s", f"{seconds / trip:.1f}")


def correction(out: Path, survey: Path | None, **_: object) -> None:
    name, (_, raw) = surveys(out, survey).popitem()
    folder, fixes, las = out / "correction", out / "fixes.geojson", laspy.read(raw[len(raw) // 2])
    x, y, _ = las.xyz[len(las) // 2]
    ring = [
        [x - 10, y - 10],
        [x + 10, y - 10],
        [x + 10, y + 10],
        [x - 10, y + 10],
        [x - 10, y - 10],
    ]
    shape = {"type": "Polygon", "coordinates": [ring]}
    layer = {"type": "FeatureCollection", "features": []}
    layer["features"] = [{"type": "Feature", "properties": {"class": 1}, "geometry": shape}]
    if system := las.header.parse_crs():
        layer["crs"] = {"type": "name", "properties": {"name": system.to_wkt()}}
    fixes.write_text(json.dumps(layer))
    first = measure(*ours("deliver", *raw)(folder))
    again = measure(*ours("deliver", *raw, "--fixes", fixes)(folder))
    print_header(name, "Time", "Peak memory")
    for title, run in {"The default order": first, "With one new correction": again}.items():
        print_row(title, f"{run.seconds:.1f} s", f"{run.peak_bytes / 1e6:,.0f} MB")


def tiles(out: Path, **_: object) -> None:
    las = laspy.read(VILLAGE)
    las = las[(las.xyz[:, :2] - las.header.mins[:2] < 20).all(axis=1)]
    x, y = las.xyz[:, :2].T.copy()
    print_header(f"Tiles of {len(las):,} points", "`raster`", "`deliver`")
    for count in (300, 3000):
        (folder := out / f"{count} tiles").mkdir(parents=True)
        for number in range(count):
            column, row = divmod(number, round(count**0.5))
            las.x, las.y = x + 20 * column, y + 20 * row
            las.write(folder / f"{number}.laz")
        commands = {name: ours(name, folder) for name in ("raster", "deliver")}
        print_row(f"{count:,}", *(f"{own:.1f} s" for own in medians(commands, out, 1).values()))


def memory(out: Path, **_: object) -> None:
    mosaic = write_mosaic(out / "memory/mosaic.laz", VILLAGE, 1e8)
    run = measure(*ours("deliver", mosaic)(out / "memory/delivery"))
    print_header("100 M points in one file", "Time", "Peak memory")
    print_row("`deliver`", f"{run.seconds:.0f} s", f"{run.peak_bytes / 1e6:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lasr", type=Path, help="a Python that has lasR's binding, pylasr")
    parser.add_argument("--survey", type=Path, help="a folder with a whole classified survey")
    parser.add_argument("--runs", type=int, default=3)
    run_parts(parser, [peer, floor, correction, tiles, memory], "runs/orders")


if __name__ == "__main__":
    main()
