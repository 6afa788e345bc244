"""Sorting points into the squares of an unbounded grid, of which only occupied ones cost memory."""

from dataclasses import dataclass

import numpy as np

from pointmill.geometry.jit import kernel

Square = tuple[int, int]


@dataclass(frozen=True)
class Grouping:
    """Groups in order of first appearance; within a group, points keep their order."""

    squares: np.ndarray  # G x 2 int64 grid coordinates
    counts: np.ndarray  # G
    order: np.ndarray  # the points of the first group, then those of the second, ...

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts


def group_by_square(xyz: np.ndarray, size: float) -> Grouping:
    """Each point in the square that holds it."""
    return Grouping(*_group(*_squares_near(xyz, size, 0.0, True)))


def group_by_margin(xyz: np.ndarray, size: float, margin: float, *, own: bool = False) -> Grouping:
    """Each point in every other square that lies within `margin` of it; with `own`, in its own."""
    return Grouping(*_group(*_squares_near(xyz, size, margin, own)))


@kernel
def _squares_near(
    xyz: np.ndarray, size: float, margin: float, own: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a square and a point. The first sweep counts them and the second stores them."""
    squares, points = np.empty((0, 2), np.int64), np.empty(0, np.int32)
    for storing in (False, True):
        pairs = 0
        for i in range(len(xyz)):
            x, y = xyz[i, 0], xyz[i, 1]
            home_x, home_y = int(np.floor(x / size)), int(np.floor(y / size))
            x0, x1 = int(np.floor((x - margin) / size)), int(np.floor((x + margin) / size))
            y0, y1 = int(np.floor((y - margin) / size)), int(np.floor((y + margin) / size))
            for column in range(x0, x1 + 1):
                for row in range(y0, y1 + 1):
                    if own or column != home_x or row != home_y:
                        if storing:
                            squares[pairs, 0], squares[pairs, 1], points[pairs] = column, row, i
                        pairs += 1
        if not storing:
            squares, points = np.empty((pairs, 2), np.int64), np.empty(pairs, np.int32)
    return squares, points


@kernel
def _group(squares: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A counting sort, with an open-addressed hash table to number the squares."""
    slots = 16
    while slots < 2 * len(points):
        slots *= 2
    table = np.zeros(slots, np.int32)  # group + 1, or 0 for a free slot
    distinct, counts = np.empty((len(points), 2), np.int64), np.zeros(len(points), np.int64)
    group, groups = np.empty(len(points), np.int32), 0
    for i in range(len(points)):
        x, y = squares[i, 0], squares[i, 1]
        slot = ((x * 73856093 + y * 19349663) * 2654435761 >> 16) & (slots - 1)
        while table[slot] and (
            distinct[table[slot] - 1, 0] != x or distinct[table[slot] - 1, 1] != y
        ):
            slot = (slot + 1) & (slots - 1)
        if not table[slot]:
            distinct[groups, 0], distinct[groups, 1] = x, y
            table[slot] = groups = groups + 1
        group[i] = table[slot] - 1
        counts[group[i]] += 1

    cursor, order = np.zeros(groups, np.int64), np.empty(len(points), np.int32)
    for g in range(1, groups):
        cursor[g] = cursor[g - 1] + counts[g - 1]
    for i in range(len(points)):
        order[cursor[group[i]]] = points[i]
        cursor[group[i]] += 1
    return distinct[:groups].copy(), counts[:groups].copy(), order
