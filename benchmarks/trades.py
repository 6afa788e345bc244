"""The orders of a forester, a planner and a grid operator: metrics, crowns, buildings and lines."""

import argparse
from pathlib import Path
from xml.etree import ElementTree

import laspy
import numpy as np
import pyogrio.raw
import rasterio
import shapely
from scipy.spatial import KDTree
from shapely import affinity

import pointmill
from benchmarks import corridors
from benchmarks.measure import PEERS, SHARED, measure, print_header, print_row, run_parts, tool
from benchmarks.orders import cleared, medians, ours, surveys
from benchmarks.products import layer
from benchmarks.solids import solids, volume
from benchmarks.speed import FOREST
from pointmill.formats import write

_DELFT = sorted((SHARED / "data/ahn/train").glob("delft_centre_*"))


def fields(path: Path, name: str) -> dict[str, np.ndarray]:
    about, _, _, values = pyogrio.raw.read(path, layer=name)
    return dict(zip(about["fields"], values, strict=True))


def write_outlines(path: Path, shapes: np.ndarray, crs: str) -> Path:
    pyogrio.raw.write(path, shapely.to_wkb(shapes), [], [], geometry_type="Unknown", crs=crs)
    return path


def classified(tiles: list[Path], folder: Path, **options: object) -> Path:
    """The tiles as `aerial` classifies them from cleared labels. They are made once."""
    if not folder.exists():
        cleared(tiles, folder / "cleared")
        pointmill.Predictor("aerial", **options).predict_files(folder / "cleared", folder / "done")
    return folder / "done"


def metrics(out: Path, lasr: Path | None, runs: int, **_: object) -> None:
    """Cells on the edge of a tile are left out, since lasR drops the points outside its TIN."""
    if not lasr:
        return
    script = PEERS / "lasr_metrics.py"
    print_header("Tile", "Cells", "Heights, at most", "Shares, at most", "Counts, at most")
    for tile in [FOREST, *sorted((SHARED / "data/steep").glob("*.laz"))]:
        measure(lasr, script, folder := out / "metrics" / tile.stem, tile)
        pointmill.metrics(tile, folder, units="m", water="none")
        with rasterio.open(folder / "metrics.vrt") as file:
            own = file.read()[:, 1:-1, 1:-1].reshape(file.count, -1)
            places = np.transpose(file.xy(*(np.indices(np.subtract(file.shape, 2)) + 1)))
        with (
            rasterio.open(folder / "all.tif") as every,
            rasterio.open(folder / "first.tif") as first,
        ):
            every, first = (np.transpose([*file.sample(places)]) for file in (every, first))
        layers = -np.diff(every[17:22], axis=0, prepend=1, append=0)
        errors = own[:17] - every[:17], own[17:24] - [first[0], *layers]
        heights, shares, counts = (
            np.abs(e).max() for e in (*errors, own[24:26] - [every[22], first[1]])
        )
        print_row(
            tile.stem, len(places), f"{100 * heights:.1f} cm", f"{shares:.2%}", f"{counts:.0f}"
        )
    print_header("Survey", "`metrics`", "With `--water none`", "lasR")
    for name, (files, _) in surveys(out, None).items():
        commands = {"ours": ours("metrics", *files), "dry": ours("metrics", *files, "--water=none")}
        commands["lasR"] = lambda to: [lasr, script, to, *files]  # noqa: B023
        print_row(name, *(f"{own:.1f} s" for own in medians(commands, out, runs).values()))


def crowns(out: Path, **_: object) -> None:
    plots = SHARED / "data/crowns"
    pointmill.trees(sorted(plots.glob("*.laz")), out / "crowns.gpkg")
    print(f"\n{tool('score_crowns.py', plots, out / 'crowns.gpkg')}")


def register(out: Path, **_: object) -> None:
    """Each of ten registers lacks another tenth, and has as many outlines on open ground."""
    truth = layer(SHARED / "data/footprints/delft_centre.geojson")
    clouds = [laspy.read(tile) for tile in _DELFT]
    xy = np.concatenate([own.xyz[:, :2] for own in clouds])
    is_ground = np.concatenate([own.classification == 2 for own in clouds])
    points, built = shapely.STRtree(shapely.points(xy)), shapely.union_all(truth).buffer(1)
    sources = {"the producer": _DELFT, "`aerial`": classified(_DELFT, out / "delft", crs=28992)}
    print_header("Classes of", "Removed, found new", "Added, found gone", "Standing, called gone")
    for name, inputs in sources.items():
        rng, results = np.random.default_rng(0), [[], [], []]
        for removed in np.array_split(rng.permutation(len(truth)), 10):
            added = []
            while len(added) < len(removed):
                shape = affinity.rotate(
                    shapely.box(0, 0, *rng.uniform(3, 9, 2)), rng.uniform(0, 90)
                )
                shape = affinity.translate(shape, *xy[rng.integers(len(xy))])
                inside = is_ground[points.query(shape, "contains")]
                if (
                    inside.sum() > 5 * shape.area
                    and inside.mean() > 0.8
                    and not shape.intersects(built)
                ):
                    added.append(shape)
            given = write_outlines(
                out / "given.gpkg", np.append(np.delete(truth, removed), added), "EPSG:28992"
            )
            pointmill.footprints(inputs, path := out / "register.gpkg", register=given, crs=28992)
            is_gone = fields(path, "register")["status"] == "demolished"
            new = shapely.union_all(
                layer(path, "footprints")[fields(path, "footprints")["status"] == "new"]
            )
            results[0] += [(own & new).area > own.area / 2 for own in truth[removed]]
            results[1] += is_gone[-len(added) :].tolist()
            results[2] += is_gone[: -len(added)].tolist()
        print_row(name, *(f"{np.mean(own):.1%} of {len(own):,}" for own in results))
    print_header("Delft", "Solids", "Closed and facing outward")
    whole = SHARED / "data/footprints/delft_centre.geojson"
    for name, given in {"Split at steps": None, "Along the register": whole}.items():
        path = out / "delft.city.json"
        pointmill.buildings(sources["`aerial`"], path, register=given, crs=28992)
        volumes = np.array([volume(*own[2:]) for own in solids(path)])
        print_row(name, len(volumes), (volumes > 0).sum())


