"""From a click or a stroke to prisms: polygons with heights, which is what a correction can hold.

Positions are local, and in metres.
"""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Self

import numpy as np
import shapely
from pydantic import BaseModel, Field, FiniteFloat

from pointmill.errors import PointmillError
from pointmill.geometry.clusters import clusters
from pointmill.geometry.neighbours import nearest_points
from pointmill.geometry.shapes import covering, mended
from pointmill.geometry.voxels import local_shape, voxelize

Pair = tuple[FiniteFloat, FiniteFloat]
Ring = Annotated[list[Pair], Field(min_length=3)]
Positions = Callable[[shapely.Geometry], np.ndarray]  # of the points that count, in a polygon

_MARGIN, _MOST_PRISMS = 0.005, 2000  # metres around the points of a prism
_REACHES = 40, 160  # voxels from a click, within which its object has to end
_FLAT, _BUILT = 0.55, 0.3  # a voxel's thickness in `local_shape`; the share of such on a roof
_PART = 30  # voxels, under which something is a part of what it touches, as a chimney is


class Prism(BaseModel):
    """A polygon, its outer ring first, and any heights between which it holds points."""

    rings: Annotated[list[Ring], Field(min_length=1)]
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None

    @classmethod
    def of(
        cls, shape: shapely.Geometry, low: float = math.nan, high: float = math.nan
    ) -> list[Self]:
        """One for each part of a shape."""
        ends = {name: z for name, z in {"low": low, "high": high}.items() if math.isfinite(z)}
        parts = (own for own in shapely.get_parts(shape) if 0 < own.area < math.inf)
        return [
            cls(rings=[shapely.get_coordinates(r).tolist() for r in shapely.get_rings(own)], **ends)
            for own in parts
        ]

    @property
    def shape(self) -> shapely.Geometry:
        return shapely.Polygon(self.rings[0], self.rings[1:])

    @property
    def heights(self) -> tuple[float, float]:
        return (
            -math.inf if self.low is None else self.low,
            math.inf if self.high is None else self.high,
        )


class Slab(BaseModel):
    """A section. A place in it is a distance from `start` towards `yaw`, and a height."""

    start: Pair
    yaw: FiniteFloat
    reach: Annotated[FiniteFloat, Field(gt=0)]  # to each side


class Stroke(BaseModel):
    """What was drawn from above or in a section: a brush's path, or with no radius an outline."""

    path: Annotated[list[Pair], Field(min_length=1)]
    radius: Annotated[FiniteFloat, Field(ge=0)] = 0
    slab: Slab | None = None

    def prisms(self, positions: Positions) -> list[Prism]:
        line = shapely.LineString(self.path * 3 if not self.path[2:] else self.path)
        region = line.buffer(self.radius, 4) if self.radius else mended(shapely.Polygon(line))
        if not self.slab or region.is_empty:
            return Prism.of(region.simplify(self.radius / 20))
        along = np.array([math.cos(self.slab.yaw), math.sin(self.slab.yaw)])
        middle = shapely.LineString(self.slab.start + np.outer(region.bounds[::2], along))
        strip = middle.buffer(self.slab.reach, cap_style="flat")
        xyz = positions(strip.buffer(2 * _MARGIN))
        places = np.column_stack([(xyz[:, :2] - self.slab.start) @ along, xyz[:, 2]])
        chosen = np.intersect1d(covering(region, places), covering(strip, xyz))
        return prisms_around(xyz[chosen], np.delete(xyz, chosen, axis=0))


def object_at(click: np.ndarray, positions: Positions) -> list[Prism]:
    """The prisms of the object that a point belongs to. A surface with no end has none."""

    def around(reach: float) -> np.ndarray:
        return positions(shapely.box(*(click[:2] - reach), *(click[:2] + reach)))

    if len(near := around(5)) < 2:
        return prisms_around(near, near[:0])
    near = (near - click)[np.argsort(np.linalg.norm(near - click, axis=1))[:200]].astype("f4")
    sixth = near[nearest_points(near, near, 7)[:, -1]]
    voxel = max(float(np.median(np.linalg.norm(sixth - near, axis=1))), 0.02)
    for reach in (voxel * voxels for voxels in _REACHES):
        xyz = around(reach)
        chosen = _object_in((xyz - click).astype("f4"), voxel)
        if np.abs(xyz[chosen, :2] - click[:2]).max() < reach - 2 * voxel:
            return prisms_around(xyz[chosen], xyz[~chosen])
    return []


