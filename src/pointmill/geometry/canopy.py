"""Surfaces from the highest point of each cell: filling their holes and pits."""

import math

import numpy as np

from pointmill.geometry.grids import neighbours

_WIDEST_HOLE = 4.0  # metres
_PIT_DEPTH, _PIT_ROUNDS = 1.0, 3  # metres under the cells around; passes


def fill_rounds(cell: float) -> int:
    """The cells by which `without_holes` reaches."""
    return min(math.ceil(_WIDEST_HOLE / 2 / cell), 16)


def pit_free_reach(cell: float) -> int:
    """The cells by which `pit_free` reaches."""
    return fill_rounds(cell) + _PIT_ROUNDS + 1


def without_holes(top: np.ndarray, cell: float) -> np.ndarray:
    """Give NaN cells the mean of their neighbours, so that sparse points make a closed surface."""
    top = top.copy()
    for _ in range(fill_rounds(cell)):
        known = ~np.isnan(top)
        counts = neighbours(known.astype(np.float32), 0).sum(axis=0)
        if not (holes := ~known & (counts > 0)).any():
            break
        top[holes] = neighbours(np.nan_to_num(top), 0).sum(axis=0)[holes] / counts[holes]
    return top


def pit_free(heights: np.ndarray, cell: float) -> np.ndarray:
    """A canopy height model without the holes, and the pits where pulses went deep into a crown.

    A pit is a cell far under the median of its 3 x 3 cells, so gaps between crowns stay open.
    """
    heights = np.nan_to_num(without_holes(heights, cell))
    for _ in range(_PIT_ROUNDS):
        around = neighbours(heights, 0)
        suspects = (around > heights + _PIT_DEPTH).sum(axis=0) > 4
        heights[suspects] = np.sort(around[:, suspects], axis=0)[4]
    rim = np.delete(neighbours(heights, 0), 4, axis=0).min(axis=0)
    return np.where(heights < rim - _PIT_DEPTH, rim, heights)
