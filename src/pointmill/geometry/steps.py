"""Step-edge features: how far a cell stands above its surroundings by sudden steps alone.

Along a line, a hill rises gradually and a roof in one step. A roof has a step down in nearly every
direction, the top of a cliff in a few, and a hill in none. Profiles in several directions follow
Sithole and Vosselman (2005) and Meng et al. (2009).
"""

import numpy as np

from pointmill.geometry.jit import kernel

STEP_RANKS = (1, 4, 7)  # of the eight directions, from the least drop to the greatest

_WIDEST_GAP = 4  # cells without points that a profile crosses
STEP_BORDER = 3 * _WIDEST_GAP  # cells beyond the reach that a step depends on

_DIRECTIONS = np.array([(1, 0), (0, 1), (1, 1), (1, -1)])
_LEAST_STEP = 0.75  # metres; it counts in full from twice this


def drops(lows: np.ndarray, reach: int) -> np.ndarray:
    """The drop by steps for each of `STEP_RANKS`, trimmed by `reach + STEP_BORDER`.

    Empty cells of `lows` are inf.
    """
    by_direction = _deepest(_steps(lows, _DIRECTIONS), _DIRECTIONS, reach, reach + STEP_BORDER)
    return np.sort(by_direction, axis=0)[list(STEP_RANKS)]


@kernel
def _steps(lows: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """The part of the rise from each cell to the next that the slope around it does not explain."""
    width, depth = lows.shape
    steps = np.zeros((len(directions), width, depth), np.float32)
    cells = np.empty((max(width, depth), 3), np.int64)
    slopes = np.zeros(max(width, depth) + 4)
    for d in range(len(directions)):
        dx, dy = directions[d]
        for x0 in range(width):
            for y0 in range(depth):
                if 0 <= x0 - dx < width and 0 <= y0 - dy < depth:
                    continue  # not the start of a line
                x, y, travelled, count = x0, y0, 0, 0
                while 0 <= x < width and 0 <= y < depth:
                    if lows[x, y] < np.inf:
                        cells[count, 0], cells[count, 1], cells[count, 2] = x, y, travelled
                        count += 1
                    x, y, travelled = x + dx, y + dy, travelled + 1
                for i in range(count - 1):
                    gap = cells[i + 1, 2] - cells[i, 2]
                    rise = lows[cells[i + 1, 0], cells[i + 1, 1]] - lows[cells[i, 0], cells[i, 1]]
                    slopes[i] = rise / gap if gap <= _WIDEST_GAP else np.nan
                for i in range(count - 1):
                    if not np.isnan(slopes[i]):
                        gap = cells[i + 1, 2] - cells[i, 2]
                        step = (slopes[i] - _median_slope(slopes, i, count - 1)) * gap
                        weight = min(max(abs(step) / _LEAST_STEP - 1, 0.0), 1.0)
                        steps[d, cells[i, 0], cells[i, 1]] = step * weight
    return steps


@kernel
def _median_slope(slopes: np.ndarray, i: int, count: int) -> float:
    """The median of five slopes. At a profile's end, the other side stands in for missing ones."""
    middle = slopes[i]
    a = slopes[i - 1] if i > 0 else np.nan
    b = slopes[i - 2] if i > 1 and not np.isnan(a) else np.nan
    c = slopes[i + 1] if i + 1 < count else np.nan
    d = slopes[i + 2] if i + 2 < count and not np.isnan(c) else np.nan
    a = a if not np.isnan(a) else c if not np.isnan(c) else middle
    c = a if np.isnan(c) else c
    b, d = c if np.isnan(b) else b, a if np.isnan(d) else d
    low, high = max(min(a, b), min(c, d)), min(max(a, b), max(c, d))
    return max(min(low, high), min(max(low, high), middle))


@kernel
def _deepest(steps: np.ndarray, directions: np.ndarray, reach: int, trim: int) -> np.ndarray:
    """For each way along each direction, the greatest drop that the steps add up to."""
    width, depth = steps.shape[1] - 2 * trim, steps.shape[2] - 2 * trim
    greatest = np.zeros((2 * len(directions), width, depth), np.float32)
    level = np.empty(depth, np.float32)
    for way in range(len(greatest)):
        dx, dy = directions[way // 2]
        sign = np.float32(1 if way % 2 else -1)
        for x in range(width):
            level[:], deepest = 0, greatest[way, x]
            for walked in range(reach):
                along = -1 - walked if way % 2 else walked
                row = steps[way // 2, trim + x + along * dx, trim + along * dy :]
                for y in range(depth):
                    level[y] += sign * row[y]
                    deepest[y] = max(deepest[y], level[y])
    return greatest