def prisms_around(chosen: np.ndarray, spared: np.ndarray) -> list[Prism]:
    """A few convex prisms that hold all of some points, and none of others."""
    prisms: list[Prism] = []
    for prism in _cut_apart(chosen.astype(float), spared.astype(float)) if len(chosen) else ():
        if len(prisms := [*prisms, *prism]) > _MOST_PRISMS:
            raise PointmillError("That is too intricate for one correction. Take less at a time.")
    return prisms


def _cut_apart(chosen: np.ndarray, spared: np.ndarray) -> Iterator[list[Prism]]:
    hull = shapely.convex_hull(shapely.linestrings(chosen[[0, *range(len(chosen))], :2]))
    hull = hull.buffer(_MARGIN, 1)
    low, high = chosen[:, 2].min() - _MARGIN, chosen[:, 2].max() + _MARGIN
    spared = spared[(spared[:, 2] >= low - _MARGIN) & (spared[:, 2] <= high + _MARGIN)]
    spared = spared[covering(hull.buffer(_MARGIN, 1), spared)]
    if not len(spared) or np.ptp(chosen, axis=0).max() < _MARGIN:
        yield Prism.of(hull, low, high)
        return
    axes = np.eye(3)
    axes[:2, :2] = np.linalg.eigh(np.cov(chosen[:, :2].T))[1]
    ours, theirs = chosen @ axes, spared @ axes
    cuts = (
        ours[:, axis] <= cut
        for axis in range(3)
        for cut in (*np.sort(theirs[:, axis])[[0, len(theirs) // 2, -1]], ours[:, axis].mean())
    )

    def cost(side: np.ndarray) -> float:
        """The spared points in the halves' boxes. Among equals, an even cut is best."""
        boxes = ((own.min(axis=0), own.max(axis=0)) for own in (ours[side], ours[~side]))
        held = (((theirs >= a) & (theirs <= b)).all(axis=1).sum() for a, b in boxes)
        return float(sum(n**2 for n in held) + abs(side.mean() - 0.5))

    side = min((own for own in cuts if own.any() and not own.all()), key=cost)
    for half in (side, ~side):
        yield from _cut_apart(chosen[half], spared)


def _object_in(xyz: np.ndarray, size: float) -> np.ndarray:
    """Which points hang together with the one nearest to the origin.

    Smooth and rough things stay apart, so that a tree is not taken with the roof that it touches.
    """
    voxels = voxelize(xyz, size)
    centres, seed = voxels.centroids, voxels.owner[np.linalg.norm(xyz, axis=1).argmin()]
    table = nearest_points(centres, centres, 32)
    is_flat = local_shape(voxels.moments, table[:, :8].astype(np.int32), size)[:, 0] < _FLAT
    is_built = is_flat[table].mean(axis=1) > _BUILT
    apart = centres + np.array([0, 0, 1e4 * size], "f4") * is_built[:, None]
    parts = clusters(apart, np.full(len(apart), 2.5 * size), 16)
    if (is_small := np.bincount(parts)[parts] < _PART).any() and not is_small.all():
        small, large = np.flatnonzero(is_small), np.flatnonzero(~is_small)
        nearest = large[nearest_points(centres[large], centres[small], 1)[:, 0]]
        offsets = np.abs(centres[small] - centres[nearest]) / size
        joins = (np.hypot(*offsets[:, :2].T) < 3) & (
            offsets[:, 2] < 10
        )  # trunks and walls hang low
        joined = parts.copy()
        joined[small[joins]] = parts[nearest[joins]]
        parts = joined
    return np.asarray((parts == parts[seed])[voxels.owner])
