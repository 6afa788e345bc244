"""Sorting points into the squares of an unbounded grid, of which only occupied ones cost memory."""

from dataclasses import dataclass

import numpy as np

from pointmill.geometry.jit import kernel

Square = tuple[int, int]


@dataclass(frozen=True)
class Grouping:
    """Points grouped by grid square. Groups and their points are in order of first appearance."""

    squares: np.ndarray  # G x 2 int64 grid coordinates
    counts: np.ndarray  # G
    order: np.ndarray  # the points of the first group, then those of the second, ...

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts


def group_by_square(xyz: np.ndarray, size: float) -> Grouping:
    """Group the points by the square that holds each."""
    return Grouping(*_group(*_squares_near(xyz, size, 0.0, True)))


def group_by_margin(xyz: np.ndarray, size: float, margin: float, *, own: bool = False) -> Grouping:
    """Group each point into every other square within `margin`; with `own`, its own too."""
    return Grouping(*_group(*_squares_near(xyz, size, margin, own)))


@kernel
def _squares_near(
    xyz: np.ndarray, size: float, margin: float, own: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a square and a point. Of the room set aside, only what is used costs memory."""
    capacity = len(xyz) * (int(np.ceil(2 * margin / size)) + 1) ** 2
    squares = np.empty((capacity, 2), np.int64)
    points = np.empty(capacity, np.int32)
    pairs = 0
    for i in range(len(xyz)):
        home_x, home_y = np.floor(xyz[i, 0] / size), np.floor(xyz[i, 1] / size)
        x, y = xyz[i, 0] - home_x * size, xyz[i, 1] - home_y * size
        if margin == 0 or (margin <= min(x, y) and max(x, y) < size - margin):
            if own:
                squares[pairs, 0], squares[pairs, 1], points[pairs] = home_x, home_y, i
                pairs += 1
            continue
        for east in range(int((x - margin) // size), int((x + margin) // size) + 1):
            for north in range(int((y - margin) // size), int((y + margin) // size) + 1):
                if (own or east or north) and pairs < capacity:
                    squares[pairs, 0], squares[pairs, 1] = home_x + east, home_y + north
                    points[pairs] = i
                    pairs += 1
    return squares[:pairs], points[:pairs]


@kernel
def _group(squares: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A counting sort, with an open-addressed hash table to number the squares."""
    slots = 16
    while slots < 2 * len(points):
        slots *= 2
    table = np.zeros(slots, np.int32)  # group + 1, or 0 for a free slot
    distinct = np.empty((len(points), 2), np.int64)
    counts = np.zeros(len(points), np.int64)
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

    cursor = np.zeros(groups, np.int64)
    order = np.empty(len(points), np.int32)
    for g in range(1, groups):
        cursor[g] = cursor[g - 1] + counts[g - 1]
    for i in range(len(points)):
        order[cursor[group[i]]] = points[i]
        cursor[group[i]] += 1
    return distinct[:groups].copy(), counts[:groups].copy(), order


def around(square: Square, rings: int) -> list[Square]:
    """The squares within `rings` of a square, itself included."""
    steps = range(-rings, rings + 1)
    return [(square[0] + east, square[1] + north) for east in steps for north in steps]
