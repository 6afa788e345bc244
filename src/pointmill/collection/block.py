"""One block of a survey, as a stage sees it: its points, their rasters, and its terrain.

Rasters are indexed by x and then y, and lie on the grid of their cell size that passes through the
origin. A block owns the cells whose centres lie in it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from pointmill.collection.cache import Arrays, Cache
from pointmill.collection.codes import COPY, REAL, STRAY, Role, selecting
from pointmill.collection.points import Points, Tile, read_points, squares_of
from pointmill.collection.summary import CELLS, SQUARE
from pointmill.geometry import strays
from pointmill.geometry.grids import paste, rasterize
from pointmill.geometry.outline import surveyed
from pointmill.geometry.squares import Square
from pointmill.geometry.tiled_tin import LONGEST_EDGE, MARGIN, GapTin, LocalTin, reaching

if TYPE_CHECKING:  # it is slow to load, and plain `predict` does without it
    from pointmill.collection.water.bodies import Water

T = TypeVar("T")

POINTS_MARGIN = strays.REACH  # metres beyond a stage's own reach, within which points are read
TERRAIN_MARGIN = MARGIN + strays.REACH

_ALL = selecting(*Role, without=0)
_OUTLINE_CELL = SQUARE / CELLS
_DENSEST_TERRAIN = 100_000  # points in a square; a fuller one is thinned, which bounds memory


def grown(box: np.ndarray, reach: float) -> np.ndarray:
    return box + np.array([[-reach], [reach]])


def cells_in(box: np.ndarray, cell: float) -> np.ndarray:
    """The first cell whose centre is in a box, and the one after the last."""
    return np.ceil(box / cell - 0.5).astype(np.int64)


def lie_in(xy: np.ndarray, box: np.ndarray) -> np.ndarray:
    (left, front), (right, back), x, y = *box, xy[:, 0], xy[:, 1]
    return np.asarray((x >= left) & (x < right) & (y >= front) & (y < back))


@dataclass(frozen=True)
class Grids:
    """For each cell: the highest z of some points or NaN, their number, and the highest's tag."""

    top: np.ndarray
    count: np.ndarray
    tag: np.ndarray


@dataclass(frozen=True)
class Area:
    """A square of the global grid, with the files and any water that may be needed there."""

    square: Square
    size: float
    tiles: Sequence[Tile]
    cache: Cache
    water: "Water | None" = None

    @cached_property
    def box(self) -> np.ndarray:
        return np.array([self.square, np.add(self.square, 1)], float) * self.size

    def holds(self, xy: np.ndarray) -> np.ndarray:
        return lie_in(xy, self.box)

    def extent(self, cell: float, pad: int = 0) -> np.ndarray:
        """The first of its cells and the one after the last, with `pad` more on every side."""
        return grown(cells_in(self.box, cell), pad)

    def centres(self, cell: float, pad: int = 0) -> np.ndarray:
        """The X x Y x 2 centres of those cells."""
        axes = ((np.arange(*ends) + 0.5) * cell for ends in self.extent(cell, pad).T)
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)

    def triangulated(self, box: np.ndarray, with_strays: bool = False) -> LocalTin:
        """The TIN of the terrain's points in and around a box."""
        wide, parts = grown(box, TERRAIN_MARGIN), []
        wide = (squares_of(wide) + np.array([[0], [1]])) * SQUARE  # so that each is thinned alike
        for points in read_points(self.cache, self.tiles, wide, selecting(Role.TERRAIN)):
            xyz = (
                points.xyz[points.flags < COPY]
                if points.flags.max(initial=0) >= COPY
                else points.xyz
            )
            parts.append(strays.thinned(xyz, SQUARE, _DENSEST_TERRAIN))
        xyz = np.concatenate(parts) if parts[1:] else parts[0]
        if not with_strays and (finder := strays.StrayFinder.of(lambda: [(xyz, None)], wide)):
            xyz = xyz[~finder.are_strays(xyz)]
        return LocalTin(self.water.flatten(xyz, grown(box, MARGIN)) if self.water else xyz, box)


def local_terrain(area: Area, tin: LocalTin, cells: Sequence[float], at_points: bool) -> Arrays:
    """The first step to a block's terrain: its rim, and the heights that need no other's."""
    found = {"rim": tin.rim()}
    for cell in cells:
        centres = area.centres(cell)
        heights = tin.heights(centres.reshape(-1, 2)).reshape(centres.shape[:2])
        found[f"cells of {cell}"] = heights.astype(np.float32)
    if at_points:
        pieces = read_points(area.cache, area.tiles, area.box, _ALL)
        found["at points"] = np.concatenate([_ground_under(own, tin, area.water) for own in pieces])
    return found


