"""Height differences between flight lines, on single returns from smooth and gentle surfaces."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.codes import REAL, selecting
from pointmill.geometry.grids import trimmed
from pointmill.geometry.jit import kernel
from pointmill.products.doubts import witnesses as w
from pointmill.products.doubts.witnesses import PAD

_STEEPEST = math.tan(math.radians(10))  # as in USGS's specification
_FEWEST_POINTS, _ROUGHEST = 3, 0.06  # of a line in a cell; metres
_MOST_LINES = 48  # in a block; those with the fewest points are left out
_STEP, _OUTLIER = 0.002, 0.5  # metres: of the histograms; and from a pair's median, as at a vehicle
_VEHICLES = 0.02  # the greatest share of a pair's cells that are left out as such
_FEWEST_CELLS = 25  # of a pair


@dataclass(frozen=True)
class Overlap:
    """How far the second of two flight lines lies over the first, in metres."""

    lines: tuple[int, int]
    cells: int
    mean: float
    rms: float
    place: tuple[float, float]  # where they differ


def line_differences(
    block: Block, grids: np.ndarray, is_wet: np.ndarray, cell: int
) -> tuple[Arrays, np.ndarray]:
    """A histogram for each pair of lines, and for each square metre the greatest difference."""
    counts = sum(np.bincount(p.pulses["point_source_id"], minlength=2**16) for p in block.points())
    lines = np.sort(np.argsort(-np.asarray(counts)[1:], kind="stable")[:_MOST_LINES] + 1)
    lines, greatest = lines[np.asarray(counts)[lines] > 0], np.full(is_wet.shape, np.nan)
    found = {"lines": lines, "differences": np.empty((0, 6))}
    if len(lines) < 2:
        return found, greatest
    heights, rows = _heights(block, grids, is_wet, cell, lines), [found["differences"]]
    for first, second in np.transpose(np.triu_indices(len(lines), 1)):
        apart = heights[second] - heights[first]
        if len(cells := np.argwhere(~np.isnan(apart))):
            steps, index, number = np.unique(np.rint(apart[*cells.T] / _STEP), True, False, True)
            pair = np.tile(lines[[first, second]], (len(steps), 1))
            rows.append(np.c_[pair, steps, number, block.box[0] + (cells[index] + 0.5) * cell])
    spread = np.fmax.reduce(heights) - np.fmin.reduce(heights)
    spread[(~np.isnan(heights)).sum(axis=0) < 2] = np.nan
    return found | {"differences": np.vstack(rows)}, spread.repeat(cell, 0).repeat(cell, 1)


def overlaps_in(parts: Sequence[Arrays]) -> list[Overlap]:
    """The pairs of lines that share enough cells, the worst first."""
    rows, found = np.vstack([part["differences"] for part in parts]), []
    rows = rows[np.lexsort(rows.T[::-1])]
    for own in np.split(rows, np.flatnonzero(np.diff(rows[:, :2], axis=0).any(axis=1)) + 1):
        if own[:, 3].sum() < _FEWEST_CELLS:
            continue
        apart = own[:, 2] * _STEP
        middle = np.quantile(apart, 0.5, weights=own[:, 3], method="inverted_cdf")
        is_far = np.abs(apart - middle) > _OUTLIER
        excused = min(_VEHICLES * own[:, 3].sum() / max(own[is_far, 3].sum(), 1), 1)
        weights = own[:, 3] * (1 - excused * is_far)
        apart = apart.clip(middle - 2 * _OUTLIER, middle + 2 * _OUTLIER)
        mean, square = (float(np.average(v, weights=weights)) for v in (apart, apart**2))
        (first, second), (x, y) = (
            own[0, :2].astype(int).tolist(),
            own[(weights * apart**2).argmax(), 4:],
        )
        found.append(Overlap((first, second), int(weights.sum()), mean, square**0.5, (x, y)))
    return sorted(found, key=lambda own: -own.rms)


def _heights(
    block: Block, grids: np.ndarray, is_wet: np.ndarray, cell: int, lines: np.ndarray
) -> np.ndarray:
    """Each line's height at the centre of each cell, or NaN."""

    def coarse(values: np.ndarray) -> np.ndarray:
        return np.asarray(values.reshape(len(values) // cell, cell, -1, cell).mean(axis=(1, 3)))

    smooth = ndimage.uniform_filter(np.nan_to_num(grids[w.TERRAIN], nan=1e4), 3)
    slopes = np.array([coarse(trimmed(own, PAD)) for own in np.gradient(smooth)], float)
    is_fit = (np.hypot(*slopes) < _STEEPEST) & (
        coarse(is_wet | (trimmed(grids[w.ECHOES], PAD) > 0)) == 0
    )
    index, sums = np.full(2**16, -1, np.int16), np.zeros((len(lines), *is_fit.shape, 3))
    index[lines] = np.arange(len(lines))
    for own in block.points():
        line = np.where(selecting(*REAL)[own.flags], index[own.pulses["point_source_id"]], -1)
        _sum_up(own.xyz, line.astype(np.int16), block.box[0], float(cell), slopes, sums)
    count, total, squares = np.moveaxis(sums, -1, 0)
    mean = total / count.clip(1)
    is_smooth = squares / count.clip(1) - mean**2 < _ROUGHEST**2
    is_fit = is_fit & (is_smooth | (count == 0)).all(axis=0)
    return np.where(is_fit & (count >= _FEWEST_POINTS), mean, np.nan)


@kernel
def _sum_up(
    xyz: np.ndarray,
    line: np.ndarray,
    corner: np.ndarray,
    cell: float,
    slopes: np.ndarray,
    sums: np.ndarray,
) -> None:
    for i in range(len(xyz)):
        x, y = (xyz[i, 0] - corner[0]) / cell, (xyz[i, 1] - corner[1]) / cell
        a, b = math.floor(x), math.floor(y)
        if line[i] >= 0 and 0 <= a < sums.shape[1] and 0 <= b < sums.shape[2]:
            z = xyz[i, 2] - cell * (
                slopes[0, a, b] * (x - a - 0.5) + slopes[1, a, b] * (y - b - 0.5)
            )
            sums[line[i], a, b, 0] += 1
            sums[line[i], a, b, 1] += z
            sums[line[i], a, b, 2] += z * z
