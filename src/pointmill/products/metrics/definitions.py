"""Each metric of a group of returns, as lidR defines it (Roussel et al., 2020).

A return is one number, which sorts by its group and then by its height. Equal ones are counted, so
the returns of a stand's parts are small, and can be joined.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pointmill.geometry.jit import kernel

PERCENTILES = 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95, 99
HEIGHTS = "max", "mean", "sd", *(f"p{own}" for own in PERCENTILES)

_STEP, _BITS = 0.002, 21  # metres; and the bits of a height, which reaches 2 km either way
_GROUND = 2 ** (_BITS - 1)


def keys_of(heights: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """The number of each return, in group 0."""
    levels = (np.rint(heights / _STEP) + _GROUND).clip(0, 2**_BITS - 1)
    return levels.astype(np.int64) << 1 | is_first


def grouped(keys: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.asarray(groups << _BITS + 1 | keys)


@dataclass(frozen=True)
class Definitions:
    """The heights that the metrics depend on, in metres."""

    cover_height: float
    cutoff: float | None  # only higher returns count for `HEIGHTS`
    layers: tuple[float, ...]  # the borders between them

    @property
    def names(self) -> tuple[str, ...]:
        ends = ["0", *(f"{own:g}".replace(".", "p") for own in self.layers), "up"]
        shares = (f"d_{low}_{high}" for low, high in pairwise(ends))
        return *HEIGHTS, "cover", *shares, "count", "first"

    def of(self, keys: np.ndarray, counts: np.ndarray, groups: int) -> np.ndarray:
        """A row for each of `names` and a column for each group, from sorted keys."""
        numbers = np.arange(groups + 1)
        before, firsts = (np.append(0, own.cumsum()) for own in (counts, counts * (keys & 1)))
        edges = np.searchsorted(keys, grouped(np.array(0), numbers))
        starts, ends = edges[:-1], edges[1:]

        def over(height: float) -> np.ndarray:
            """Where each group's returns that are higher than this start."""
            key = keys_of(np.array(height), np.array(True))
            return np.searchsorted(keys, grouped(key, numbers[:-1]), "right")

        low = starts if self.cutoff is None else over(self.cutoff)
        total, first = before[ends] - before[starts], firsts[ends] - firsts[starts]
        heights, moments = np.append(_heights(keys), np.nan), np.zeros((2, groups))
        _sum_moments(heights, counts, low, ends, moments)
        number = before[ends] - before[low]
        ranks = np.array([100, *PERCENTILES])[:, None] / 100 * (number - 1)
        below, above = (
            heights[np.searchsorted(before, before[low] + own, "right") - 1]
            for own in (np.floor(ranks), np.ceil(ranks))
        )
        top, *percentiles = np.where(number > 0, below + ranks % 1 * (above - below), np.nan)
        with np.errstate(invalid="ignore", divide="ignore"):
            mean = moments[0] / number
            spread = np.sqrt((moments[1] / number - mean**2).clip(0) * number / (number - 1))
            cover = (firsts[ends] - firsts[over(self.cover_height)]) / first
            shares = np.diff(before[np.array([starts, *map(over, self.layers), ends])], axis=0)
            shares = shares / total
        return np.array([top, mean, spread, *percentiles, cover, *shares, total, first])


def _heights(keys: np.ndarray) -> np.ndarray:
    return np.asarray(((keys >> 1 & 2**_BITS - 1) - _GROUND) * _STEP)


@kernel
def _sum_moments(
    heights: np.ndarray, counts: np.ndarray, starts: np.ndarray, ends: np.ndarray, sums: np.ndarray
) -> None:
    for group in range(len(starts)):
        for i in range(starts[group], ends[group]):
            sums[0, group] += counts[i] * heights[i]
            sums[1, group] += counts[i] * heights[i] * heights[i]
