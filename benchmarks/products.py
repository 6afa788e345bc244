"""The products: terrain beside SciPy, footprints, trees, and a large COPC file."""

import argparse
import csv
import math
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pyogrio.raw
import rasterio
import shapely
from scipy import ndimage
from scipy.interpolate import LinearNDInterpolator
from scipy.optimize import linear_sum_assignment

import pointmill
from benchmarks.measure import (
    AERIAL,
    POINTMILL,
    SHARED,
    measure,
    print_header,
    print_row,
    run_parts,
)
from benchmarks.speed import VILLAGE
from pointmill.datasets.simulated.scanner import scan
from pointmill.datasets.simulated.scenes import Style, random_scene
from pointmill.datasets.simulated.site import Scene
from pointmill.formats import write

_DELFT = sorted((SHARED / "data/ahn/train").glob("delft_centre_*"))
_WINDOWS = 3, 5  # metres across, for the local-maximum filter
_LOWEST_TREE = 3.0


def layer(path: Path, name: str | None = None) -> np.ndarray:
    return shapely.from_wkb(pyogrio.raw.read(path, layer=name)[2])


def write_mosaic(path: Path, tile: Path, points: float) -> Path:
    """Copies of a tile side by side, with the producer's classes."""
    las = laspy.read(tile)
    x, y = las.X.copy(), las.Y.copy()
    copies = int(np.ceil(points / len(x)))
    columns = int(np.ceil(np.sqrt(copies)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with laspy.open(path, "w", header=las.header) as writer:
        for copy in range(copies):
            las.X, las.Y = (
                x + copy % columns * (np.ptp(x) + 1),
                y + copy // columns * (np.ptp(y) + 1),
            )
            writer.write_points(las.points)
    return path


def terrain(out: Path) -> None:
    print_header("Tile", "Within 1 cm of SciPy", "Cut in four, the same")
    for tile in [*sorted(AERIAL.glob("test/*.laz")), _DELFT[0]]:
        las, folder = laspy.read(tile), out / "terrain" / tile.stem
        (folder / "quarters").mkdir(parents=True)
        east, north = (las.xyz[:, :2] > np.median(las.xyz[:, :2], axis=0)).T
        for number in range(4):
            las[2 * east + north == number].write(folder / f"quarters/{number}.laz")
        pointmill.raster(tile, folder / "whole", units="m")
        pointmill.raster(folder / "quarters", folder / "cut", units="m")
        with (
            rasterio.open(folder / "whole/dtm.vrt") as whole,
            rasterio.open(folder / "cut/dtm.vrt") as cut,
        ):
            ours, pieces = whole.read(1), cut.read(1)
            centres = np.array(whole.xy(*np.indices(ours.shape).reshape(2, -1))).T
        xyz = las.xyz[np.isin(las.classification, [2, 9])]
        theirs = LinearNDInterpolator(xyz[:, :2] - xyz[0, :2], xyz[:, 2])(centres - xyz[0, :2])
        close = np.abs(ours.ravel() - np.nan_to_num(theirs, nan=-9999)) <= 0.01
        print_row(tile.stem, f"{close.mean():.3%}", f"{np.mean(abs(ours - pieces) < 1e-3):.3%}")


def footprints(out: Path) -> None:
    (cleared := out / "footprints/cleared").mkdir(parents=True)
    for tile in _DELFT:
        las = laspy.read(tile)
        las.classification[:] = 0
        las.write(cleared / tile.name)
    classified = cleared.with_name("classified")
    pointmill.Predictor("aerial", crs=28992).predict_files(cleared, classified)
    reference = shapely.union_all(layer(SHARED / "data/footprints/delft_centre.geojson"))
    hull, blocks = reference.convex_hull, shapely.get_parts(reference.simplify(0.01))

    def vertices(shapes: np.ndarray) -> int:
        rings = shapely.get_rings(shapely.get_parts(shapes))
        return int((shapely.get_num_coordinates(rings) - 1).sum())

    print_header("Footprints", "Area IoU", "Polygons", "Vertices")
    print_row("The reference, with touching parts joined", "", len(blocks), vertices(blocks))
    for name, inputs in {"`aerial`": classified, "the producer": _DELFT}.items():
        pointmill.footprints(inputs, path := cleared.with_name(f"{name[1:-1]}.gpkg"), crs=28992)
        shapes = shapely.intersection(layer(path), hull)
        shapes = shapes[shapely.area(shapes) > 0]
        ours = shapely.union_all(shapes)
        iou = ours.intersection(reference).area / ours.union(reference).area
        print_row(f"From the classes of {name}", f"{iou:.3f}", len(shapes), vertices(shapes))


def find_trees(tile: Path, folder: Path) -> tuple[dict[str, np.ndarray], rasterio.DatasetReader]:
    """The tops by each method, and the canopy height model that the plain filters run on."""
    pointmill.trees(tile, folder / "trees.gpkg", units="m")
    pointmill.raster(tile, folder, product="chm", resolution=0.5, units="m")
    tops = {"`trees`": shapely.get_coordinates(layer(folder / "trees.gpkg", "tops"))}
    model = rasterio.open(folder / "chm.vrt")
    canopy = model.read(1)
    for window in _WINDOWS:
        disc = np.hypot(*np.indices((2 * window + 1,) * 2) - window) <= window
        peaks = (canopy == ndimage.maximum_filter(canopy, footprint=disc)) & (
            canopy >= _LOWEST_TREE
        )
        labels, count = ndimage.label(peaks, np.ones((3, 3)))
        cells = np.reshape(ndimage.center_of_mass(peaks, labels, range(1, count + 1)), (-1, 2))
        tops[f"Local maxima in {window} m"] = np.array(model.xy(*cells.T)).T
    return tops, model


def matches(stems: np.ndarray, tops: np.ndarray, reach: float) -> np.ndarray:
    """The indices of the stems that get a top of their own within `reach` metres."""
    distances = np.linalg.norm(stems[:, None] - tops, axis=2)
    rows, columns = linear_sum_assignment(np.where(distances <= reach, distances, 1e6))
    return rows[distances[rows, columns] <= reach]


def stands(out: Path) -> None:
    """The settings were chosen on the random stands of seeds 0 to 9."""
    for title, spacing in {"Spaced stands": 0.7, "Random stands": 0.0}.items():
        score_stands(out / title, title, spacing)


def thinned(scene: Scene, spacing: float) -> Scene:
    """Without each tree that stands nearer to a taller one than `spacing` times their radii."""
    kept = []
    for tree in sorted(scene.trees, key=lambda tree: -tree.height):
        gaps = (math.hypot(tree.x - o.x, tree.y - o.y) / (tree.radius + o.radius) for o in kept)
        if min(gaps, default=spacing) >= spacing:
            kept.append(tree)
    return replace(scene, trees=kept)


def score_stands(out: Path, title: str, spacing: float) -> None:
    """A tree counts if no other crown covers its top. A match with any other tree is ignored."""
    totals: dict[str, np.ndarray] = {}
    for seed in range(100, 112):
        rng, folder = np.random.default_rng(seed), out / str(seed)
        count, height = rng.uniform(60, 250), rng.uniform(12, 25)
        style = Style(built={}, woods=0, lone_trees=count, tree_height=height, shrubs=25)
        scene = thinned(random_scene(100, rng, style), spacing)
        write(folder / "stand.laz", scan(scene, rng.uniform(5, 20), rng))
        tops, model = find_trees(folder / "stand.laz", folder)
        trees = np.array([(t.x, t.y, t.height) for t in scene.trees if t.height >= _LOWEST_TREE])
        with model:
            seen = np.ravel(list(model.sample(trees[:, :2]))) < trees[:, 2] + 0.5
        for name, own in tops.items():
            hits, any_tree = (len(matches(xy[:, :2], own, 2)) for xy in (trees[seen], trees))
            totals[name] = totals.get(name, 0) + np.array([hits, seen.sum(), len(own) - any_tree])
    print_header(title, "Trees", "Recall", "Precision", "F1")
    for name, (hits, trees, false) in totals.items():
        scores = hits / trees, hits / (hits + false), 2 * hits / (trees + hits + false)
        print_row(name, trees, *(f"{score:.3f}" for score in scores))


def plots(out: Path) -> None:
    """A stem reaches the canopy if it is alive, and at least 80% as tall as the canopy over it."""
    totals: dict[str, np.ndarray] = {}
    for tile in sorted((SHARED / "data/trees").glob("*.laz")):
        with tile.with_name(f"{tile.stem}_stems.csv").open() as stream:
            rows = [row for row in csv.DictReader(stream) if row["plantStatus"].startswith("Live")]
        keys = "itcEasting", "itcNorthing", "height"
        stems = np.array([[float(row[key] or "nan") for key in keys] for row in rows])
        tops, model = find_trees(tile, out / "plots" / tile.stem)
        with model:
            canopy = np.ravel(list(model.sample(stems[:, :2])))
        stems = stems[(canopy > -1) & (stems[:, 2] >= np.maximum(0.8 * canopy, _LOWEST_TREE))]
        for name, own in tops.items():
            counts = len(matches(stems[:, :2], own, 2.5)), len(stems), len(own)
            totals[name] = totals.get(name, 0) + np.array(counts)
    print_header("NEON plots", "Stems", "Recall", "Trees found")
    for name, (hits, stems, found) in totals.items():
        print_row(name, stems, f"{hits / stems:.3f}", found)


def copc(out: Path) -> None:
    mosaic = write_mosaic(out / "copc/mosaic.laz", VILLAGE, 1e8)
    run = measure(POINTMILL, "predict", "aerial", mosaic, "--out", out / "copc/classified.copc.laz")
    print_header("100 M points", "Time", "Peak memory")
    print_row(
        "`predict aerial`, to COPC", f"{run.seconds:.0f} s", f"{run.peak_bytes / 1e6:,.0f} MB"
    )


def main() -> None:
    parts = [terrain, footprints, stands, plots, copc]
    run_parts(argparse.ArgumentParser(description=__doc__), parts, "runs/products")


if __name__ == "__main__":
    main()
