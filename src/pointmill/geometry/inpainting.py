"""Filling the gaps of a grid with a smooth surface."""

import numpy as np

_SWEEPS = 6  # of relaxation, at each level


def inpaint(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A surface that keeps the values of weight 1, and spans those of weight 0 like a membrane.

    It is solved from coarse to fine, so a gap may be of any width. Some weight must be positive.
    """
    known = np.where(weights > 0, values, 0) * weights
    if values.size == 1:
        return np.asarray(known / weights)
    total, mass = _pooled(known), _pooled(weights)
    coarse = inpaint(total / np.maximum(mass, 1e-12), np.minimum(mass, 1))
    surface = coarse.repeat(2, axis=0).repeat(2, axis=1)[: len(values), : values.shape[1]]
    free = (1 - weights) / 4
    for _ in range(_SWEEPS):
        wide = np.pad(surface, 1, "edge")
        surface = known + free * (
            wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:]
        )
    return surface


def _pooled(grid: np.ndarray) -> np.ndarray:
    """The sums over 2 x 2 cells."""
    even = np.pad(grid, [(0, side % 2) for side in grid.shape])
    return np.asarray(even[::2, ::2] + even[1::2, ::2] + even[::2, 1::2] + even[1::2, 1::2])
