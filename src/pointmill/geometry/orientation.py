"""Detecting which way is up in an outdoor survey, where its points leave no doubt.

The thresholds leave a margin around every training and validation tile, and around their crops,
strips and thinned copies. They would rather miss a turned cloud than stop a sound one.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_WIDER, _EVENER = 1.6, 1.1  # how much the true view from above must beat the one along z
_PRIOR = 5  # added to both sides of each count, so that a few cells decide nothing
_BUMP = 2.0  # metres of curvature
_OBJECT_REACH = 15.0  # metres


@dataclass(frozen=True)
class Columns:
    """Points in the cells of a dense plan grid. Far strays fall into the cells at its edge."""

    cells: np.ndarray  # the flat index of each point's cell
    shape: tuple[int, int]
    size: float

    @classmethod
    def holding(cls, plan: np.ndarray, points: int) -> "Columns":
        """A grid whose typical cell holds about `points` points."""
        low, high = robust_bounds(plan)
        sides = np.maximum(high - low, (high - low).max() / 1000 + 1e-12)
        first = cls._of(plan, low, high, float(np.sqrt(sides.prod() * points / len(plan))))
        usual = np.median(first.counts()[first.cells[::16]])
        return cls._of(plan, low, high, first.size * max(float(np.sqrt(points / usual)), 0.1))

    @classmethod
    def _of(cls, plan: np.ndarray, low: np.ndarray, high: np.ndarray, size: float) -> "Columns":
        last = ((high - low) / size).astype(int)
        x, y = (((plan[:, i] - low[i]) / size).clip(0, last[i]).astype(np.intp) for i in (0, 1))
        return cls(x * (last[1] + 1) + y, (last[0] + 1, last[1] + 1), size)

    def counts(self, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.cells, weights, self.shape[0] * self.shape[1])

    def lowest(self, heights: np.ndarray) -> np.ndarray:
        """The lowest height in each cell, or NaN for an empty one."""
        lows = np.full(self.shape[0] * self.shape[1], np.inf)
        np.minimum.at(lows, self.cells, heights)
        return np.where(np.isinf(lows), np.nan, lows).reshape(self.shape)


def robust_bounds(points: np.ndarray) -> np.ndarray:
    """The least and the greatest coordinates, without strays."""
    return np.asarray(np.quantile(points[:: len(points) // 4000 + 1], [0.002, 0.998], axis=0))


def upright_axis(xyz: np.ndarray) -> int:
    """The vertical axis, 0, 1 or 2: from above, a survey covers more area, and more evenly."""
    low, high = robust_bounds(xyz)
    if high[2] - low[2] <= (high - low)[:2].min():
        return 2
    plans = [np.delete(xyz.clip(low, high) - low, axis, axis=1) for axis in range(3)]
    size = max(Columns.holding(plan, 40).size for plan in plans)
    areas, evenness = np.zeros(3), np.zeros(3)
    for axis, plan in enumerate(plans):
        counts = np.unique(np.floor(plan / size) @ [1, 1j], return_counts=True)[1]
        areas[axis] = counts.sum() ** 2 / (counts**2).sum()  # cells, as if all were equally full
        evenness[axis] = areas[axis] / len(counts)
    widest = int(areas.argmax())
    is_clear = areas[widest] > _WIDER * areas[2] and evenness[widest] > _EVENER * evenness[2]
    return widest if is_clear else 2


def return_order_odds(xyz: np.ndarray, number: np.ndarray, total: np.ndarray) -> float:
    """The odds that a survey is upside down, since a pulse's last return is its lowest."""
    columns = Columns.holding(xyz[:, :2], 64)
    kinds = (number > 0) & (number < total), (number == total) & (total > 1)
    with np.errstate(invalid="ignore"):
        early, last = (columns.counts(xyz[:, 2] * kind) / columns.counts(kind) for kind in kinds)
    return _odds(early < last, early > last)


def shape_odds(xyz: np.ndarray) -> float:
    """The odds that a survey is upside down, since its underside is barer and smoother."""
    fine, coarse = (Columns.holding(xyz[:, :2], points) for points in (64, 200))
    sides = xyz[:, 2], -xyz[:, 2]
    bare_bottom, bare_top = (_on_opening(fine.lowest(side), fine.size) for side in sides)
    bottom, top = (_curvature(coarse.lowest(side)) for side in sides)
    bumpy = _odds(bottom > np.maximum(3 * top, _BUMP), top > np.maximum(3 * bottom, _BUMP))
    return _odds(bare_top, bare_bottom) * bumpy


def _odds(pro: np.ndarray, contra: np.ndarray) -> float:
    return float((pro.sum() + _PRIOR) / (contra.sum() + _PRIOR))


def _curvature(lows: np.ndarray) -> np.ndarray:
    along, across = np.diff(lows, 2, axis=0)[:, 1:-1], np.diff(lows, 2, axis=1)[1:-1]
    return np.asarray(np.abs(along) + np.abs(across))


def _on_opening(lows: np.ndarray, size: float) -> np.ndarray:
    """The cells that a morphological opening leaves as they are."""
    reach, opened = int(np.clip(_OBJECT_REACH / size, 2, 50)), lows
    for extreme in (np.fmin, np.fmax):
        for _ in range(2):  # each pass filters the rows, and transposes
            padded = np.pad(opened, [(0, 0), (reach, reach)], constant_values=np.nan)
            opened = extreme.reduce(sliding_window_view(padded, 2 * reach + 1, axis=1), axis=2).T
    return np.asarray(lows - opened < 0.1 * size)
