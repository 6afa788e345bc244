"""The `lines` command: it gathers the points of wires and pylons, and writes four layers."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.codes import COPY, REAL, Role, selecting
from pointmill.collection.frame import Frame
from pointmill.collection.run import Needs, Parts
from pointmill.config.classes import PYLON
from pointmill.formats.layers.features import Features
from pointmill.formats.layers.writing import LayerOutput
from pointmill.geometry.catenary import Catenary
from pointmill.geometry.clusters import linked
from pointmill.geometry.graphs import members
from pointmill.geometry.shapes import ShapeIndex, anchors, scaled
from pointmill.products.lines.clearance import KINDS, Clearance
from pointmill.products.lines.conductors import strands, trace
from pointmill.products.lines.spans import (
    OpenEnd,
    Tower,
    Wire,
    connect,
    is_pylon,
    open_ends,
    outline_around,
)
from pointmill.products.product import Made, Product, option
from pointmill.products.run import ProductRun
from pointmill.progress import counted, log

_VOXELS = {"wires": 0.2, "pylons": 0.5}  # metres; each is thinned to the mean of its points
_VERTICES = 2.0  # metres between those of a conductor
_ONE_PLACE = 2.5  # metres between the cells of one encroachment
_WIDEST_ARM = 18.0  # metres between the wires of one pylon, which may have come out as two
_AHEAD = 25.0  # metres past the end of a line, where it would go on
_LEAST_FITTED = 0.8  # of the wire points, for no warning


class Strand(NamedTuple):
    """A conductor, which may be one of several in its bundle."""

    curve: Catenary
    rmse: float
    bundle: Wire
    number: int  # of the bundle


class Lines(Product):
    """Write the conductors, the towers, the encroachments and the trees that could fall."""

    clearance: float = option(5.0, "METRES", "The room that a conductor needs.", gt=0, le=50)

    @property
    def roles(self) -> set[Role]:
        return {Role.TERRAIN, Role.VEGETATION, Role.BUILDING, Role.WIRE}

    def stage(self, run: ProductRun, claimed: LayerOutput) -> "LinePoints":
        return LinePoints()

    def claim(self, run: ProductRun, out: Path) -> LayerOutput:
        return run.claim_layers(out, "conductors", "towers", "encroachments", "hazard_trees")

    def write(self, run: ProductRun, claimed: LayerOutput, parts: Parts) -> Made:
        xyz, pylons = (np.concatenate([own[n] for own in parts.each(n)]) for n in _VOXELS)
        found = trace(xyz := xyz[np.lexsort(xyz.T[::-1])])
        bundles, towers = connect([own.curve for own in found], pylons)
        wires = [
            Strand(*strand, own, number)
            for number, own in enumerate(bundles, 1)
            for strand in strands(found[own.number], own.curve, xyz)
        ]
        lines = np.array(
            [shapely.LineString(own.curve.samples(_VERTICES)) for own in wires], object
        )
        centres = shapely.points(np.reshape([own.centre for own in towers], (-1, 2)))
        ends = open_ends(bundles)
        shapes = lines, *_outlines(towers, [e.places for e in ends if not e.has_tower]), centres
        rows = {"near": np.empty((0, 6)), "trees": np.empty((0, 6)), "feet": np.empty((0, 2))}
        if wires:
            stage = Clearance(self.clearance, *map(ShapeIndex, shapes))
            results = list(run.work_more(stage, run.writing_share))
            rows = {name: np.concatenate([own[name] for own in results]) for name in rows}
        spans, frame = np.array([own.bundle.span + 1 for own in wires], np.int64), run.frame
        layers = [
            _conductors(wires, lines, spans, frame),
            _towers(towers, centres, rows["feet"], frame),
            _encroachments(rows["near"], spans, frame),
            _hazard_trees(rows["trees"], spans, frame),
        ]
        layers = [_in_area(own, run) for own in layers]
        claimed.write(layers, frame.wkt)
        stops = _stops_inside(ends, run)
        fitted = sum(len(found[own.number].points) for own in bundles) / max(len(xyz), 1)
        if not len(xyz):
            log.warning("There are no wires (class 13 or 14). The built-in model finds them.")
        elif fitted < _LEAST_FITTED:
            log.warning(
                "Only %.0f%% of the wire points lie on a conductor. Nothing is checked near the "
                "others, which are too sparse, or no wires.",
                100 * fitted,
            )
        counts = {own.layer: len(own.shapes) for own in layers}
        listed = [counted(n, name[:-1].replace("_", " ")) for name, n in counts.items()]
        sentence = f"Found {', '.join(listed[:-1])} and {listed[-1]}."
        figures = counts | {
            "spans": len({*layers[0].fields["span"]}),
            "wire_points_fitted": round(fitted, 3),
        }
        return Made(claimed.paths, figures | {"stops": stops}, sentence)


def _in_area(features: Features, run: ProductRun) -> Features:
    """Any part of a span brings all of it."""
    if features.layer == "conductors":
        return features.only(run.region.touches(features.shapes))
    return run.with_tiles(features.only(run.region.holds(anchors(features.shapes))))


def _outlines(towers: list[Tower], unseen: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Those around all supports, and closer ones around the pylons that have no class.

    Where a line ends with no known tower, one may stand `unseen`.
    """
    wide = [*map(outline_around, [*(own.points for own in towers), *unseen])]
    bare = np.concatenate(
        [np.empty((0, 3)), *(t.points for t in towers if not t.has_class), *unseen]
    )
    groups = linked(bare[:, :2], np.full(len(bare), _WIDEST_ARM))
    joined = (bare[own] for own in members(groups))
    close = [outline_around(own, 4) for own in joined if is_pylon(outline_around(own))]
    return np.array(wide, object), np.array(close, object)