def official_buildings(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The outlines of a CityGML model, and the top and the bottom of each roof."""
    shapes, heights = [], []
    for building in ElementTree.parse(path).iterfind(".//{*}Building"):
        floors, roofs = (
            [np.array(own.text.split(), float).reshape(-1, 3) for own in building.iterfind(rings)]
            for rings in (
                f".//{{*}}{kind}Surface//{{*}}exterior//{{*}}posList" for kind in ("Ground", "Roof")
            )
        )
        shapes.append(shapely.union_all([shapely.Polygon(own[:, :2]).buffer(0) for own in floors]))
        heights.append([np.vstack(roofs)[:, 2].max(), np.vstack(roofs)[:, 2].min()])
    return np.array(shapes), np.array(heights)


def ridges(out: Path, gelsenkirchen: Path | None, **_: object) -> None:
    if not gelsenkirchen:
        return
    shapes, heights = official_buildings(gelsenkirchen / "lod2.gml")
    given = write_outlines(out / "official.gpkg", shapes, "EPSG:25832")
    tiles = classified(sorted(gelsenkirchen.rglob("*.laz")), out / "gelsenkirchen")
    print_header(
        f"Of {len(shapes)} buildings", "Matched", "Ridge, median error", "Eaves", "Solids", "Sound"
    )
    for name, own in {"Split at steps": None, "Along the register": given}.items():
        pointmill.footprints(tiles, path := out / "ridges.gpkg", split=True, register=own)
        found, facts = layer(path, "footprints"), fields(path, "footprints")
        shared = shapely.area(shapely.intersection(shapes[:, None], found))
        is_matched = shared.max(axis=1) > shapely.area(shapes) / 2
        errors = (
            np.column_stack([facts["ridge_z"], facts["eave_z"]])[shared.argmax(axis=1)] - heights
        )
        pointmill.buildings(tiles, path := out / "ridges.city.json", register=own)
        volumes = np.array([volume(*own[2:]) for own in solids(path)])
        errors = (f"{own:.2f} m" for own in np.median(np.abs(errors[is_matched]), axis=0))
        print_row(name, is_matched.sum(), *errors, len(volumes), (volumes > 0).sum())


def simulated_lines(out: Path, **_: object) -> None:
    """The rules were chosen on seeds under 100."""
    print_header("Simulated lines", "Conductors", "Once, within 10 cm", "Fitted", "Towers", "Found")
    for name, is_street in {"On pylons": False, "On poles": True}.items():
        hits, totals = [], np.zeros(3, int)
        for seed in range(100, 130):
            truth = corridors.corridor(np.random.default_rng(seed), is_street)
            write(out / "line.laz", truth.cloud)
            figures = pointmill.lines(
                out / "line.laz", out / "line.gpkg", units="m", water="none"
            ).figures
            hits += corridors.found_once(
                truth.conductors, layer(out / "line.gpkg", "conductors")
            ).tolist()
            totals += figures["conductors"], len(truth.towers), figures["towers"]
        print_row(name, len(hits), f"{np.mean(hits):.1%}", *totals)


def real_lines(out: Path, gelsenkirchen: Path | None, **_: object) -> None:
    sources = {}
    for tile in sorted((SHARED / "data/surveys").glob("*/corridors_*")):
        sources[tile.stem, "the producer"] = [tile]
        sources[tile.stem, "`aerial`"] = sorted(classified([tile], out / tile.stem).glob("*.laz"))
    if gelsenkirchen:
        tiles = classified(sorted(gelsenkirchen.rglob("*.laz")), out / "gelsenkirchen")
        sources["Gelsenkirchen", "`aerial`"] = sorted(tiles.glob("*.laz"))
    print_header("Survey", "Classes of", "Wire points within 0.3 m", "Conductors", "Towers")
    for number, (names, tiles) in enumerate(sources.items()):
        figures = pointmill.lines(tiles, path := out / f"lines {number}.gpkg", units="m").figures
        wires = np.concatenate(
            [las.xyz[las.classification == 14] for las in map(laspy.read, tiles)]
        )
        away = KDTree(np.concatenate([*map(corridors.dense, layer(path, "conductors"))])).query(
            wires
        )[0]
        print_row(*names, f"{np.mean(away <= 0.3):.1%}", figures["conductors"], figures["towers"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lasr", type=Path, help="a Python that has lasR's binding, pylasr")
    parser.add_argument("--gelsenkirchen", type=Path, help="that survey, with its lod2.gml")
    parser.add_argument("--runs", type=int, default=3)
    run_parts(
        parser, [metrics, crowns, register, ridges, simulated_lines, real_lines], "runs/trades"
    )


if __name__ == "__main__":
    main()
