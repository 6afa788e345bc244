"""Statistics of a cloud file, from one pass in bounded memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pointmill.cloud import class_codes, finite_points
from pointmill.formats.source import Source
from pointmill.geometry.squares import group_by_square

_CELL = 5.0  # metres; holds a few points even in the sparsest survey
_MOST_CELLS = 200_000  # beyond this, only some diagonals of the grid are counted


@dataclass(frozen=True)
class FileStats:
    """A file's point count, bounds, class histogram and point density."""

    points: int
    bounds: np.ndarray | None  # 2 x 3, over finite points, in the file's units
    codes: np.ndarray  # points with each of the 256 class codes
    density: float  # points per square metre in the median occupied cell


def collect_stats(source: Source, threads: int, advance: Callable[[int], None]) -> FileStats:
    """Read the file once for its statistics. `advance` gets the size of each chunk."""
    codes, corners = np.zeros(256, np.int64), []
    cells, stride = Counter[complex](), 1
    for chunk in source.stored_chunks(["classification"], threads):
        codes += np.bincount(class_codes(chunk), minlength=256)
        xyz = chunk.xyz[finite_points(chunk.xyz)]
        if len(xyz):
            corners += [[axis.min() for axis in xyz.T], [axis.max() for axis in xyz.T]]
            metres = source.to_metres(xyz)
            groups = group_by_square(metres[finite_points(metres)], _CELL)
            keys = (groups.squares @ np.array([1, 1j])).tolist()
            counts = zip(keys, groups.counts.tolist(), strict=True)
            cells.update({key: n for key, n in counts if _is_counted(key, stride)})
        while len(cells) > _MOST_CELLS:
            stride *= 2
            cells = Counter({key: n for key, n in cells.items() if _is_counted(key, stride)})
        advance(len(chunk))
    points, codes = int(codes.sum()), codes * bool(source.label_field)
    if not cells:
        return FileStats(points, None, codes, 0.0)
    bounds = np.array([np.min(corners, axis=0), np.max(corners, axis=0)])
    density = float(np.median(list(cells.values()))) / _CELL**2
    return FileStats(points, bounds, codes, density)


def density_up_to(enough: float, source: Source, threads: int) -> float:
    """The point density, capped at `enough`. The points are read only if the header is no proof."""
    for own in filter(None, [source, source.whole]):  # a part gets the classes of the whole
        (left, front, _), (right, back, _) = own.claimed_bounds.tolist()
        if own.count >= enough * (right - left) * (back - front):
            return enough
    return min(collect_stats(source, threads, lambda _: None).density, enough)


def _is_counted(cell: complex, stride: int) -> bool:
    return (cell.real + cell.imag) % stride == 0
