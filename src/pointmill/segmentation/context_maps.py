"""The wide context of a whole cloud, worked out region by region and kept on disk for its tiles."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from itertools import product

import numpy as np

from pointmill.geometry import simd
from pointmill.geometry.context import context_reach, wide_context
from pointmill.geometry.jit import kernel
from pointmill.geometry.raster import BLOCK, Raster
from pointmill.geometry.squares import Square
from pointmill.segmentation.context_network import (
    BORDER,
    open_context_network,
    terrain_under,
)
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.spill import Spill
from pointmill.threads import map_ahead

_REGION = 24  # blocks along a side
_MOST_AT_ONCE = 4  # regions, each of which may take 150 MB
_SIDE = BLOCK + 2  # of a stored block, which has a rim for interpolation


@dataclass(frozen=True)
class PointContext:
    """The wide context at N points."""

    heights: np.ndarray  # W x N: over each of `WideContext.surfaces`, then over any terrain
    odds: np.ndarray  # K x N logits: a row for each of `ODDS`, or none without a context network
    brightness: np.ndarray  # N: the mean around each point


def reach_of(spec: SegmentationSpec) -> float:
    """The distance in metres within which other files can change a point's context."""
    reach = context_reach(spec.context_cell, spec.context_windows, spec.step_reach)
    return reach + BORDER * spec.context_cell * bool(spec.context_network)


class ContextMaps:
    """Maps of the surfaces, the odds and the mean brightness, for chosen blocks of a raster."""

    def __init__(self, spec: SegmentationSpec, raster: Raster) -> None:
        self._spec, self._raster = spec, raster
        self._maps = Spill(np.float32, _SIDE, _SIDE, spec.context_heights + spec.context_odds + 1)
        self._rows: dict[Square, int] = {}

    def compute(self, blocks: Iterable[Square], pool: Executor, threads: int) -> Iterator[None]:
        """Map these blocks, once the raster is whole. It yields after each region."""
        regions = defaultdict(list)
        for x, y in blocks:
            regions[x // _REGION, y // _REGION].append((x, y))
        ahead = min(threads, _MOST_AT_ONCE)
        with closing(map_ahead(pool, self._region, regions.values(), ahead)) as mapped:
            for own, maps in zip(regions.values(), mapped, strict=True):
                self._rows |= {b: row for row, b in enumerate(own, self._maps.append(maps))}
                yield

    def sample(self, xyz: np.ndarray) -> PointContext:
        """The context of one tile's float64 points, which lie in mapped blocks.

        A height is 0 where the raster knows no surface.
        """
        x, y, size = xyz[:, 0], xyz[:, 1], self._raster.cell * BLOCK
        first = np.floor(np.array([x.min(), y.min()]) / size).astype(np.int64)
        last = np.floor(np.array([x.max(), y.max()]) / size).astype(np.int64)
        table = np.array([self._rows.get(block, -1) for block in _between(first, last)])
        rows, table = np.unique(table.clip(0), return_inverse=True)  # no point lies in a -1
        maps = self._maps.gather(np.column_stack([rows, np.ones_like(rows)]))
        table, heights = table.reshape(last - first + 1), self._spec.context_heights
        values = np.empty((maps.shape[-1], len(xyz)), np.float32)
        maps = simd.pad_columns(maps.reshape(-1, len(values)))
        maps[:, :heights] *= -1
        is_height = simd.pad_columns(np.arange(len(values))[None] < heights)
        _sample(maps, is_height, table, first, self._raster.cell, xyz, is_height.copy(), values)
        return PointContext(values[:heights], values[heights:-1], values[-1])

    def close(self) -> None:
        self._maps.close()

    def _region(self, blocks: list[Square]) -> np.ndarray:
        spec, wanted = self._spec, np.array(blocks)
        low, high = wanted.min(axis=0), wanted.max(axis=0)
        first, last = low * BLOCK - 1, (high + 1) * BLOCK
        if spec.context_network:  # it takes in what lies around, and a rim of empty blocks
            around = _between(low - BORDER // BLOCK, high + BORDER // BLOCK)
            seen = np.array([*blocks, *(block for block in around if block in self._raster)])
            first = np.maximum(seen.min(axis=0) - 1, low - BORDER // BLOCK) * BLOCK
            last = (np.minimum(seen.max(axis=0) + 1, high + BORDER // BLOCK) + 1) * BLOCK - 1
        context = wide_context(
            self._raster,
            first,
            last,
            spec.context_windows,
            spec.step_reach,
            skip_strays=bool(spec.context_network),
        )
        layers = list(context.surfaces)
        if spec.context_network:
            odds = open_context_network(spec.context_network)(context)
            layers += [terrain_under(context, odds), *odds]
        maps = np.stack([*layers, context.brightness], axis=-1, dtype=np.float32)
        return np.array([maps[x : x + _SIDE, y : y + _SIDE] for x, y in wanted * BLOCK - 1 - first])


def _between(first: np.ndarray, last: np.ndarray) -> Iterator[Square]:
    return product(range(first[0], last[0] + 1), range(first[1], last[1] + 1))


@kernel
def _sample(
    maps: np.ndarray,
    is_height: np.ndarray,
    table: np.ndarray,
    first: np.ndarray,
    cell: float,
    xyz: np.ndarray,
    row: np.ndarray,
    samples: np.ndarray,
) -> None:
    """Interpolate the layers bilinearly. `maps` has a row for each cell, with surfaces negated."""
    for i in range(len(xyz)):
        u, v = xyz[i, 0] / cell, xyz[i, 1] / cell
        east, north = math.floor(u / BLOCK), math.floor(v / BLOCK)
        block = table[east - first[0], north - first[1]]
        u, v = u - east * BLOCK + 0.5, v - north * BLOCK + 0.5
        x, y = np.int64(u), np.int64(v)
        corner = (block * _SIDE + x) * _SIDE + y
        right, back = simd.full(u - x), simd.full(v - y)
        left, front = simd.full(1.0) - right, simd.full(1.0) - back
        for start in range(0, maps.shape[1], simd.LANES):
            z = simd.full(xyz[i, 2]) * simd.load(is_height, 0, start)
            value = left * front * (z + simd.load(maps, corner, start))
            value += left * back * (z + simd.load(maps, corner + 1, start))
            value += right * front * (z + simd.load(maps, corner + _SIDE, start))
            value += right * back * (z + simd.load(maps, corner + _SIDE + 1, start))
            simd.store(row, 0, start, value)
        for layer in range(len(samples)):
            samples[layer, i] = row[0, layer] if abs(row[0, layer]) < np.inf else np.float32(0)
