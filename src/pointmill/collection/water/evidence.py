"""What one block shows of water: open patches, the covered links between them, and their banks.

A patch is open if it has water points or no points at all. Whether it is water is decided later,
once it is joined to those of other blocks. What lies beyond the surveyed outline is kept apart.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from pointmill.collection.block import Block, grown
from pointmill.collection.cache import Arrays
from pointmill.collection.codes import REAL, Role, selecting
from pointmill.collection.points import read_points
from pointmill.collection.run import Needs
from pointmill.collection.water.bodies import Water
from pointmill.config.classes import BRIDGE, BUILDING, WATER
from pointmill.geometry.grids import trimmed
from pointmill.geometry.jit import int64, kernel
from pointmill.geometry.shapes import packed, patches_of

# The columns of a sample, which stands in an open cell. Z is that of the water, bank or roof.
X, Y, Z, KIND, RISE, BANK_X, BANK_Y = range(7)
# Its kinds: water points; or a rim at bare ground, at ground beyond some cover, at a roof, at
# other cover or at the end of the survey.
SURFACE, BANK, FAR_BANK, ROOF, COVER, END = range(6)

SMALLEST_ISLAND = 12.0  # square metres

_BOAT = 100.0  # likewise
_LONGEST_LINK = 40.0  # metres, under a bridge or a row of trees
_NEAR, _BEYOND = 2.5, 4.0  # cells to a bare bank; and from there to where its rise is measured
_FAR = 12.0  # metres to a bank under cover
_RIPPLE = 0.1  # metres, within which ground is level with water points
_BESIDE_DECK, _UNDER_DECK = 5.0, 0.7  # metres, within which ground may be part of a bridge
_SAMPLE = 4  # cells along a sample of the surface
_WET, _GROUND, _DECK, _ROOF, _OTHER = range(5)
_WAYS = np.array([(x, y) for x in range(4) for y in range(-3, 4) if math.gcd(x, y) == 1][1:])
_DISC = np.hypot(*np.mgrid[-2:3, -2:3]) < 2.5
_SQUARE = np.ones((3, 3), bool)


def cell_for(density: float) -> float:
    """A cell that seldom lacks a point on land."""
    return 1.0 if density >= 2 else 2.0 if density >= 0.5 else 4.0


@dataclass(frozen=True)
class Evidence:
    """The stage that gives open patches, links and samples. With `given`, those are the patches."""

    cell: float
    given: Water | None = None

    @property
    def needs(self) -> Needs:
        reach = self._pad * self.cell
        return Needs(points=reach, outline=reach, fills_gaps=True)

    @property
    def _pad(self) -> int:
        return _SAMPLE * math.ceil((_LONGEST_LINK / self.cell + 4) / _SAMPLE)

    def on_block(self, block: Block) -> Arrays:
        cell, pad, cells = self.cell, self._pad, self._cells(block)
        if self.given is None:
            is_free = cells.is_wet | ~cells.has_points & cells.is_surveyed
            is_open = ndimage.binary_opening(is_free, _DISC)
        else:
            is_free = self.given.covers(block.centres(cell, pad).reshape(-1, 2))
            is_open = is_free = is_free.reshape(cells.is_wet.shape)
        is_link = is_calm = is_beyond = np.zeros_like(is_open)
        if self.given is None and is_open.any():
            is_open, is_link, is_calm = _parts(cells, is_free, is_open, cell)
        if self.given is None and not cells.is_surveyed.all():
            is_beyond = ndimage.binary_opening(~cells.has_points, _DISC) & ~is_open
            is_beyond = ndimage.binary_propagation(is_beyond & ~cells.is_surveyed, mask=is_beyond)
        if not (is_open.any() or is_beyond.any()):
            return {}
        ground = np.where(cells.is_land & ~is_link, cells.heights[_GROUND], np.inf)
        samples = [_surface_samples(cells, is_open, pad), _rim(cells, is_open, ground, pad, cell)]
        for own in filter(np.any, (is_calm, is_beyond)):
            outer = _rim(cells, is_open | own, np.where(own, np.inf, ground), pad, cell)
            samples.append(outer[own[*(outer[:, :2] + pad).astype(np.intp).T]])
        first, found = block.extent(cell)[0], {"samples": np.concatenate(samples)}
        for columns in (slice(X, Y + 1), slice(BANK_X, None)):
            found["samples"][:, columns] = (found["samples"][:, columns] + first + 0.5) * cell
        masks = {"open": is_open, "links": is_link, "calm": is_calm, "beyond": is_beyond}
        for name, own in masks.items():
            found |= packed(patches_of(trimmed(own, pad), first, cell), name)
        return found

    def _cells(self, block: Block) -> "_Cells":
        first, end = block.extent(self.cell, self._pad)
        counts, heights = np.zeros((5, *end - first), np.int32), np.zeros((4, *end - first))
        heights[_GROUND:] = np.inf
        kinds = np.full((8, 256), _OTHER, np.uint8)
        kinds[:, BUILDING], kinds[:, BRIDGE] = _ROOF, _DECK
        kinds[Role.TERRAIN], kinds[Role.TERRAIN, WATER] = _GROUND, _WET
        box = grown(block.box, self._pad * self.cell)
        for own in read_points(block.cache, block.tiles, box, selecting(*REAL)):
            _count(own.xyz, own.flags, own.codes, kinds, self.cell, first, counts, heights)
        return _Cells(counts, heights, block.is_surveyed(self.cell, self._pad))


@dataclass(frozen=True)
class _Cells:
    counts: np.ndarray  # by kind of point
    heights: np.ndarray  # the sum of the water's, and the lowest of the ground, a deck and a roof
    is_surveyed: np.ndarray

    @cached_property
    def has_points(self) -> np.ndarray:
        return np.asarray(self.counts.any(axis=0))

    @cached_property
    def is_wet(self) -> np.ndarray:
        return np.asarray(self.counts[_WET] >= np.maximum(self.counts[_GROUND], 1))

    @cached_property
    def is_land(self) -> np.ndarray:
        return np.asarray((self.counts[_GROUND] > 0) & ~self.is_wet)

    @cached_property
    def is_roof(self) -> np.ndarray:
        return np.asarray(self.counts[_ROOF] > self.counts[_OTHER])

    @cached_property
    def surface(self) -> np.ndarray:
        return np.asarray(self.heights[_WET] / self.counts[_WET].clip(1))


def _parts(
    cells: _Cells, is_free: np.ndarray, is_open: np.ndarray, cell: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The open cells, with narrow channels at bridges; the links; and the calm ground.

    Ground that is level with water points, or with a bridge, may be more of the same.
    """
    ground, is_open = cells.heights[_GROUND], is_open | _specks(cells, is_open, cell)
    over_water, _ = _over(ground, cells.surface, cells.is_wet & is_open)
    over_deck, away = _over(ground, cells.heights[_DECK], cells.counts[_DECK] > 0)
    if (at_deck := away * cell <= _BESIDE_DECK).any():
        is_narrow = ndimage.binary_opening(is_free, _SQUARE)
        is_open = is_open | ndimage.binary_propagation(is_narrow & at_deck, mask=is_narrow)
    is_doubtful = (np.abs(over_water) <= _RIPPLE) | at_deck & (over_deck > -_UNDER_DECK)
    is_closed = (cells.is_roof | ~(cells.is_surveyed | cells.has_points)) & ~is_open
    is_barred = (is_land := cells.is_land & ~is_doubtful) | is_closed
    is_link = _links(is_open, is_barred, ndimage.binary_dilation(is_land) & ~at_deck, cell)
    is_calm = (over_water > -1.5 * _RIPPLE) & (over_water < _RIPPLE / 2) & cells.is_land
    if is_calm.any():
        for_it, against = (
            ndimage.uniform_filter(own * np.float32(1), 3)
            for own in (is_calm | cells.is_wet, cells.is_land & ~is_calm)
        )
        is_calm = ndimage.binary_opening((for_it > against + 0.01) & ~is_open & ~is_closed, _DISC)
        is_calm = ndimage.binary_dilation(is_calm, _DISC, mask=~cells.is_land | is_doubtful)
    return is_open, is_link, is_calm & ~(is_open | is_link | is_closed)


