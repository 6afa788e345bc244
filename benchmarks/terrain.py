"""Water, contours and change: how right they are, and what water and contours add to an order."""

import argparse
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import contourpy
import laspy
import numpy as np
import pyogrio.raw
import rasterio
import shapely
from scipy import ndimage

import pointmill
from benchmarks.measure import SHARED, measure, print_header, print_row, run_parts
from benchmarks.orders import cleared, ours, surveys
from pointmill.datasets.simulated import hard
from pointmill.datasets.simulated.scanner import Sensor, scan
from pointmill.datasets.simulated.scenes import Style, random_scene
from pointmill.formats import write

AMSTERDAM = sorted((SHARED / "data/ahn/train").glob("amsterdam_25gn1_*"))
HILLS = [
    SHARED / f"data/{name}.laz"
    for name in (
        "aerial/train/0817_6460_forest",
        "aerial/val/0917_6241_forest",
        "surveys/val/neuchatel_middle",
        "surveys/val/lyttelton_ripapa",
        "surveys/train/auckland_stmarysbay_cliff",
        "steep/coromandel",
        "surveys/val/andrews_rs07",
        "aerial/val/1216_6051_corsica",
    )
]
SHIFT = np.array([0.62, -0.37, 0.13])

_SCENES, _SIZE = 20, 250  # of each kind; metres


