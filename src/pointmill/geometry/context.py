"""Wide-context features from the raster: heights over large windows, and mean brightness.

A height is measured from the morphological opening of the lowest points: the surface that a flat
square of the window's size traces when pushed up from below. It passes under anything narrower than
the window, and follows an even slope exactly. Further heights are measured from the lowest points
less their `steps.drops`, which passes under roofs of any width and follows hills too.
"""

import math
from dataclasses import dataclass

import numpy as np

from pointmill.geometry.jit import inner_kernel, kernel
from pointmill.geometry.raster import BLOCK, EXTREMES, Raster, lowest

# Step-edge features: how far a cell stands above its surroundings by sudden steps alone.
#
# Along a line, a hill rises gradually and a roof in one step. A roof has a step down in nearly
# every direction, the top of a cliff in a few, and a hill in none. Profiles in several directions
# follow Sithole and Vosselman (2005) and Meng et al. (2009).

STEP_RANKS = (1, 4, 7)  # of the eight directions, from the least drop to the greatest

_WIDEST_GAP = 4  # cells without points that a profile crosses
STEP_BORDER = 3 * _WIDEST_GAP  # cells beyond the reach that a step depends on

_DIRECTIONS = np.array([(1, 0), (0, 1), (1, 1), (1, -1)])
_LEAST_STEP = 0.75  # metres; it counts in full from twice this


def drops(lows: np.ndarray, reach: int) -> np.ndarray:
    """The drop by steps for each of `STEP_RANKS`, trimmed by `reach + STEP_BORDER`.

    Empty cells of `lows` are inf.
    """
    steps, longest = np.zeros((len(_DIRECTIONS), *lows.shape), np.float32), max(lows.shape)
    _find_steps(lows, _DIRECTIONS, np.empty((longest, 3), np.int64), np.zeros(longest), steps)
    trim = reach + STEP_BORDER
    greatest = np.zeros((2 * len(_DIRECTIONS), *_trim(lows, trim).shape), np.float32)
    _deepest(steps, _DIRECTIONS, reach, trim, np.empty(greatest.shape[2], np.float32), greatest)
    return np.sort(greatest, axis=0)[list(STEP_RANKS)]


