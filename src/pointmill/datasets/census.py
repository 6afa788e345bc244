"""What a file holds, from one pass in bounded memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pointmill.formats.protocol import Source
from pointmill.geometry.squares import group_by_square

_CELL = 5.0  # metres; holds a few points even in the sparsest survey


@dataclass(frozen=True)
class Census:
    points: int
    bounds: np.ndarray | None  # 2 x 3, over finite points
    codes: np.ndarray  # points with each of the 256 class codes
    density: float  # points per square metre in the median occupied cell


def take_census(source: Source, threads: int, advance: Callable[[int], None]) -> Census:
    codes, corners = np.zeros(256, np.int64), []
    cells: Counter[complex] = Counter()
    for chunk in source.chunks(["classification"], threads):
        if "classification" in chunk.fields:
            codes += np.bincount(chunk.fields["classification"], minlength=256)
        xyz = (
            chunk.xyz if np.isfinite(chunk.xyz).all() else chunk.xyz[np.isfinite(chunk.xyz).all(1)]
        )
        if len(xyz):
            corners += [[axis.min() for axis in xyz.T], [axis.max() for axis in xyz.T]]
            groups = group_by_square(xyz, _CELL)
            keys = (groups.squares @ np.array([1, 1j])).tolist()
            cells.update(dict(zip(keys, groups.counts.tolist(), strict=True)))
        advance(len(chunk))
    if not cells:
        return Census(source.count, None, codes, 0.0)
    bounds = np.array([np.min(corners, axis=0), np.max(corners, axis=0)])
    density = float(np.median(list(cells.values()))) / _CELL**2
    return Census(source.count, bounds, codes, density)