def _stops_inside(ends: list[OpenEnd], run: ProductRun) -> list[list[float]]:
    """The places where a line stops though the survey goes on, of which it warns."""
    stops = []
    for places, way, _ in ends:
        ahead = (place := places[:, :2].mean(axis=0)) + _AHEAD * way
        if run.survey.has_points_at(ahead) and run.region.holds_metres(place[None])[0]:
            stops.append((place / run.frame.metres_per_unit).round().tolist())
    if stops:
        log.warning(
            "Wires stop inside the survey at %s: %s. If they go on there, their points lack class "
            "14, and nothing near them is checked.",
            counted(len(stops), "place"),
            "; ".join([f"{x:.0f}, {y:.0f}" for x, y in stops[:5]] + ["..."] * (len(stops) > 5)),
        )
    return stops


class LinePoints:
    """The stage that gives the thinned points of a block's wires and pylons."""

    needs = Needs(0)

    def __repr__(self) -> str:
        return "LinePoints"

    def on_block(self, block: Block) -> Arrays:
        parts: dict[str, list[np.ndarray]] = {name: [] for name in _VOXELS}
        for points in block.points():  # a wire may be as lone as a stray is
            is_real = selecting(*REAL, without=COPY)[points.flags] & block.holds(points.xyz)
            parts["wires"].append(points.xyz[is_real & (points.flags & 7 == Role.WIRE)])
            parts["pylons"].append(points.xyz[is_real & (points.codes == PYLON)])
        return {name: _thinned(np.concatenate(own), _VOXELS[name]) for name, own in parts.items()}


def _thinned(xyz: np.ndarray, side: float) -> np.ndarray:
    voxel = np.unique((xyz + 1e-4) // side, axis=0, return_inverse=True)[1].ravel()
    sums = np.column_stack([np.bincount(voxel, own) for own in xyz.T])
    return np.asarray((sums / np.bincount(voxel)[:, None]).round(4))


def _placed(shapes: np.ndarray, frame: Frame) -> np.ndarray:
    return scaled(shapes, 1 / frame.metres_per_unit, 1 / frame.metres_per_height_unit)


def _heights(metres: object, frame: Frame) -> np.ndarray:
    return (np.asarray(metres, float) / frame.metres_per_height_unit).round(2)


def _conductors(
    wires: list[Strand], lines: np.ndarray, spans: np.ndarray, frame: Frame
) -> Features:
    towers = np.reshape([own.bundle.towers for own in wires], (-1, 2)).astype(np.int64) + 1
    fields = {
        "id": np.arange(len(wires)) + 1,
        "span": spans,
        "bundle": np.array([own.number for own in wires], np.int64),
        "from_tower": towers[:, 0],
        "to_tower": towers[:, 1],
        "length": (shapely.length(lines) / frame.metres_per_unit).round(2),
        "sag": _heights([own.curve.sag for own in wires], frame),
        "rmse": (np.array([own.rmse for own in wires]) / frame.metres_per_height_unit).round(3),
    }
    return Features("conductors", "LineString Z", _placed(lines, frame), fields)


def _towers(towers: list[Tower], centres: np.ndarray, feet: np.ndarray, frame: Frame) -> Features:
    tops, ground = (
        np.array([own.points[:, 2].max() for own in towers]),
        np.full(len(towers), np.nan),
    )
    ground[feet[:, 0].astype(int)] = feet[:, 1]
    heights = {"height": tops - ground, "ground_z": ground, "top_z": tops}
    fields = {"id": np.arange(len(towers)) + 1} | {
        n: _heights(z, frame) for n, z in heights.items()
    }
    return Features("towers", "Point", _placed(centres, frame), fields, fields["top_z"])


def _encroachments(rows: np.ndarray, spans: np.ndarray, frame: Frame) -> Features:
    """A polygon for each patch of one kind at one span, the nearest first."""
    rows = rows[np.lexsort(rows.T[[1, 0, 4]])]
    cells, apart = rows[:, :2] // 1, np.column_stack([rows[:, 3], spans[rows[:, 5].astype(int)]])
    places = linked(np.hstack([cells, 100 * apart]), np.full(len(rows), _ONE_PLACE))
    groups = sorted(members(places), key=min)
    squares = shapely.box(*cells.T, *cells.T + 1)
    patches = [shapely.get_parts(shapely.union_all(squares[own]).simplify(0)) for own in groups]
    shapes = _placed(np.array([*map(shapely.multipolygons, patches)], object), frame)
    x, y, z, kinds, away, numbers = rows[[own[0] for own in groups]].T
    fields = {
        "id": np.arange(len(groups)) + 1,
        "kind": np.array(KINDS, object)[kinds.astype(int)],
        "distance": _heights(away, frame),
        "conductor": numbers.astype(np.int64) + 1,
        "span": spans[numbers.astype(int)],
        "area": shapely.area(shapes).round(2),
        "near_x": (x / frame.metres_per_unit).round(2),
        "near_y": (y / frame.metres_per_unit).round(2),
        "near_z": _heights(z, frame),
    }
    return Features("encroachments", "MultiPolygon", shapes, fields, fields["near_z"])


def _hazard_trees(rows: np.ndarray, spans: np.ndarray, frame: Frame) -> Features:
    x, y, ground, heights, away, numbers = rows[np.lexsort(rows.T[1::-1])].T
    fields = {
        "id": np.arange(len(rows)) + 1,
        "height": _heights(heights, frame),
        "distance": _heights(away, frame),
        "conductor": numbers.astype(np.int64) + 1,
        "span": spans[numbers.astype(int)],
        "ground_z": _heights(ground, frame),
    }
    tops = _placed(shapely.points(x, y), frame)
    return Features("hazard_trees", "Point", tops, fields, fields["ground_z"] + fields["height"])
