"""The stage that finds what lies too near the conductors, and the trees that could fall on them."""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy import ndimage
from scipy.spatial import KDTree

from pointmill.collection.block import Block, grown, lie_in
from pointmill.collection.cache import Arrays
from pointmill.collection.codes import Role, selecting
from pointmill.collection.run import Needs
from pointmill.config.classes import BRIDGE, PYLON
from pointmill.geometry.instances import CROWN_CELL, CROWN_REACH
from pointmill.geometry.polygons import PlanIndex
from pointmill.geometry.shapes import ShapeIndex, scaled, unpacked
from pointmill.products.lines.spans import is_pylon
from pointmill.products.trees import Trees

KINDS = "vegetation", "ground", "building", "other"

# In metres.
_TALLEST_TREE = 80.0
_ON_WIRE, _COMPANY = 0.6, 2.0  # from a conductor, for what may be part of it; and from a point
_STEP, _COARSE = 0.1, 4.0  # between the samples of a conductor; and a cell of the map of those
_NARROWEST, _NARROWEST_AT_PYLON = 3, 4  # crown or roof that cannot be a pole, or a pylon's arm
_APEX = 4.0  # by which a crown may rise above the level where it is that wide
_ON_PYLON = 1.5  # from a point of that class

_VEGETATION, _GROUND, _, _OTHER = range(len(KINDS))
_KIND_OF_ROLE = np.full(8, -1)
_KIND_OF_ROLE[[Role.VEGETATION, Role.TERRAIN, Role.BUILDING, Role.UNKNOWN]] = range(len(KINDS))