@lru_cache(maxsize=128)
def _rim(cache: Cache, key: str) -> np.ndarray:
    return cache.get(key, "rim")["rim"]


def _ground_under(points: Points, tin: LocalTin, water: "Water | None") -> np.ndarray:
    ground, others = points.xyz[:, 2].astype(np.float32), points.flags & 7 != Role.TERRAIN
    if water:
        others[~others] = water.covers(points.xyz[~others])
    ground[others] = tin.heights(points.xyz.compress(others, axis=0))
    return ground


@dataclass(frozen=True)
class Block(Area):
    """An area with all that its stages need. Each layer is worked out once for all of them."""

    reach: float = 0.0  # metres around it, within which points are needed
    terrain_reach: Mapping[float, float] = field(default_factory=dict)  # likewise, by cell size
    outline_reach: float = 0.0  # likewise
    triangulations: Mapping[Square, str] = field(default_factory=dict)  # the keys of those near by
    occupied: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.uint64))
    _terrains: dict[tuple[float, bool], np.ndarray] = field(default_factory=dict)
    _shared: dict[object, object] = field(default_factory=dict)

    def points(self) -> Iterator[Points]:
        """The points within reach, piece by piece. Strays and copies are flagged."""
        for points in self._held or self._read():
            if self._strays and not self._held:
                points.flags[self._strays.are_strays(points.xyz)] |= STRAY
            yield points

    def own_points(self) -> Iterator[tuple[Points, np.ndarray]]:
        """The points of the block itself, copies too, with the ground's height under each."""
        key, start = self.triangulations.get(self.square), 0
        known = self.cache.get(key, "at points").get("at points") if key else None
        for points in read_points(self.cache, self.tiles, self.box, _ALL):
            ground = np.full(len(points.xyz), np.nan, np.float32)
            if known is not None:
                ground[:], start = known[start : start + len(ground)], start + len(ground)
            if self.terrain_reach:
                self._fill(ground, points.xyz, with_nearest=True)
            yield points, ground

    def heights_in(
        self, box: np.ndarray, chosen: np.ndarray
    ) -> Iterator[tuple[Points, np.ndarray]]:
        """The `chosen` points of a box within reach, with the height of each over the ground."""
        tin = self.triangulated(box)
        for near in self.points():
            points = near[chosen[near.flags] & lie_in(near.xyz, box)]
            self._fill(ground := _ground_under(points, tin, self.water), points.xyz, True)
            yield points, points.xyz[:, 2] - ground

    def rasterize(
        self,
        cell: float,
        pad: int,
        chosen: np.ndarray,
        sign: int = 1,
        codes: Sequence[int] = (),
        *,
        tags: Callable[[Points], np.ndarray] = attrgetter("tags"),
        first_returns: bool = False,
    ) -> Grids:
        """Rasterize the points whose flags are `chosen`, and of these `codes` if any are given.

        A `sign` of -1 gives the lowest.
        """
        first, end = self.extent(cell, pad)
        top, count = np.full(end - first, -np.inf, np.float32), np.zeros(end - first, np.float32)
        tag, others = np.zeros(end - first, np.uint32), np.full(256, 7, np.uint8)  # 7 is no role
        others[list(codes)] = 0
        for own in self.points():
            flags = own.flags | others[own.codes] if codes else own.flags
            if first_returns:
                flags = flags | (own.pulses["return_number"] > 1) * np.uint8(7)
            rasterize(own.xyz, flags, tags(own), chosen, cell, first, float(sign), top, count, tag)
        return Grids(np.where(count > 0, sign * top, np.float32(np.nan)), count, tag)

    def shared(self, layer: Callable[["Block"], T]) -> T:
        """What a function makes of the block, worked out once for all the stages that ask."""
        if layer not in self._shared:
            self._shared[layer] = layer(self)
        return cast(T, self._shared[layer])

    def terrain(self, cell: float, pad: int = 0, *, with_nearest: bool = False) -> np.ndarray:
        """The terrain's height at the centre of each cell, or NaN.

        `with_nearest`, surveyed places beyond the triangles take that of the nearest ground.
        """
        most = math.ceil(self.terrain_reach[cell] / cell)
        if (cell, with_nearest) not in self._terrains:
            heights = self.terrain(cell, most).copy() if with_nearest else self._settled(cell, most)
            self._fill(heights.reshape(-1), self.centres(cell, most).reshape(-1, 2), with_nearest)
            self._terrains[cell, with_nearest] = heights
        heights, cut = self._terrains[cell, with_nearest], most - pad
        assert cut >= 0, "a stage must ask for the reach that it uses"
        return heights[cut : len(heights) - cut, cut : heights.shape[1] - cut]

    def is_surveyed(self, cell: float, pad: int) -> np.ndarray:
        """Which cells lie inside the surveyed outline."""
        first, inside = self._outline[0]
        x, y = (
            (np.arange(*ends) + 0.5) * cell // _OUTLINE_CELL for ends in self.extent(cell, pad).T
        )
        return np.asarray(inside[x.astype(int) - first[0]][:, y.astype(int) - first[1]])

    def terrain_at(self, xy: np.ndarray) -> np.ndarray:
        """The terrain's height at a few places in the block, or NaN."""
        heights = np.array(
            [self.triangulated(grown(np.array([at, at]), 1)).heights(at[None])[0] for at in xy]
        )
        self._fill(heights, xy, with_nearest=False)
        return heights

    @cached_property
    def terrain_box(self) -> np.ndarray:
        reaches = (math.ceil(reach / cell + 1) * cell for cell, reach in self.terrain_reach.items())
        return grown(self.box, max([self.outline_reach, *reaches]))

    def rims(self) -> np.ndarray:
        """The points of rims whose triangles may reach the block or its surroundings."""
        rims = (_rim(self.cache, key) for key in self.triangulations.values())
        return np.concatenate([np.empty((0, 4)), *(reaching(r, self.terrain_box) for r in rims)])

    def _settled(self, cell: float, pad: int) -> np.ndarray:
        """The heights that the first step has left, in this block and those around it."""
        first, end = self.extent(cell, pad)
        heights, name = np.full(end - first, np.nan, np.float32), f"cells of {cell}"
        for square, key in self.triangulations.items():
            start, stop = Area(square, self.size, (), self.cache).extent(cell)
            if (start < end).all() and (stop > first).all():
                paste(heights, self.cache.get(key, name)[name], start - first)
        return heights

    def _fill(self, heights: np.ndarray, xy: np.ndarray, with_nearest: bool) -> None:
        """Give the missing heights inside the surveyed outline those of the gaps' triangles."""
        missing = np.flatnonzero(np.isnan(heights))
        if self.water and len(missing):
            heights[missing] = self.water.lakes.levels_at(xy[missing])
            missing = missing[np.isnan(heights[missing])]
        first, inside = self._outline[with_nearest] if len(missing) else (0, np.zeros((0, 0), bool))
        cells = np.floor(xy.take(missing, axis=0)[:, :2] / _OUTLINE_CELL) - first
        gaps = missing[inside[*cells.astype(np.intp).T]]
        if len(gaps):
            heights[gaps] = self._gaps.heights(xy[gaps, :2])
        if self.water and len(missing := missing[np.isnan(heights[missing])]):
            heights[missing] = self.water.rivers.levels_at(xy[missing])  # wider than any triangle
        if with_nearest and len(gaps := gaps[np.isnan(heights[gaps])]):
            heights[gaps] = self._gaps.nearest(xy[gaps, :2])

    @cached_property
    def _gaps(self) -> GapTin:
        return GapTin(self.rims())

    @cached_property
    def _outline(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The first cell of the surveyed outline, and its cells: as it is, and one cell wider."""
        bits = np.unpackbits(self.occupied[..., None].view(np.uint8), axis=2, bitorder="little")
        width, depth = self.occupied.shape
        cells = bits.reshape(width, depth, CELLS, CELLS).swapaxes(1, 2).reshape(width * CELLS, -1)
        corner = squares_of(grown(self.terrain_box, LONGEST_EDGE))[0] * CELLS
        first, last = grown(self.terrain_box // _OUTLINE_CELL, 1).astype(np.int64)
        inside = surveyed(cells > 0, first - corner, last - first + 1, _OUTLINE_CELL)
        wider = np.any([np.roll(inside, (x, y), (0, 1)) for x in (-1, 0, 1) for y in (-1, 0, 1)], 0)
        return [(first, inside), (first, wider)]

    def _read(self) -> Iterator[Points]:
        return read_points(
            self.cache, self.tiles, grown(self.box, self.reach + POINTS_MARGIN), _ALL
        )

    @cached_property
    def _pieces(self) -> list[Points]:
        """All the points, if they come in one piece. More are read again for each use."""
        pieces = self._read()
        return [first] if (first := next(pieces)) and next(pieces, None) is None else []

    @cached_property
    def _strays(self) -> strays.StrayFinder | None:
        real = selecting(*REAL)
        return strays.StrayFinder.of(
            lambda: ((own.xyz, real.take(own.flags)) for own in self._pieces or self._read()),
            grown(self.box, self.reach + POINTS_MARGIN),
        )

    @cached_property
    def _held(self) -> list[Points]:
        for points in self._pieces:
            if self._strays:
                points.flags[self._strays.are_strays(points.xyz)] |= STRAY
        return self._pieces
