"""Finding lone points far above or below all the others, such as birds and false echoes.

The heights in and around each column are counted in layers. A group of layers that empty ones part
from the rest is stray if it is tiny, or if it is further off than a roof is from its street.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from pointmill.geometry.jit import int64, kernel
from pointmill.geometry.squares import group_by_square

_COLUMN, _LAYER, _MOST_LAYERS = 8.0, 4.0, 512  # metres; metres; those beyond share the last
REACH = 2 * _COLUMN  # metres within which points decide
# The empty layers around a group; and the most points, and share of all, that it may have then.
_RULES = np.array([[3, 3, 0.02], [12, 10, 0.05], [75, np.inf, 0.05]])
_WIDEST = 256  # columns; in a wider box, as for very coarse rasters, they are widened

Pieces = Callable[[], Iterable[tuple[np.ndarray, np.ndarray | None]]]  # points, and which count


@dataclass(frozen=True)
class StrayFinder:
    """Which layers of which columns hold strays."""

    corner: np.ndarray  # in columns and layers
    steps: np.ndarray  # their sizes
    is_stray: np.ndarray

    @classmethod
    def of(cls, pieces: Pieces, box: np.ndarray) -> "StrayFinder | None":
        """Judge the points of a 2 x 2 box. None if there are no strays."""
        heights = np.concatenate([xyz[:: 1 + len(xyz) // 1000, 2] for xyz, _ in pieces()])
        ends = np.array([(z.min(), z.max()) for xyz, _ in pieces() if len(z := xyz[:, 2])])
        if not len(heights) or np.ptp(ends) < _RULES[0, 0] * _LAYER:
            return None
        middle, half = np.median(heights) // _LAYER, _MOST_LAYERS // 2
        low, high = np.clip(
            [ends.min() // _LAYER, ends.max() // _LAYER], middle - half, middle + half
        )
        column = _COLUMN * 2 ** max(
            np.ceil(np.log2(np.ptp(box, axis=0).max() / _COLUMN / _WIDEST)), 0
        )
        corner, steps = np.append(box[0] // column, low), np.array([column, column, _LAYER])
        counts = np.zeros((np.append(box[1] // column, high) - corner + 1).astype(int), np.int32)
        for xyz, counted in pieces():
            cells = _cells(xyz, corner, steps, counts.shape)
            cells = cells if counted is None else cells.compress(counted)
            counts += np.bincount(cells, minlength=counts.size).reshape(counts.shape)
        around, is_stray = np.pad(counts, [(1, 1), (1, 1), (0, 0)]), np.zeros(counts.shape, bool)
        around = around[:-2] + around[1:-1] + around[2:]
        _judge(around[:, :-2] + around[:, 1:-1] + around[:, 2:], _RULES, is_stray)
        return cls(corner, steps, is_stray) if (is_stray & (counts > 0)).any() else None

    def are_strays(self, xyz: np.ndarray) -> np.ndarray:
        return np.asarray(
            self.is_stray.ravel()[_cells(xyz, self.corner, self.steps, self.is_stray.shape)]
        )


def thinned(xyz: np.ndarray, size: float, most: int) -> np.ndarray:
    """About `most` points at most in each square, chosen by their place alone."""
    if len(xyz) <= most or (groups := group_by_square(xyz, size)).counts.max() <= most:
        return xyz
    draws = np.rint(xyz[:, :2] * 1000).astype(np.int64) @ [73856093, 19349663] % 10007 / 10007
    return np.asarray(xyz[draws * groups.counts[groups.owner] < most])


def _cells(
    xyz: np.ndarray, corner: np.ndarray, steps: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    _locate(xyz, corner, 1 / steps, np.array(shape), cells := np.empty(len(xyz), np.intp))
    return cells


@kernel
def _locate(
    xyz: np.ndarray, corner: np.ndarray, scales: np.ndarray, shape: np.ndarray, cells: np.ndarray
) -> None:
    for i in range(len(xyz)):
        cell = 0
        for axis in range(3):
            at = min(max(xyz[i, axis] * scales[axis] - corner[axis], 0), shape[axis] - 1)
            cell = cell * shape[axis] + int64(at)
        cells[i] = cell


@kernel
def _judge(counts: np.ndarray, rules: np.ndarray, is_stray: np.ndarray) -> None:
    width, depth, layers = counts.shape
    for x in range(width):
        for y in range(depth):
            total = 0
            for z in range(layers):
                total += counts[x, y, z]
            for rule in range(len(rules) if total else 0):
                start = last = points = 0
                for z in range(layers + 1):
                    if points and (z == layers or z - last > rules[rule, 0]):
                        if points <= min(rules[rule, 1], rules[rule, 2] * total):
                            for own in range(start, last + 1):
                                is_stray[x, y, own] = True
                        points = 0
                    if z < layers and counts[x, y, z]:
                        start, last, points = start if points else z, z, points + counts[x, y, z]
