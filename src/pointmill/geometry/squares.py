"""Sorting points into the squares of an unbounded grid, of which only occupied ones cost memory."""

import math
from dataclasses import dataclass

import numpy as np

from pointmill.geometry.jit import kernel

Square = tuple[int, int]

_FIRST_SLOTS = 2**12  # of the hash table, which grows if it must


@dataclass(frozen=True)
class Grouping:
    """Points grouped by grid square. Groups and their points are in order of first appearance."""

    squares: np.ndarray  # G x 2 int64 grid coordinates
    counts: np.ndarray  # G
    order: np.ndarray  # the points of the first group, then those of the second, ...
    owner: np.ndarray  # the group of each point, where no margin gives it several

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts


def group_by_square(xyz: np.ndarray, size: float) -> Grouping:
    """Group the points by the square that holds each."""
    return group_by_margin(xyz, size, 0, own=True)


def group_by_margin(xyz: np.ndarray, size: float, margin: float, *, own: bool = False) -> Grouping:
    """Group each point into every other square within `margin`; with `own`, its own too."""
    xyz, slots = np.ascontiguousarray(xyz, np.float64), _FIRST_SLOTS
    capacity = len(xyz) * (math.ceil(2 * margin / size) + 1) ** 2  # only what is used costs memory
    points, owner = np.empty((2, capacity), np.int32)
    while True:
        table, groups = np.zeros(slots, np.int32), np.zeros((slots // 2, 3), np.int64)
        pairs = _assign(xyz, float(size), float(margin), own, table, groups, points, owner)
        if pairs >= 0:
            break
        slots *= 16
    groups, order = groups[: np.count_nonzero(table)], np.empty(pairs, np.int32)
    counts = groups[:, 2].copy()
    _place(points, owner, np.cumsum(counts) - counts, order)
    return Grouping(groups[:, :2].copy(), counts, order, owner[:pairs])


@kernel
def _assign(
    xyz: np.ndarray,
    size: float,
    margin: float,
    own: bool,
    table: np.ndarray,
    groups: np.ndarray,
    points: np.ndarray,
    owner: np.ndarray,
) -> int:
    """List pairs of a point and its group. Returns their number, or -1 if `groups` is too short.

    A group is a row of x, y and count. `table` is open-addressed, and holds a group's row + 1.
    """
    pairs = count = group = 0
    for i in range(len(xyz)):
        home_x, home_y = math.floor(xyz[i, 0] / size), math.floor(xyz[i, 1] / size)
        left, right, front, back = home_x, home_x, home_y, home_y
        if margin:
            x, y = xyz[i, 0] - home_x * size, xyz[i, 1] - home_y * size
            if x < margin or y < margin or x >= size - margin or y >= size - margin:
                left += math.floor((x - margin) / size)
                right += math.floor((x + margin) / size)
                front += math.floor((y - margin) / size)
                back += math.floor((y + margin) / size)
        east, north = left, front
        while east <= right and pairs < len(points):
            if own or east != home_x or north != home_y:
                if not count or groups[group, 0] != east or groups[group, 1] != north:
                    slot = (east * 73856093 + north * 19349663) * 2654435761 >> 16
                    while True:
                        slot = (slot + 1) & (len(table) - 1)
                        group = table[slot] - 1
                        if group < 0 or (groups[group, 0] == east and groups[group, 1] == north):
                            break
                    if group < 0:
                        if count == len(groups):
                            return -1
                        group, count = count, count + 1
                        groups[group, 0], groups[group, 1], table[slot] = east, north, count
                groups[group, 2] += 1
                points[pairs], owner[pairs] = i, group
                pairs += 1
            east, north = (east, north + 1) if north < back else (east + 1, front)
    return pairs


@kernel
def _place(points: np.ndarray, owner: np.ndarray, cursors: np.ndarray, order: np.ndarray) -> None:
    """The last step of a counting sort."""
    for pair in range(len(order)):
        order[cursors[owner[pair]]] = points[pair]
        cursors[owner[pair]] += 1


def around(square: Square, rings: int) -> list[Square]:
    """The squares within `rings` of a square, itself included."""
    steps = range(-rings, rings + 1)
    return [(square[0] + east, square[1] + north) for east in steps for north in steps]


def grid_cells(xyz: np.ndarray, size: float) -> tuple[np.ndarray, tuple[int, int]]:
    """Each point's flat index in a dense grid of squares that just holds them, and its shape."""
    x, y = (np.floor(axis / size).astype(np.intp) for axis in xyz.T[:2])
    x, y = x - x.min(), y - y.min()
    shape = int(x.max()) + 1, int(y.max()) + 1
    return x * shape[1] + y, shape


def cell_tops(cell: np.ndarray, z: np.ndarray) -> np.ndarray:
    """For each point, the height of the highest one in its cell."""
    tops = np.full(cell.max() + 1, -np.inf, z.dtype)
    np.maximum.at(tops, cell, z)
    return np.asarray(tops[cell])