@dataclass(frozen=True)
class Clearance:
    """The stage. Its results are rows of numbers, in metres.

    `near` has x, y, z, the kind, the distance and the conductor of the nearest point of each kind
    in each square metre. `trees` has x, y, the ground, the height, the distance from the foot and
    the conductor. `feet` has the number and the ground of each tower.
    """

    clearance: float
    conductors: ShapeIndex  # 3D lines
    towers: ShapeIndex  # their outlines, and those of places where one may stand unseen
    lattices: ShapeIndex  # the closer outlines of pylons that have no class, and are all left out
    centres: ShapeIndex

    @property
    def needs(self) -> Needs:
        return Trees().needs

    def on_block(self, block: Block) -> Arrays:
        feet = np.array(self.centres.near(block.box), int)
        places = shapely.get_coordinates(self.centres.shapes[feet])
        feet, places = feet[block.holds(places)], places[block.holds(places)]
        ground = block.terrain(1.0, with_nearest=True)
        ground_z = ground[*(places // 1 - block.extent(1.0)[0]).astype(int).T]
        rows = {"feet": np.column_stack([feet, ground_z])}
        rows |= {"near": np.empty((0, 6)), "trees": np.empty((0, 6))}
        wires = _Wires(
            self.conductors, grown(block.box, max(self.clearance, _TALLEST_TREE) + CROWN_REACH)
        )
        if not len(wires.numbers):
            return rows
        xyz, kinds = self._things(block, wires)
        terrain = np.dstack([block.centres(1.0), ground])[~np.isnan(ground)]  # also under water
        rows["near"] = self._near(
            np.concatenate([xyz, terrain]),
            np.append(kinds, np.full(len(terrain), _GROUND)),
            wires,
            block,
        )
        return rows | {"trees": _hazards(block, xyz[kinds == _VEGETATION], wires)}

    def _things(self, block: Block, wires: "_Wires") -> tuple[np.ndarray, np.ndarray]:
        """The points that count and their kinds, without the line's own that have a wrong class."""
        parts, known = [], selecting(*Role)
        for points in block.points():
            kinds = np.where(points.codes == BRIDGE, _GROUND, _KIND_OF_ROLE[points.flags & 7])
            own = known[points.flags] & (kinds >= 0)
            parts.append((points.xyz[own], kinds[own], points.xyz[points.codes == PYLON]))
        xyz, kinds, pylons = map(np.concatenate, zip(*parts, strict=True))
        is_kept, box = np.ones(len(xyz), bool), grown(block.box, CROWN_REACH)
        outlines = self.towers.shapes[self.towers.near(box)]
        index, steel = PlanIndex(xyz if len(outlines) else xyz[:0]), KDTree(pylons)
        at_towers = [own[kinds[own] != _GROUND] for own in map(index.inside, outlines)]
        for own in at_towers:
            is_kept[own] = steel.query(xyz[own], distance_upper_bound=_ON_PYLON)[0] > _ON_PYLON
        for own in map(index.inside, self.lattices.shapes[self.lattices.near(box)]):
            is_kept[own] = kinds[own] == _GROUND
        near, away, _ = wires.within(xyz, self.clearance + _COMPANY)
        is_solid = is_kept & (kinds != _GROUND)
        is_solid[near[away <= _ON_WIRE]] = False
        bulk = _Bulk(xyz, is_solid)
        is_kept &= (kinds != _OTHER) | bulk.holds(xyz, _NARROWEST)
        for own, outline in zip(at_towers, outlines, strict=True):
            is_kept[own] &= bulk.holds(
                xyz[own], _NARROWEST_AT_PYLON if is_pylon(outline) else _NARROWEST
            )
        # A branch has others beside it. A wire, a marker ball or a bird has none.
        near, away = near[is_kept[near]], away[is_kept[near]]
        company = KDTree(xyz[near[away > _ON_WIRE]])
        own = (kinds[near] != _GROUND) & (away <= self.clearance)
        radii = np.where(away[own] <= _ON_WIRE, _ON_WIRE + 0.5, _COMPANY)
        others = company.query_ball_point(xyz[near[own]], radii, return_length=True)
        is_kept[near[own][others < 3]] = False
        return xyz[is_kept], kinds[is_kept]

    def _near(
        self, xyz: np.ndarray, kinds: np.ndarray, wires: "_Wires", block: Block
    ) -> np.ndarray:
        near, away, numbers = wires.within(xyz, self.clearance)
        rows = np.column_stack([xyz[near], kinds[near], away, numbers])[block.holds(xyz[near])]
        rows = rows[np.lexsort(rows.T[[1, 0, 4]])]
        return np.asarray(rows[np.unique(rows[:, [0, 1, 3]] // 1, axis=0, return_index=True)[1]])


class _Bulk:
    """The crowns and roofs among some points, as against thin things, by cells of 1 m."""

    def __init__(self, xyz: np.ndarray, is_solid: np.ndarray) -> None:
        self._corner = np.floor(xyz[:, :2].min(axis=0)) - 1 if len(xyz) else np.zeros(2)
        cells = self._cells(xyz)
        tops = np.full(cells.max(axis=1, initial=0) + 2, -np.inf)
        np.maximum.at(tops, tuple(cells[:, is_solid]), xyz[is_solid, 2])
        tops = ndimage.grey_closing(tops, 3)
        self._levels = {
            width: ndimage.maximum_filter(ndimage.grey_opening(tops, width), 3) + _APEX
            for width in (_NARROWEST, _NARROWEST_AT_PYLON)
        }

    def holds(self, xyz: np.ndarray, width: int) -> np.ndarray:
        return np.asarray(xyz[:, 2] <= self._levels[width][*self._cells(xyz)])

    def _cells(self, xyz: np.ndarray) -> np.ndarray:
        return (xyz[:, :2] - self._corner).astype(np.intp).T


class _Wires:
    """Dense samples of the conductors in a box."""

    def __init__(self, conductors: ShapeIndex, box: np.ndarray) -> None:
        near = np.array(conductors.near(box), int)
        lines = shapely.segmentize(conductors.shapes[near], _STEP)
        xyz, owners = shapely.get_coordinates(lines, include_z=True, return_index=True)
        inside = lie_in(xyz, box)
        self.numbers, self.tree = near[owners[inside]], KDTree(xyz[inside])
        self._corner = box[0]
        self._lowest = np.full((np.ptp(box, axis=0) // _COARSE + 1).astype(int), np.inf)
        np.minimum.at(self._lowest, self._cells(xyz[inside]), xyz[inside, 2])

    def within(self, xyz: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The indices of the points within reach, their distances and their nearest conductors."""
        lowest = ndimage.minimum_filter(self._lowest, 2 * int(reach / _COARSE) + 3)
        near = np.flatnonzero(xyz[:, 2] >= lowest[self._cells(xyz)] - reach)
        away, nearest = self.tree.query(xyz[near], distance_upper_bound=reach)
        return near[own := away < reach], away[own], self.numbers[nearest[own]]

    def _cells(self, xyz: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(((xyz[:, :2] - self._corner) * (1 / _COARSE)).astype(np.intp).T)


def _hazards(block: Block, plants: np.ndarray, wires: _Wires) -> np.ndarray:
    """The trees that are taller than their feet are far from a conductor."""
    trees = Trees().on_block(block)
    tops = trees["tops"]
    away, nearest = wires.tree.query(
        np.nan_to_num(tops[:, [0, 1, 3]]), distance_upper_bound=_TALLEST_TREE
    )
    if not len(own := np.flatnonzero(away <= tops[:, 2])):
        return np.empty((0, 6))
    index, crowns = PlanIndex(plants), scaled(unpacked(trees)[own], CROWN_CELL)
    heights = [plants[index.inside(crown), 2].max(initial=-np.inf) for crown in crowns] - tops[
        own, 3
    ]
    heights = np.minimum(heights, tops[own, 2])  # a crown may have been a tower or a wire
    rows = np.column_stack(
        [tops[own][:, [0, 1, 3]], heights, away[own], wires.numbers[nearest[own]]]
    )
    return np.asarray(rows[heights >= away[own]])
