"""Detecting clumps of low noise, such as multipath echoes, too large to pass for strays."""

import numpy as np

_MAX_FRACTION = 0.05  # of the filled cells


def sunken_cells(lows: np.ndarray, gap: float) -> np.ndarray:
    """A mask of the few cells of a grid, if any, that lie under a tall empty layer.

    The layer is level, or follows the grid's overall slope. A sinkhole or a gully is safe, since
    its sides fill the layer, and so is a courtyard with a street in the grid. Empty cells are inf.
    """
    filled = np.isfinite(lows)
    z = lows[filled] - lows.min()
    places = np.array([*np.nonzero(filled), np.ones(len(z))])
    plane = np.linalg.lstsq(places @ places.T, places @ z)[0]
    sunken = np.zeros_like(filled)
    sunken[filled] = _under_gap(z, gap) | _under_gap(z - plane @ places, gap)
    return sunken


def _under_gap(z: np.ndarray, gap: float) -> np.ndarray:
    lowest = np.sort(z)[: 1 + int(_MAX_FRACTION * len(z))]
    return z < lowest[1:][np.diff(lowest) > gap].max(initial=-np.inf)
