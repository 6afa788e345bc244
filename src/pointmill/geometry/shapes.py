"""Shapely's geometries: drawing them from cells, packing them, and joining them across borders."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
import shapely

from pointmill.geometry.graphs import components, members


def packed(
    shapes: Sequence[shapely.Geometry] | np.ndarray, name: str = "shapes"
) -> dict[str, np.ndarray]:
    """Geometries as plain arrays."""
    encoded = shapely.to_wkb(np.asarray(shapes, object)).tolist()
    ends = np.cumsum([0, *map(len, encoded)])
    return {name: np.frombuffer(b"".join(encoded), np.uint8), f"{name}_ends": ends}


def unpacked(part: Mapping[str, np.ndarray], name: str = "shapes") -> np.ndarray:
    content, ends = part[name].tobytes(), part[f"{name}_ends"].tolist()
    encoded = np.array([content[a:b] for a, b in pairwise(ends)], object)
    return np.asarray(shapely.from_wkb(encoded), object)


def touching(pieces: np.ndarray) -> list[np.ndarray]:
    """The indices of each group of pieces that touch."""
    if not len(pieces):
        return []
    first, second = shapely.STRtree(pieces).query(pieces, "intersects")
    return members(components(first, second, len(pieces)))


def joined(pieces: np.ndarray) -> shapely.Geometry:
    """One shape, whose corners do not depend on how it was cut."""
    return shapely.normalize(shapely.simplify(shapely.union_all(pieces), 0))


def scaled(shapes: np.ndarray, factor: float, height_factor: float = 1.0) -> np.ndarray:
    def scale(corners: np.ndarray) -> np.ndarray:
        return corners * [factor, factor, height_factor][: corners.shape[1]]

    return np.asarray(shapely.transform(shapes, scale, include_z=None), object)


def moved_in_plan(shapes: np.ndarray, move: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The shapes with other x and y, and with any heights that they had."""

    def moved(corners: np.ndarray) -> np.ndarray:
        return np.column_stack([move(corners[:, :2]), corners[:, 2:]])

    return np.asarray(shapely.transform(shapes, moved, include_z=None), object)


def mended(shape: shapely.Geometry) -> shapely.Geometry:
    """A valid polygon, also from a hasty outline that crosses itself."""
    if shape.is_valid:
        return shape
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def covering(shape: shapely.Geometry, xy: np.ndarray) -> np.ndarray:
    """The indices of the places that lie in a polygon, or on its edge."""
    (west, south, east, north), x, y = shape.bounds, xy[:, 0], xy[:, 1]
    near = np.flatnonzero((x >= west) & (x <= east) & (y >= south) & (y <= north))
    shape = shapely.from_wkb(shape.wkb)  # threads cannot share a prepared geometry
    shapely.prepare(shape)
    return np.asarray(near[shapely.intersects_xy(shape, x[near], y[near])])


def anchors(shapes: np.ndarray) -> np.ndarray:
    """N x 2 places, one on each shape. That of an empty one is NaN."""
    places = shapely.point_on_surface(shapes)
    found, owners = shapely.get_coordinates(places, return_index=True)
    xy = np.full((len(shapes), 2), np.nan)
    xy[owners] = found
    return xy


def clipped(shapes: np.ndarray, limit: shapely.Geometry | None) -> tuple[np.ndarray, np.ndarray]:
    """The pieces of lines or polygons within a polygon, and the index of the shape of each."""
    if limit is None:
        return shapes, np.arange(len(shapes))
    shapely.prepare(limit := shapely.from_wkb(limit.wkb))
    near = np.flatnonzero(shapely.intersects(limit, shapes))
    own = shapes[near]
    is_cut = ~shapely.covers(limit, own)
    own[is_cut] = shapely.intersection(own[is_cut], limit)
    is_lines = is_cut & (shapely.get_dimensions(shapes[near]) == 1)
    own[is_lines] = shapely.line_merge(own[is_lines], directed=True)  # a ring was cut at its start
    pieces, owners = shapely.get_parts(own, return_index=True)
    is_kept = shapely.get_dimensions(pieces) == shapely.get_dimensions(shapes[near[owners]])
    is_kept &= ~shapely.is_empty(pieces)
    return pieces[is_kept], near[owners[is_kept]]


def patches_of(cells: np.ndarray, first: np.ndarray, cell: float) -> np.ndarray:
    """A polygon for each patch of true cells that share sides. `first` numbers the first cell."""
    sides = [_sides(cells), _sides(cells.T)[..., ::-1]]
    faces = shapely.get_parts(shapely.polygonize(shapely.linestrings(np.concatenate(sides))))
    inside = shapely.get_coordinates(shapely.point_on_surface(faces)).astype(np.intp)
    return np.asarray(shapely.transform(faces[cells[*inside.T]], lambda xy: (xy + first) * cell))


def _sides(cells: np.ndarray) -> np.ndarray:
    """The ends of each straight border that runs north between true and false cells."""
    steps = np.diff(np.pad(cells, 1).astype(np.int8), axis=0)
    x, y = np.nonzero(np.diff(steps, axis=1))
    corners, is_side = np.column_stack([x, y]).astype(float), steps[x, y + 1][:-1] != 0
    return np.stack([corners[:-1][is_side], corners[1:][is_side]], axis=1)


def smoothed(shape: shapely.Geometry, cell: float) -> shapely.Geometry:
    """A polygon that was drawn along cells, without their steps."""
    rings = []
    for ring in shapely.get_rings(shapely.segmentize(shape, cell)):
        xy = shapely.get_coordinates(ring)[:-1]
        for _ in range(2):
            xy = (np.roll(xy, 1, axis=0) + 2 * xy + np.roll(xy, -1, axis=0)) / 4
        rings.append(xy.round(3))
    return shapely.simplify(mended(shapely.Polygon(rings[0], rings[1:])), cell / 6)


class ShapeIndex:
    """Shapes that a stage carries to every block. Its `repr` stands for them in a cache's key."""

    def __init__(self, shapes: np.ndarray) -> None:
        self.shapes, self._tree = shapes, shapely.STRtree(shapes)
        self._digest = hashlib.sha256(packed(shapes)["shapes"].data).hexdigest()

    def __repr__(self) -> str:
        return self._digest

    def near(self, box: np.ndarray) -> list[int]:
        """The indices of those whose bounds meet a 2 x 2 box."""
        return sorted(self._tree.query(shapely.box(*box.ravel())).tolist())