def _specks(cells: _Cells, is_open: np.ndarray, cell: float) -> np.ndarray:
    """The small holes that boats, birds and waves leave. There may be thousands in a block."""
    labels, _ = ndimage.label(~is_open)
    areas, land = (np.bincount(labels.ravel(), own) for own in (None, cells.is_land.ravel()))
    return np.asarray((areas * cell**2 < np.where(land, SMALLEST_ISLAND, _BOAT))[labels])


def _over(ground: np.ndarray, z: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ground's height over the nearest chosen cell's `z`, and the cells to that. Or NaN."""
    if not chosen.any():
        return np.full(ground.shape, np.nan), np.full(ground.shape, np.nan)
    away, nearest = ndimage.distance_transform_edt(~chosen, return_indices=True)
    return ground - z[*nearest], away


def _links(
    is_open: np.ndarray, is_barred: np.ndarray, is_ashore: np.ndarray, cell: float
) -> np.ndarray:
    """The cells on a straight line from open water to open water, with no land beside it."""
    is_link = np.zeros_like(is_open)
    _join(is_open, is_barred | is_ashore & ~is_open, _WAYS, _LONGEST_LINK / cell, is_link)
    is_link = ndimage.binary_opening(is_link | is_open, _SQUARE) & ~is_open
    return np.asarray(ndimage.binary_dilation(is_link) & ~(is_open | is_barred))


def _surface_samples(grids: _Cells, is_open: np.ndarray, pad: int) -> np.ndarray:
    """The middle one of each few cells that have water points."""
    cells = np.argwhere(trimmed(grids.is_wet & is_open, pad))
    z, group = grids.surface[*(cells + pad).T], cells // _SAMPLE @ [is_open.shape[1], 1]
    _, starts, sizes = np.unique(group[order := np.lexsort([z, group])], True, False, True)
    middle = order[starts + (sizes - 1) // 2]
    return np.column_stack([cells[middle], z[middle], np.zeros((len(middle), 4))])


def _rim(
    grids: _Cells, is_open: np.ndarray, ground: np.ndarray, pad: int, cell: float
) -> np.ndarray:
    """A sample of what lies beside each open cell on a rim."""
    is_land = np.isfinite(ground)
    cells = np.argwhere(trimmed(is_open & (~ndimage.binary_erosion(is_open) | is_land), pad)) + pad
    if not len(samples := np.zeros((len(cells), 7))):
        return samples

    def beside(grid: np.ndarray, around: np.ndarray) -> np.ndarray:
        return np.asarray(grid[*(cells[:, None] + np.argwhere(around) - len(around) // 2).T])

    at_roof = beside(grids.is_roof & ~is_land, _SQUARE).any(axis=0)
    at_cover = beside(grids.has_points & ~is_open | is_land, _DISC).any(axis=0)
    samples[:, :2] = cells - pad
    samples[:, KIND] = np.select([at_roof, at_cover], [ROOF, COVER], END)
    if is_land.any():
        nearest = ndimage.distance_transform_edt(~is_land, None, False, True)
        banks = nearest[:, *cells.T].T
        away = np.hypot(*(banks - cells).T)
        outward = np.gradient(ndimage.gaussian_filter(1 - is_open * np.float32(1), 2))
        outward = np.array(outward)[:, *cells.T].T
        outward *= _BEYOND / np.hypot(*outward.T).clip(1e-6)[:, None]
        beyond = np.rint(banks + outward).astype(np.intp).clip(0, np.subtract(ground.shape, 1))
        samples[:, Z], samples[:, BANK_X:] = ground[*banks.T], banks - pad
        samples[:, RISE] = ground[*nearest[:, *beyond.T]] - samples[:, Z]
        samples[(away * cell <= _FAR) & at_cover & ~at_roof, KIND] = FAR_BANK
        samples[(away <= _NEAR) & ~at_roof, KIND] = BANK
    samples[at_roof, Z] = beside(grids.heights[_ROOF], _DISC).min(axis=0)[at_roof]
    return samples


@kernel
def _count(
    xyz: np.ndarray,
    flags: np.ndarray,
    codes: np.ndarray,
    kinds: np.ndarray,
    cell: float,
    first: np.ndarray,
    counts: np.ndarray,
    heights: np.ndarray,
) -> None:
    for i in range(len(xyz)):
        x, y = math.floor(xyz[i, 0] / cell) - first[0], math.floor(xyz[i, 1] / cell) - first[1]
        kind = kinds[flags[i] & 7, codes[i]]
        counts[kind, x, y] += 1
        if kind in (_GROUND, _DECK, _ROOF):
            heights[kind, x, y] = min(heights[kind, x, y], xyz[i, 2])
        elif kind == _WET:
            heights[kind, x, y] += xyz[i, 2]


@kernel
def _join(
    is_open: np.ndarray, is_barred: np.ndarray, ways: np.ndarray, longest: float, found: np.ndarray
) -> None:
    width, depth = is_open.shape
    for way in range(len(ways)):
        east, north = ways[way, 0], ways[way, 1]
        most = int64(longest / math.hypot(east, north))
        for i in range(width):
            for j in range(depth):
                for step in range(1, most + 1 if is_open[i, j] else 0):
                    x, y = i + step * east, j + step * north
                    if not (0 <= x < width and 0 <= y < depth) or is_barred[x, y]:
                        break
                    if is_open[x, y]:
                        for between in range(1, step):
                            found[i + between * east, j + between * north] = True
                        break