@kernel
def _find_steps(
    lows: np.ndarray,
    directions: np.ndarray,
    cells: np.ndarray,
    slopes: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Find the part of each rise to the next cell that the slope around it does not explain.

    `cells` and `slopes` hold one line's profile at a time.
    """
    width, depth = lows.shape
    for d in range(len(directions)):
        dx, dy = directions[d, 0], directions[d, 1]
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
                    if not math.isnan(slopes[i]):
                        gap = cells[i + 1, 2] - cells[i, 2]
                        step = (slopes[i] - _median_slope(slopes, i, count - 1)) * gap
                        weight = min(max(abs(step) / _LEAST_STEP - 1, 0.0), 1.0)
                        steps[d, cells[i, 0], cells[i, 1]] = step * weight


@inner_kernel
def _median_slope(slopes: np.ndarray, i: int, count: int) -> float:
    """The median of five slopes. At a profile's end, the other side stands in for missing ones."""
    middle = slopes[i]
    a = slopes[i - 1] if i > 0 else np.nan
    b = slopes[i - 2] if i > 1 and not math.isnan(a) else np.nan
    c = slopes[i + 1] if i + 1 < count else np.nan
    d = slopes[i + 2] if i + 2 < count and not math.isnan(c) else np.nan
    a = a if not math.isnan(a) else c if not math.isnan(c) else middle
    c = a if math.isnan(c) else c
    b, d = c if math.isnan(b) else b, a if math.isnan(d) else d
    low, high = max(min(a, b), min(c, d)), min(max(a, b), max(c, d))
    return max(min(low, high), min(max(low, high), middle))


@kernel
def _deepest(
    steps: np.ndarray,
    directions: np.ndarray,
    reach: int,
    trim: int,
    level: np.ndarray,
    greatest: np.ndarray,
) -> None:
    """For each way along each direction, find the greatest drop that the steps add up to."""
    ways, width, depth = greatest.shape
    for way in range(ways):
        dx, dy = directions[way // 2, 0], directions[way // 2, 1]
        sign = np.float32(1 if way % 2 else -1)
        for x in range(width):
            deepest = greatest[way, x]
            for y in range(depth):
                level[y] = 0
            for walked in range(reach):
                along = -1 - walked if way % 2 else walked
                row = steps[way // 2, trim + x + along * dx, trim + along * dy :]
                for y in range(depth):
                    level[y] += sign * row[y]
                    deepest[y] = level[y] if level[y] > deepest[y] else deepest[y]


# Wide-context features from the raster: heights over large windows, and mean brightness.

_PIT_RADIUS = 2  # cells
_PIT_DEPTH = 1.0  # in cell sizes
_PIT_SUPPORT = 2  # neighbours
_STRAY_RADIUS = 2  # cells
_STRAY_GAP = 0.4  # in cell sizes
_STRAY_SUPPORT = 3  # points


@dataclass(frozen=True)
class WideContext:
    """Grids over one window of a raster. A height that is unknown is infinite."""

    cells: np.ndarray  # X x Y of `raster.CELL`
    floor: np.ndarray  # the lowest point of each cell that is no noise
    top: np.ndarray  # the highest
    surfaces: np.ndarray  # S x X x Y: one for each window, then one for each of `STEP_RANKS`
    brightness: np.ndarray  # the mean within the widest window, or 0


def context_reach(cell: float, windows: tuple[float, ...], step_reach: float = 0) -> float:
    """The distance beyond which nothing changes what `wide_context` gives for a point."""
    return (_reach(cell, windows, step_reach) + _PIT_RADIUS + _STRAY_RADIUS + 2 + 2 * BLOCK) * cell


def wide_context(
    raster: Raster,
    first: np.ndarray,
    last: np.ndarray,
    windows: tuple[float, ...],
    step_reach: float = 0,
    *,
    skip_strays: bool = False,
) -> WideContext:
    """The context of the cells from `first` to `last`, both included.

    Without a `step_reach`, there are surfaces for the windows alone. With `skip_strays`, a cell's
    floor and top are the outermost of its points that have others near by at their height.
    """
    radii = [_radius(window, raster.cell) for window in windows]
    border = _reach(raster.cell, windows, step_reach)
    reach = border + _PIT_RADIUS + _STRAY_RADIUS
    cells = raster.window(first - reach, last + reach)
    if skip_strays:
        ends = cells["extremes"][:, :, 0], _trim(cells, reach - _STRAY_RADIUS)["extremes"][:, :, 1]
        lows, negated = (_supported(end.copy(), _STRAY_GAP * raster.cell) for end in ends)
    else:
        lows, negated = (
            _trim(lowest(cells), _STRAY_RADIUS),
            _trim(cells, reach)["extremes"][..., 1, 0],
        )
    lows = _without_pits(lows.astype(np.float64), _PIT_DEPTH * raster.cell)
    floor = _trim(lows, border)

    surfaces = [_opening(_trim(lows, border - 2 * radius), radius) for radius in radii]
    if walk := int(step_reach / raster.cell):
        down = drops(np.ascontiguousarray(_trim(lows, border - walk - STEP_BORDER)), walk)
        surfaces += list(np.where(np.isinf(floor), surfaces[0], floor) - down)
    near = _trim(cells, reach - max(radii))
    total, count = (box_sum(near[name], max(radii)) for name in ("brightness", "lit"))
    brightness = total / np.maximum(count, 1)
    return WideContext(_trim(cells, reach), floor, -negated, np.array(surfaces), brightness)


def _reach(cell: float, windows: tuple[float, ...], step_reach: float) -> int:
    return max(
        2 * _radius(max(windows), cell), int(step_reach / cell) + STEP_BORDER * bool(step_reach)
    )


def _radius(window: float, cell: float) -> int:
    return max(1, int(window / cell / 2))


def _trim(grid: np.ndarray, cells: int) -> np.ndarray:
    return grid[cells : grid.shape[0] - cells, cells : grid.shape[1] - cells]


def _opening(lows: np.ndarray, radius: int) -> np.ndarray:
    """Morphological opening, trimmed by twice the radius.

    Squares centred off the data are left out, since they would make its edge look level.
    """
    eroded = box_minimum(lows, radius)
    eroded[np.isinf(_trim(lows, radius))] = -np.inf
    return -box_minimum(-eroded, radius)


def box_minimum(grid: np.ndarray, radius: int) -> np.ndarray:
    """A square minimum filter, trimmed by the radius. Each step doubles the width covered."""
    for _ in "xy":
        covered = 1
        while step := min(covered, 2 * radius + 1 - covered):
            grid, covered = np.minimum(grid[:-step], grid[step:]), covered + step
        grid = grid.T
    return grid


def box_sum(grid: np.ndarray, radius: int) -> np.ndarray:
    """The sum over a square window, trimmed by the radius."""
    for _ in "xy":
        sums = np.cumsum(grid, axis=0)
        grid = sums[2 * radius :].copy()
        grid[1:] -= sums[: -2 * radius - 1]
        grid = grid.T
    return grid


def _without_pits(lows: np.ndarray, depth: float) -> np.ndarray:
    """Empty each cell that lies far below nearly all around it, and trim by the pit radius."""
    _keep_supported(lows, depth, kept := np.full(_trim(lows, _PIT_RADIUS).shape, np.inf))
    return kept


@kernel
def _keep_supported(lows: np.ndarray, depth: float, kept: np.ndarray) -> None:
    side = 2 * _PIT_RADIUS + 1
    for x in range(kept.shape[0]):
        for y in range(kept.shape[1]):
            low, support = lows[x + _PIT_RADIUS, y + _PIT_RADIUS], -1  # it will count itself
            for i in range(side):
                for j in range(side):
                    support += lows[x + i, y + j] < low + depth
                if support >= _PIT_SUPPORT:
                    kept[x, y] = low
                    break


def _supported(extremes: np.ndarray, gap: float) -> np.ndarray:
    """Each cell's first extreme that has others within `gap`, trimmed by the stray radius."""
    chosen = np.full(_trim(extremes, _STRAY_RADIUS).shape[:2], np.inf)
    _choose_extremes(extremes, gap, chosen)
    return chosen


@kernel
def _choose_extremes(extremes: np.ndarray, gap: float, chosen: np.ndarray) -> None:
    side = 2 * _STRAY_RADIUS + 1
    for x in range(chosen.shape[0]):
        for y in range(chosen.shape[1]):
            for rank in range(EXTREMES):
                z, support = extremes[x + _STRAY_RADIUS, y + _STRAY_RADIUS, rank], -1
                if z == np.inf:
                    break
                for i in range(side):
                    for j in range(side):
                        for other in range(EXTREMES):
                            support += abs(extremes[x + i, y + j, other] - z) < gap
                    if support >= _STRAY_SUPPORT:
                        break
                if support >= _STRAY_SUPPORT:
                    chosen[x, y] = z
                    break
