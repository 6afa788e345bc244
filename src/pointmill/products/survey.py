"""One classified file with the points around it, on a grid that all files of a batch share."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from pointmill.cloud import (
    CONFIDENCE,
    NOISE_CODES,
    PointCloud,
    class_codes,
    finite_points,
    scalar_field,
)
from pointmill.config.classes import (
    GROUND,
    OTHER,
    OVERLAP,
    UNLABELLED_CODES,
    VEGETATION_LAYERS,
    WATER,
)
from pointmill.errors import FormatError, PointmillError
from pointmill.formats.source import Source
from pointmill.geometry.grids import SquareGrid, cells_of, highest
from pointmill.geometry.rectangles import within
from pointmill.geometry.squares import Square, around
from pointmill.geometry.tiled_tin import LONGEST_EDGE, TiledTin
from pointmill.geometry.tiles import Sorted, TileStore
from pointmill.progress import log, notice
from pointmill.spill import require_scratch
from pointmill.threads import map_ahead, map_in_waves

T = TypeVar("T")
Advance = Callable[[float], None]  # reports progress in points

TERRAIN_CODES = GROUND, WATER
UNSURE_BELOW = 0.7  # a confidence

_UNSURE, _BORROWED = 0x100, 0x200  # bits beside a point's code
_FEW_PLANTS = 0.02  # for each unclassified point; so few mean that vegetation was not classified
_MOST_CELLS = 2**32  # in the bounds of one file
_WIDEST_SEAM = 5.0  # metres between the bounds of adjacent files
_SCRATCH_BYTES = 60  # for a point
_READING, _TRIANGULATING = 0.5, 0.3  # fractions of the time on a file


@dataclass(frozen=True)
class Plan:
    """The grid of a batch, and what its product needs. Lengths are in metres."""

    cell: float
    side: int  # cells along a square
    margin: float  # of the triangulation
    reach: float  # within which other files' points are needed
    needs_ground: bool
    needs_points: bool  # besides those of the terrain
    needs_confidence: bool

    def extent(self, bounds: np.ndarray) -> np.ndarray:
        """The first and the last cell of 2 x 2 bounds."""
        return np.floor(bounds / self.cell).astype(np.int64)


@dataclass(frozen=True)
class Halo:
    """What a file gives to one of its neighbours."""

    bounds: np.ndarray  # 2 x 2, of the whole file
    has_vegetation: bool  # likewise
    rim: np.ndarray  # of its terrain
    points: tuple[np.ndarray, np.ndarray] | Source  # those near by or, if they are many, the file
    is_earlier: bool  # in the batch, so that it owns the cells which both have


@dataclass(frozen=True)
class Points:
    """The points of one square."""

    xyz: np.ndarray
    cells: np.ndarray  # flat indices into the square
    codes: np.ndarray
    unsure: np.ndarray
    side: int
    square: Square

    def having(self, codes: Iterable[int]) -> np.ndarray:
        return np.asarray(np.isin(np.arange(256), list(codes))[self.codes])

    def count(self, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.bincount(self.cells[chosen], minlength=self.side**2).astype(np.float32)

    def top(self, chosen: np.ndarray | slice = slice(None), sign: int = 1) -> np.ndarray:
        """The highest z in each cell or, with a `sign` of -1, the lowest. NaN if there is none."""
        return sign * highest(self.cells[chosen], sign * self.xyz[chosen, 2], self.side)


class Survey:
    """A file's points on disk, in metres, without those that are noise or withheld.

    Every cell within `Plan.reach` of the file gets the value that it would have if the whole batch
    were one file.
    """

    def __init__(self, file: Source, plan: Plan, threads: int, advance: Advance) -> None:
        self.file, self.plan, self._threads, self._advance = file, plan, threads, advance
        self.codes = np.zeros(256, np.int64)  # of all the file's own points
        self.bounds = np.array([[np.inf] * 2, [-np.inf] * 2])
        self._stack, size = ExitStack(), plan.cell * plan.side
        self._pool = ThreadPoolExecutor(threads, "pointmill-square")
        self._tin = self._own(TiledTin(size, plan.margin, self._pool, threads))
        self._store = self._own(TileStore(size, 0, 1))
        self._halos: list[Halo] = []
        self._overlaps = False

    def load(self, on_chunk: Callable[[np.ndarray, np.ndarray], None] = lambda *_: None) -> None:
        """Read the file. `on_chunk` gets the points that the product needs, and their values."""
        require_scratch(self.file.count * _SCRATCH_BYTES, f"Working on {self.file.name}")
        for codes, bounds, xyz, values in self._add(self._chunks(self.file), self._pack):
            self.codes += codes
            self.bounds = np.array(
                [np.fmin(self.bounds, bounds)[0], np.fmax(self.bounds, bounds)[1]]
            )
            self._advance(codes.sum() * _READING)
            on_chunk(xyz, values)
        if not np.isfinite(self.bounds).all():
            raise FormatError(f"{self.file.name}: it has no points but noise and withheld ones.")
        if not within(self.bounds, self.file.claimed_bounds[:, :2], 1).all():
            log.warning(
                "%s has points outside the bounds in its header, so its borders with other files "
                "may show. Save it again with a tool that corrects them.",
                self.file.name,
            )
        unlabelled = self.codes[[*UNLABELLED_CODES, *NOISE_CODES, OVERLAP]].sum()
        if self.plan.needs_ground and unlabelled == self.codes.sum():
            raise self._no_ground()
        if np.prod(np.ptp(self.bounds, axis=0) / self.plan.cell) > _MOST_CELLS:
            width, depth = np.ptp(self.bounds, axis=0) / 1000
            raise FormatError(
                f"{self.file.name}: its points span {width:,.1f} by {depth:,.1f} km, which is too "
                f"much for cells of {self.plan.cell:g} m. Class any strays as noise, or cut it up."
            )

    def add_halos(self, halos: Sequence[Halo]) -> None:
        """Take in what the neighbours give, once the file itself is loaded."""

        def near(cloud: PointCloud) -> tuple[np.ndarray, ...]:
            return self._pack(cloud[within(cloud.xyz, self.bounds, self.plan.reach)], _BORROWED)

        def borrowed(points: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, ...]:
            return points[0], points[1] | _BORROWED

        for halo in halos:
            self._tin.add_rim(halo.rim)
            self._halos.append(halo)
            if isinstance(halo.points, Source):
                added = self._add(self._chunks(halo.points), near)
            else:
                added = self._add([halo.points], borrowed)
            with suppress(PointmillError):  # reported when that file's own turn comes
                for *_, xyz, _ in added:
                    self._overlaps |= bool(within(xyz, self.bounds, 0).any())
        has_terrain = self._tin.squares() or any(len(h.rim) for h in halos)
        if self.plan.needs_ground and not has_terrain:
            raise self._no_ground()

    def rim(self) -> np.ndarray:
        return self._tin.rim()

    @property
    def has_vegetation(self) -> bool:
        own = self.codes[list(VEGETATION_LAYERS)].sum() > _FEW_PLANTS * self.codes[OTHER]
        return bool(own or any(halo.has_vegetation for halo in self._halos))

    @cached_property
    def plant_codes(self) -> tuple[int, ...]:
        """The codes of the canopy. Many producers leave it unclassified."""
        if self.has_vegetation or not self.codes[OTHER]:
            return VEGETATION_LAYERS
        notice(
            "%s has hardly any vegetation (3 to 5), so its unclassified points (1) count as "
            "canopy. If they include buildings, run `pointmill predict` first.",
            self.file.name,
        )
        return (OTHER, *VEGETATION_LAYERS)

    @cached_property
    def extent(self) -> np.ndarray:
        """The first and the last cell of the file, stretched over any seam to an earlier file."""
        own = self.plan.extent(self.bounds)
        extent, widest = own.copy(), _WIDEST_SEAM / self.plan.cell + 2
        for other in self._earlier:
            before, after = own[0] - other[1], other[0] - own[1]
            for axis in range(2):
                if max(before[1 - axis], after[1 - axis]) <= 0:  # they lie side by side
                    if 1 < before[axis] <= widest:
                        extent[0, axis] = min(extent[0, axis], other[1, axis] + 1)
                    if 1 < after[axis] <= widest:
                        extent[1, axis] = max(extent[1, axis], other[0, axis] - 1)
        return extent

    def squares(self, reach: float = LONGEST_EDGE, beyond: float = 0) -> list[Square]:
        """The squares of the extent, and `beyond` it, that are within `reach` of a point."""
        size, cells = self.plan.cell * self.plan.side, math.ceil(beyond / self.plan.cell)
        low, high = (self.extent + np.array([[-cells], [cells]])) // self.plan.side
        filled = self._store.cores.runs.keys() | self._tin.squares()
        rings = math.ceil((reach + beyond) / size)
        xs, ys = (range(low[axis], high[axis] + 1) for axis in range(2))
        return [s for s in product(xs, ys) if not (filled and filled.isdisjoint(around(s, rings)))]

    def first_cell(self, square: Square, pad: int = 0) -> np.ndarray:
        return np.multiply(square, self.plan.side) - pad

    def owned(self, square: Square, pad: int = 0) -> np.ndarray:
        """Which cells of a window are this file's to report on. Each cell has one owner."""
        x, y = self.first_cell(square, pad)[:, None] + np.arange(self.plan.side + 2 * pad)

        def inside(extent: np.ndarray) -> np.ndarray:
            (left, front), (right, back) = extent
            return np.outer((x >= left) & (x <= right), (y >= front) & (y <= back))

        return inside(self.extent) & ~np.any([inside(other) for other in self._earlier], axis=0)

    def terrain(
        self, squares: Sequence[Square], places: np.ndarray | None = None
    ) -> tuple[SquareGrid, np.ndarray]:
        """The terrain's height at the centres of the squares' cells, and at N x 2 more places."""
        side, cell, grid = self.plan.side, self.plan.cell, self._grid(np.float32)
        places = np.empty((0, 2)) if places is None else places
        homes, heights = np.floor(places / (side * cell)), np.full(len(places), np.nan)
        centres = np.indices((side, side)).reshape(2, -1).T + 0.5

        def positions(square: Square) -> np.ndarray:
            own = places[(homes == square).all(axis=1)]
            return np.concatenate([(centres + self.first_cell(square)) * cell, own])

        step = self.file.count * _TRIANGULATING / len({*squares, *self._tin.squares()})
        for square, z in self._tin.heights(squares, positions, lambda: self._advance(step)):
            grid.put(square, z[: side * side])
            heights[(homes == square).all(axis=1)] = z[side * side :]
        return grid, heights

    def grids(self, *layers: Callable[[Points], np.ndarray]) -> list[SquareGrid]:
        """A float32 raster for each function of a square's points. Empty squares are NaN."""

        def rasterize(square: Square) -> list[np.ndarray]:
            points = self._points(square)
            return [layer(points) for layer in layers]

        grids, filled = [self._grid(np.float32) for _ in layers], list(self._store.cores.runs)
        for square, values in zip(filled, self.map(rasterize, filled, 0), strict=True):
            for grid, cells in zip(grids, values, strict=True):
                grid.put(square, cells)
        return grids

    def map(
        self, work: Callable[[Square], T], squares: Sequence[Square], fraction: float = 0.2
    ) -> Iterator[T]:
        """Work on squares in parallel. It counts as this `fraction` of the time on the file."""
        for result in map_ahead(self._pool, work, squares, self._threads + 1):
            self._advance(self.file.count * fraction / len(squares))
            yield result

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._stack.close()

    @cached_property
    def _earlier(self) -> list[np.ndarray]:
        return [self.plan.extent(halo.bounds) for halo in self._halos if halo.is_earlier]

    def _own(self, scratch: T) -> T:
        return self._stack.enter_context(closing(scratch))  # type: ignore[type-var]

    def _grid(self, dtype: DTypeLike) -> SquareGrid:
        return self._own(SquareGrid(self.plan.side, dtype, np.nan))

    def _chunks(self, file: Source) -> Iterator[PointCloud]:
        unsure = [CONFIDENCE] if self.plan.needs_confidence and CONFIDENCE in file.fields else []
        return file.chunks(["classification", "withheld", *unsure], self._threads)

    def _pack(self, cloud: PointCloud, mark: int = 0) -> tuple[np.ndarray, ...]:
        """A chunk's counts of codes and its bounds, then the points needed and their values."""
        values = class_codes(cloud).astype(np.uint16)
        counts = np.bincount(values, minlength=256)
        usable = np.zeros(len(cloud), bool)
        usable[finite_points(cloud.xyz)] = True
        usable &= ~np.isin(np.arange(256), NOISE_CODES)[values]
        if "withheld" in cloud.fields:
            usable &= scalar_field(cloud, "withheld") == 0
        ends = ((np.min, np.inf), (np.max, -np.inf))
        bounds = [[f(axis, where=usable, initial=i) for axis in cloud.xyz.T[:2]] for f, i in ends]
        if not self.plan.needs_points:
            usable &= _is_terrain(values)
        if CONFIDENCE in cloud.fields:  # it is 0 for points that the model left alone
            confidence = scalar_field(cloud, CONFIDENCE)
            values[(confidence > 0) & (confidence < UNSURE_BELOW)] |= _UNSURE
        return counts, np.array(bounds), cloud.xyz.compress(usable, axis=0), values[usable] | mark

    def _add(
        self, items: Iterable[T], pack: Callable[[T], tuple[np.ndarray, ...]]
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Store the points and values with which `pack` ends for each item, and yield all of it."""

        def sort(item: T) -> tuple[tuple[np.ndarray, ...], tuple[Sorted, Sorted], Sorted]:
            *_, xyz, values = packed = pack(item)
            terrain = xyz.compress(_is_terrain(values) & self.plan.needs_ground, axis=0)
            others = slice(None if self.plan.needs_points else 0)
            points = self._store.sort_cores(xyz[others], values[others, None])
            return packed, self._tin.sort(terrain), points

        for packed, terrain, points in map_in_waves(self._pool, sort, items, self._threads):
            self._tin.add(*terrain)
            self._store.cores.add(points)
            yield packed

    def _points(self, square: Square) -> Points:
        xyz, values = self._store.cores.read(square, 0, 1)
        values = values[:, 0]
        if self._overlaps and (borrowed := values >= _BORROWED).any():  # tiles with a buffer
            keys = np.rint(xyz * 1000).astype(np.int64) @ [2**42 + 15, 2**21 + 17, 1]
            kept = ~borrowed
            firsts = np.unique(keys, return_index=True)[1]  # the file's own points come first
            kept[firsts] = True
            xyz, values = xyz[kept], values[kept]
        cells = cells_of(xyz, square, self.plan.cell, self.plan.side)
        return Points(
            xyz, cells, values.astype(np.uint8), values & _UNSURE > 0, self.plan.side, square
        )

    def _no_ground(self) -> FormatError:
        return FormatError(
            f"{self.file.name}: it has no ground points (class 2). Classify it first, with "
            "`pointmill predict aerial`."
        )


def _is_terrain(values: np.ndarray) -> np.ndarray:
    codes = values.astype(np.uint8)
    return np.asarray((codes == GROUND) | (codes == WATER))
