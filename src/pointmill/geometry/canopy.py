"""Surfaces from the highest point of each cell: filling their holes and pits."""

import math

import numpy as np

from pointmill.geometry.context import box_minimum
from pointmill.geometry.jit import kernel

_WIDEST_HOLE = 4.0  # metres
_PIT_DEPTH, _PIT_ROUNDS = 1.0, 3  # metres under the cells around; passes


def fill_rounds(cell: float) -> int:
    """The cells by which `without_holes` reaches."""
    return min(math.ceil(_WIDEST_HOLE / 2 / cell), 16)


def pit_free_reach(cell: float) -> int:
    """The cells by which `pit_free` reaches."""
    return 2 * fill_rounds(cell) + _PIT_ROUNDS + 1


def without_holes(top: np.ndarray, cell: float) -> np.ndarray:
    """Give NaN cells the mean of their neighbours, so that sparse points make a closed surface."""
    top = np.pad(top.astype(np.float32), 1, constant_values=np.nan)
    for _ in range(fill_rounds(cell)):
        _fill_holes(top.copy(), top)
    return top[1:-1, 1:-1]


def pit_free(heights: np.ndarray, cell: float) -> np.ndarray:
    """A canopy height model without the holes, and the pits where pulses went deep into a crown.

    A pit is a cell far under the median of its 3 x 3 cells, so gaps between crowns stay open.
    """
    reach = fill_rounds(cell)  # of a closing, so that no crown grows past the last points
    is_far = box_minimum(np.pad(np.isnan(heights), reach, "edge"), reach)
    enclosed = box_minimum(np.pad(~is_far, reach, "edge"), reach)
    heights = np.pad(np.fmax(without_holes(heights, cell), 0) * enclosed, 1)
    for fewest in [5] * _PIT_ROUNDS + [8]:
        _fill_pits(heights.copy(), fewest, np.empty(enclosed.shape[1], np.int32), heights)
    return heights[1:-1, 1:-1]


@kernel
def _fill_holes(before: np.ndarray, top: np.ndarray) -> None:
    for x in range(1, len(top) - 1):
        for y in range(1, top.shape[1] - 1):
            if before[x, y] != before[x, y]:
                total, count = 0.0, 0
                for u in range(x - 1, x + 2):
                    for v in range(y - 1, y + 2):
                        if before[u, v] == before[u, v]:
                            total, count = total + before[u, v], count + 1
                if count:
                    top[x, y] = total / count


@kernel
def _fill_pits(before: np.ndarray, fewest: int, overs: np.ndarray, heights: np.ndarray) -> None:
    """Raise each cell that `fewest` neighbours stand far over, to a level that so many reach."""
    for x in range(1, len(heights) - 1):
        for y in range(len(overs)):  # a loop of its own runs on several cells at once
            rim, over = before[x, y + 1] + np.float32(_PIT_DEPTH), 0
            for step in range(9):
                over += before[x + step // 3 - 1, y + step % 3] > rim
            overs[y] = over
        for y in range(len(overs)):
            for step in range(9 if overs[y] >= fewest else 0):
                level, over = before[x + step // 3 - 1, y + step % 3], 0
                for other in range(9):
                    over += before[x + other // 3 - 1, y + other % 3] >= level
                top = heights[x, y + 1]
                heights[x, y + 1] = level if (over >= fewest) & (level > top) else top
