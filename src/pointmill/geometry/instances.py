"""The instance step: which cells of a raster of heights belong to one object.

Cells are taken from the highest down, and each joins the object of its highest neighbour. Where two
objects meet, they become one unless the lower stands out as a peak of its own. With a rule that no
peak meets, the objects are the connected parts. With `CROWNS` it is a watershed that is simplified
by persistence (Edelsbrunner et al., 2002).
"""

import math
from typing import NamedTuple

import numpy as np

from pointmill.geometry.jit import inner_kernel, int64, kernel

CROWN_CELL, CROWN_REACH = 0.5, 16.0  # metres: the cell for trees, and the widest crown's radius
LOWEST_CROWN = 1.0  # metres

_SHARPENING, _MOST_RELIEF = 1.25, 0.6  # of a cell's height over its surroundings; metres of that


class Peaks(NamedTuple):
    """What makes a peak an object of its own, beside a higher one. Lengths are in metres."""

    rise: float  # its height over the saddle between them
    distance: float  # between them, to which a fraction of the higher one's height is added
    fraction: float


CONNECTED, CROWNS = Peaks(math.inf, 0.0, 0.0), Peaks(0.1, 1.75, 0.07)


def find_objects(heights: np.ndarray, cell: float, rule: Peaks) -> np.ndarray:
    """For each cell, the flat index of its object's highest cell, or -1 where its height is NaN.

    No height is negative.
    """
    padded = np.pad(np.nan_to_num(heights.astype(np.float32), nan=-1), 1, constant_values=-1)
    flat, depth = padded.ravel(), padded.shape[1]
    steps = np.delete(np.add.outer([-depth, 0, depth], [-1, 0, 1]).ravel(), 4)
    parents, saddles = np.full(len(flat), -1, np.int32), np.empty(len(flat), np.int64)
    count = _climb(flat, flat.view(np.int32), steps, parents, saddles)
    rise, distance, fraction = map(float, rule)
    order, peaks = np.sort(saddles[:count]), np.empty(heights.shape, np.int64)
    _flood(flat, steps, order, float(cell), rise, distance, fraction, parents, peaks)
    return peaks


def find_crowns(canopy: np.ndarray) -> np.ndarray:
    """`find_objects` for the trees of a pit-free canopy height model with cells of `CROWN_CELL`.

    The canopy is sharpened a little, so that a crown on the shoulder of another gets a peak.
    """
    smooth, wide = canopy, np.pad(canopy, 8)
    for _ in range(2):  # along each axis
        smooth = np.pad(smooth, [(1, 1), (0, 0)])
        smooth = (smooth[:-2] + 2 * smooth[1:-1] + smooth[2:]).T / 4
        for step in (1, 3, 1, 3):  # together near a Gaussian of 1.8 m
            wide = wide[: -2 * step] + wide[step:-step] + wide[2 * step :]
        wide = wide.T / 81
    sharp = (smooth + _SHARPENING * (smooth - wide).clip(-_MOST_RELIEF, _MOST_RELIEF)).clip(0)
    return find_objects(np.where(canopy >= LOWEST_CROWN, sharp, np.nan), CROWN_CELL, CROWNS)


@inner_kernel
def _root(parents: np.ndarray, at: int) -> int:
    while parents[at] != at:
        parents[at] = parents[parents[at]]
        at = parents[at]
    return at


@inner_kernel
def _is_before(heights: np.ndarray, first: int, second: int) -> bool:
    """Whether one cell is taken before another."""
    return (heights[first] > heights[second]) | (heights[first] == heights[second]) & (
        first < second
    )


@kernel
def _climb(
    heights: np.ndarray,
    bits: np.ndarray,
    steps: np.ndarray,
    parents: np.ndarray,
    saddles: np.ndarray,
) -> int:
    """Join each cell to its peak. List those beside a higher cell of another, as keys to sort."""
    for at in range(len(heights)):
        if heights[at] >= 0:
            highest, top = at, np.float32(-1)
            for step in steps:
                height = heights[np.uint64(at + step)]
                highest, top = (at + step if height > top else highest), max(height, top)
            parents[at] = highest if _is_before(heights, highest, at) else at
    for at in range(len(heights)):
        if heights[at] >= 0:
            parents[at] = _root(parents, at)
    count = 0
    for at in range(len(heights)):
        if heights[at] >= 0:
            meets = False
            for step in steps:
                meets |= _is_before(heights, at + step, at) & (parents[at + step] != parents[at])
            saddles[count] = -(int64(bits[at]) & 0x7FFFFFFF) << 32 | at
            count += meets
    return count


@kernel
def _flood(
    heights: np.ndarray,
    steps: np.ndarray,
    saddles: np.ndarray,
    cell: float,
    rise: float,
    distance: float,
    fraction: float,
    parents: np.ndarray,
    peaks: np.ndarray,
) -> None:
    """Merge peaks at their saddles, in a union-find forest whose roots are those that remain."""
    depth = peaks.shape[1] + 2
    for saddle in saddles:
        at = saddle & 0xFFFFFFFF
        for step in steps:
            if (parents[at + step] == parents[at]) | (not _is_before(heights, at + step, at)):
                continue
            high, low = _root(parents, at), _root(parents, at + step)
            if _is_before(heights, low, high):
                high, low = low, high
            east, north = high // depth - low // depth, high % depth - low % depth
            apart = cell * math.sqrt(east * east + north * north)
            if heights[low] - heights[at] < rise or apart < distance + fraction * heights[high]:
                parents[low] = high
    for x in range(len(peaks)):
        for y in range(peaks.shape[1]):
            at = (x + 1) * depth + y + 1
            root = _root(parents, at) if heights[at] >= 0 else -1
            peaks[x, y] = -1 if root < 0 else root - depth + 1 - 2 * (root // depth)
