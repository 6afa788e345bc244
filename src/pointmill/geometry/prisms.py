"""One closed solid from polygons that lie side by side, each with a flat top of its own."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import shapely

Corner = tuple[int, int, int]
Face = list[list[Corner]]  # its rings, the first of which runs anticlockwise as seen from outside
Solid = dict[str, list[Face]]  # by kind: floor, roof and wall

_PATCH = 5  # units, from the middle of one to its side
_ATTEMPTS = 4


def extruded(parts: Sequence[tuple[shapely.Polygon, int]], base: int) -> Solid | None:
    """The solid, on a grid of whole units, or None for parts that make no single one there.

    Every edge has two faces. Where parts meet only at a corner, a small patch joins them.
    """
    parts = list(parts)
    for _ in range(_ATTEMPTS):
        solid = _faces(parts, base)
        rings = (ring for faces in solid.values() for face in faces for ring in face)
        edges = Counter(edge for ring in rings for edge in pairwise([*ring, ring[0]]))
        pinches = dict[tuple[int, int], int]()
        for start, end in (own for own, n in edges.items() if n != 1 or edges[own[::-1]] != 1):
            pinches[start[:2]] = max(pinches.get(start[:2], base), start[2], end[2])
        if not pinches:
            return solid if len(solid["floor"]) == 1 else None
        for place, top in pinches.items():
            parts.insert(0, (shapely.Point(place).buffer(_PATCH, cap_style="square"), top))
    return None


def _faces(parts: Sequence[tuple[shapely.Polygon, int]], base: int) -> Solid:
    """Where parts overlap, the earlier one counts."""
    shapes = np.array([shape for shape, _ in parts])
    lines = shapely.line_merge(shapely.union_all(shapely.boundary(shapes), grid_size=1))
    lines = shapely.union_all(shapely.simplify(shapely.get_parts(lines), 1.5), grid_size=1)
    tops = shapely.get_parts(shapely.polygonize(shapely.get_parts(lines)))
    away = shapely.distance(shapely.point_on_surface(tops)[:, None], shapes)
    is_kept = away.min(axis=1, initial=np.inf) < 2  # others are yards
    tops, levels = tops[is_kept], [parts[own][1] for own in away[is_kept].argmin(axis=1)]
    roofs = [_face(top, level, upwards=True) for top, level in zip(tops, levels, strict=True)]
    on_left, stops = {}, defaultdict[tuple[int, int], set[int]](set)
    for ring in (ring for roof in roofs for ring in roof):
        for start, end in pairwise([*ring, ring[0]]):
            on_left[start[:2], end[:2]] = start[2]
            stops[start[:2]].add(start[2])
    walls = []
    for (first, second), top in on_left.items():
        if top > (low := on_left.get((second, first), base)):
            up, down = (
                [z for z in sorted({*stops[own], base}) if low <= z <= top]
                for own in (second, first)
            )
            walls.append([[*((*second, z) for z in up), *((*first, z) for z in down[::-1])]])
    floors = shapely.get_parts(shapely.coverage_union_all(tops)) if len(tops) else ()
    return {
        "floor": [_face(own, base, upwards=False) for own in floors],
        "roof": roofs,
        "wall": walls,
    }


def _face(polygon: shapely.Polygon, z: int, upwards: bool) -> Face:
    rings = shapely.get_rings(shapely.orient_polygons(polygon, exterior_cw=not upwards))
    return [[(round(x), round(y), z) for x, y in ring.coords[:-1]] for ring in rings]
