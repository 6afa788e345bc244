"""What a file holds, from one pass in bounded memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pointmill.cloud import class_codes, finite_points
from pointmill.formats.source import Source
from pointmill.geometry.squares import group_by_square

_CELL = 5.0  # metres; holds a few points even in the sparsest survey


@dataclass(frozen=True)
class Census:
    points: int
    bounds: np.ndarray | None  # 2 x 3, over finite points, in the file's units
    codes: np.ndarray  # points with each of the 256 class codes
    density: float  # points per square metre in the median occupied cell


def take_census(source: Source, threads: int, advance: Callable[[int], None]) -> Census:
    codes, corners = np.zeros(256, np.int64), []
    cells: Counter[complex] = Counter()
    for chunk in source.stored_chunks(["classification"], threads):
        codes += np.bincount(class_codes(chunk), minlength=256)
        xyz = chunk.xyz[finite_points(chunk.xyz)]
        if len(xyz):
            corners += [[axis.min() for axis in xyz.T], [axis.max() for axis in xyz.T]]
            metres = source.to_metres(xyz)
            groups = group_by_square(metres[finite_points(metres)], _CELL)
            keys = (groups.squares @ np.array([1, 1j])).tolist()
            cells.update(dict(zip(keys, groups.counts.tolist(), strict=True)))
        advance(len(chunk))
    points, codes = int(codes.sum()), codes * bool(source.label_field)
    if not cells:
        return Census(points, None, codes, 0.0)
    bounds = np.array([np.min(corners, axis=0), np.max(corners, axis=0)])
    density = float(np.median(list(cells.values()))) / _CELL**2
    return Census(points, bounds, codes, density)