def read_layer(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    about, _, shapes, values = pyogrio.raw.read(path)
    return shapely.from_wkb(shapes), dict(zip(about["fields"], values, strict=True))


class Grid:
    """A raster, read by GDAL."""

    def __init__(self, path: Path) -> None:
        with rasterio.open(path) as file:
            self.z, self._place = file.read(1, masked=True).filled(np.nan), ~file.transform

    def indices(self, xy: np.ndarray) -> np.ndarray:
        return (np.reshape(self._place, (3, 3))[:2] @ np.c_[xy[:, :2], np.ones(len(xy))].T)[::-1]

    def at(self, xy: np.ndarray) -> np.ndarray:
        return ndimage.map_coordinates(self.z, self.indices(xy) - 0.5, order=1, mode="nearest")

    def has(self, xy: np.ndarray) -> np.ndarray:
        """Which cells hold any of these places."""
        found, cells = np.zeros(self.z.shape, bool), self.indices(xy).astype(int).T
        found[*cells[((cells >= 0) & (cells < self.z.shape)).all(axis=1)].T] = True
        return found


def canal_scores(dtm: Grid) -> tuple[float, int, int]:
    """The % of open water within 10 cm of the producer's level, the dams, and the bridges.

    Open water is any void of the producer's points that is 7 m wide and covers 300 m². A bridge is
    a structure between two such voids, and a dam if their water is not joined within 0.5 m.
    """
    tiles = [laspy.read(path) for path in AMSTERDAM]
    xyz = np.concatenate([tile.xyz for tile in tiles])
    codes = np.concatenate([np.array(tile.classification) for tile in tiles])
    level, is_free = np.median(xyz[codes == 9, 2]), np.zeros(dtm.z.shape, bool)
    for tile in tiles:
        (bottom, top), (left, right) = dtm.indices(np.array([tile.header.mins, tile.header.maxs]))
        is_free[int(top) : int(bottom) + 1, int(left) : int(right) + 1] = True
    is_free &= ~dtm.has(xyz[codes != 9])
    voids, _ = ndimage.label(ndimage.binary_opening(is_free, np.hypot(*np.mgrid[-3:4, -3:4]) < 3.6))
    voids[np.bincount(voids.ravel())[voids] < 300] = 0
    decks, count = ndimage.label(ndimage.binary_dilation(dtm.has(xyz[codes == 26]), iterations=5))
    dams = []
    for deck in (decks == number + 1 for number in range(count)):
        if len(np.unique(voids[deck & (voids > 0)])) > 1:
            low, _ = ndimage.label((dtm.z < level + 0.5) & ndimage.binary_dilation(deck, None, 8))
            dams.append(len(np.unique(low[deck & (voids > 0) & (low > 0)])) != 1)
    return 100 * np.mean(np.abs(dtm.z[voids > 0] - level) <= 0.1), sum(dams), len(dams)


def contour_scores(folder: Path) -> list[float]:
    """In %: the vertices within a quarter of 0.5 m, and the lines under 10 m and under 20 m."""
    lines, _ = read_layer(folder / "contours.gpkg")
    xyz, lengths = shapely.get_coordinates(lines, include_z=True), shapely.length(lines)
    errors = np.abs(Grid(folder / "dtm.vrt").at(xyz) - xyz[:, 2])
    return [100 * np.mean(own) for own in (errors <= 0.125, lengths < 10, lengths < 20)]


def amsterdam(out: Path, **_: object) -> None:
    cleared(AMSTERDAM, raw := out / "amsterdam")
    print_header("Amsterdam", "Open water within 10 cm", "Dams")
    for water in ("none", "auto"):
        pointmill.deliver(raw, out / water, product="dtm,contours", water=water, units="m")
        level, dams, bridges = canal_scores(Grid(out / water / "dtm.vrt"))
        print_row(f"`--water {water}`", f"{level:.1f}%", f"{dams} of {bridges} bridges")
    print_header("Contours", "Vertices within 0.125 m", "Under 10 m", "Under 20 m")
    print_row("pointmill", *(f"{own:.1f}%" for own in contour_scores(out / "auto")))
    z = Grid(out / "none/dtm.vrt").z
    tracer, levels = contourpy.contour_generator(z=z), np.arange(-20, 40, 0.5)
    lengths = np.array([shapely.LineString(xy).length for n in levels for xy in tracer.lines(n)])
    print_row("Plain", "100.0%", *(f"{100 * np.mean(lengths < most):.1f}%" for most in (10, 20)))


def water_scenes(
    kind: str, count: int
) -> Iterator[tuple[pointmill.PointCloud, np.ndarray, np.ndarray]]:
    """Simulated scans, each with places on a grid and whether those are water."""
    for number in range(count):
        rng = np.random.default_rng([number, *kind.encode()])
        style = (
            Style.waterside(rng)
            if kind == "waterside"
            else Style.town(rng)
            if kind == "dry"
            else Style()
        )
        scene, density = (
            random_scene(_SIZE, rng, style, extras=hard.builders([kind])),
            rng.uniform(2, 10),
        )
        xy = np.mgrid[0.5:_SIZE, 0.5:_SIZE].reshape(2, -1).T
        is_wet = scene.terrain.at(scene.terrain.water.astype(np.float32), *xy.T) > 0.5
        yield scan(scene, density, rng, Sensor.draw(density, rng)), xy, is_wet


def overlap(tile: Path, out: Path, model: str, xy: np.ndarray, is_wet: np.ndarray) -> np.ndarray:
    """The places that are water both in truth and as found, and those that are in either."""
    pointmill.deliver(tile, out, product="water", model=model, units="m")
    is_found = shapely.contains_xy(shapely.union_all(read_layer(out / "water.gpkg")[0]), *xy.T)
    shutil.rmtree(out)
    return np.array([(is_found & is_wet).sum(), (is_found | is_wet).sum()])


def simulated(out: Path, **_: object) -> None:
    print_header("Simulated", "From true classes", "With no water points", "From `aerial`")
    for kind in ("waterside", "lakes", "canals", "dams"):
        counts = np.zeros((3, 2))
        for cloud, *truth in water_scenes(kind, _SCENES):
            codes, tile = cloud.fields["classification"], out / "simulated/scene.laz"
            raw = pointmill.PointCloud(cloud.xyz, {**cloud.fields, "classification": codes * 0})
            for row, own, model in zip(
                counts, (cloud, cloud[codes != 9], raw), ("none", "none", "aerial"), strict=True
            ):
                tile.unlink(missing_ok=True)
                write(tile, own)
                row += overlap(tile, out / "simulated/result", model, *truth)
        print_row(kind, *(f"{both / either:.3f}" for both, either in counts))


def ground_in_water(tile: Path, out: Path) -> np.ndarray:
    """The producer's ground points that lie in a body found from our classes, and all of them."""
    cleared([tile], out / "raw")
    pointmill.deliver(out / "raw", out, product="water", units="m")
    las = laspy.read(tile)
    x, y, _ = las.xyz[np.array(las.classification) == 2].T
    water = shapely.union_all(read_layer(out / "water.gpkg")[0])
    return np.array([shapely.contains_xy(water, x, y).sum(), len(x)])


def ground(out: Path, **_: object) -> None:
    tiles = sorted((SHARED / "data/surveys/val").glob("*.laz"))
    counts = np.array([ground_in_water(tile, out / "val" / tile.stem) for tile in tiles])
    print_header("`surveys/val`", "Ground points in a water body")
    for name, (inside, total) in [*zip(tiles, counts, strict=True), (Path("All"), counts.sum(0))]:
        if inside or name.stem == "All":
            print_row(name.stem, f"{100 * inside / total:.2f}%")


def open_places(las: laspy.LasData, radius: float) -> np.ndarray:
    """The two places, far apart, around which the ground is seen best."""
    xy = las.xyz[np.array(las.classification) == 2, :2] // 2
    seen = np.zeros(np.ptp(xy, axis=0).astype(int) + 1)
    seen[*(xy - xy.min(axis=0)).astype(int).T] = 1
    share = ndimage.uniform_filter(seen, int(radius) + 3, mode="constant")
    places = (np.argwhere(share >= 0.9 * share.max()) + xy.min(axis=0) + 0.5) * 2
    return places[[0, np.hypot(*(places - places[0]).T).argmax()]]


def two_dates(tile: Path, out: Path) -> tuple[list[shapely.Geometry], list[float]]:
    """Split a tile at random and shift one half. Return a heap and a pit in it, with volumes."""
    las, rng = laspy.read(tile), np.random.default_rng(0)
    is_later, radius = rng.random(len(las)) < 0.5, min(0.14 * np.ptp(las.xyz, axis=0)[:2].min(), 15)
    out.mkdir(parents=True)
    las[~is_later].write(out / "before.laz")
    later, discs, volumes = las[is_later], [], []
    xyz = later.xyz
    for centre, height in zip(open_places(las, radius), (3.0, -2.0), strict=True):
        away = np.hypot(*(xyz[:, :2] - centre).T) / radius
        xyz[:, 2] += height * np.cos(np.pi / 2 * away.clip(max=1)) ** 2
        discs.append(shapely.Point(centre).buffer(radius + 1))
        volumes.append(abs(height) * radius**2 * (np.pi / 2 - 2 / np.pi))
    later.x, later.y, later.z = (xyz + SHIFT).T
    later.write(out / "after.laz")
    return discs, volumes


def change_scores(tile: Path, out: Path) -> list[float]:
    """The shift's errors in cm, in plan and height; and in %, those of fill, cut and marks."""
    discs, volumes = two_dates(tile, out)
    report = pointmill.change(out / "before.laz", out / "after.laz", out / "change", units="m")
    error, figures = np.subtract(report.figures["shift"], SHIFT), report.figures
    marked = shapely.union_all(read_layer(out / "change/changes.gpkg")[0]) - shapely.union_all(
        discs
    )
    rest = np.isfinite(Grid(out / "change/difference.vrt").z).sum() - shapely.area(discs).sum()
    wrong = np.divide([figures["fill"], figures["cut"]], volumes) - 1
    return [100 * own for own in (np.hypot(*error[:2]), abs(error[2]), *wrong, marked.area / rest)]


def change(out: Path, **_: object) -> None:
    print_header("Two dates", "Shift in plan", "In height", "Fill", "Cut", "Rest marked")
    for tile in HILLS:
        plan, height, fill, cut, rest = change_scores(tile, out / "change" / tile.stem)
        shares = f"{fill:+.1f}%", f"{cut:+.1f}%", f"{rest:.2f}%"
        print_row(tile.stem, f"{plan:.1f} cm", f"{height:.1f} cm", *shares)


def cost(out: Path, survey: Path | None, runs: int) -> None:
    usual = "--product=points,dtm,dsm,chm,hillshade,footprints,trees,qa"
    measure(*ours("deliver", *AMSTERDAM[:2], f"{usual},water,contours")(out / "compiled"))
    print_header("`deliver`", "With `--water none`", "With water and contours", "More time")
    for name, (_, raw) in surveys(out, survey).items():
        commands = (
            ours("deliver", *raw, "--water=none"),
            ours("deliver", *raw, f"{usual},water,contours"),
        )
        done = [[], []]
        for _, (command, own) in (
            (n, p) for n in range(runs) for p in zip(commands, done, strict=True)
        ):
            own.append(measure(*command(out / "result")))
            shutil.rmtree(out / "result")
        seconds = [statistics.median(run.seconds for run in own) for own in done]
        peaks = [max(run.peak_bytes for run in own) / 1e6 for own in done]
        cells = (f"{s:.1f} s, {peak:,.0f} MB" for s, peak in zip(seconds, peaks, strict=True))
        print_row(name, *cells, f"{100 * (seconds[1] / seconds[0] - 1):.0f}%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--survey", type=Path, help="a folder with a whole survey, for the cost")
    parser.add_argument("--runs", type=int, default=3)
    run_parts(parser, [amsterdam, simulated, ground, change, cost], "runs/terrain")


if __name__ == "__main__":
    main()
