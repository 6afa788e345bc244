"""Nearest neighbours: by a k-d tree for points, and by their grid for voxels."""

import numpy as np

from pointmill.geometry import simd
from pointmill.geometry.jit import allocating_kernel, inline_kernel, inner_kernel, int64, kernel
from pointmill.geometry.simd import LANES

# Exact k-nearest-neighbour search with a k-d tree, for points that lie on no grid.

_LEAF = 16  # points


def nearest_points(points: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """For each query, the k nearest of N > 0 float32 points, nearest first. It repeats if N < k."""
    order, axes, cuts = _build(points)
    return np.asarray(order[_search(points[order], axes, cuts, queries, k)])


@allocating_kernel
def _build(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Build the tree. A node is a range of `order`, whose middle indexes `axes` and `cuts`."""
    order = np.arange(len(points), dtype=np.int32)
    axes = np.zeros(len(points), np.int32)
    cuts = np.zeros(len(points), np.float32)
    stack = [(0, len(points))]
    while stack:
        start, stop = stack.pop()
        if stop - start <= _LEAF:
            continue
        middle, widest = (start + stop) // 2, -1.0
        for candidate in range(3):
            low, high = np.inf, -np.inf
            for i in range(start, stop):
                low = min(low, points[order[i], candidate])
                high = max(high, points[order[i], candidate])
            if high - low > widest:
                widest, axes[middle] = high - low, candidate
        axis, left, right = axes[middle], start, stop - 1
        while left < right:  # Hoare's selection
            pivot, i, j = points[order[middle], axis], left, right
            while i <= j:
                while points[order[i], axis] < pivot:
                    i += 1
                while points[order[j], axis] > pivot:
                    j -= 1
                if i <= j:
                    order[i], order[j] = order[j], order[i]
                    i, j = i + 1, j - 1
            left, right = i if j < middle else left, j if middle < i else right
        cuts[middle] = points[order[middle], axis]
        stack.append((start, middle))
        stack.append((middle, stop))
    return order, axes, cuts


@allocating_kernel
def _search(
    points: np.ndarray, axes: np.ndarray, cuts: np.ndarray, queries: np.ndarray, k: int
) -> np.ndarray:
    table = np.empty((len(queries), k), np.int32)
    distances = np.empty(k, np.float32)
    ranges, gaps = np.empty((64, 2), np.int64), np.empty(64, np.float32)
    for q in range(len(queries)):
        nearest, pending = table[q], 1
        distances[:] = np.inf
        ranges[0, 0] = 0
        ranges[0, 1] = len(points)
        gaps[0] = 0
        while pending:
            pending -= 1
            if gaps[pending] >= distances[k - 1]:
                continue
            start, stop = ranges[pending, 0], ranges[pending, 1]
            while stop - start > _LEAF:
                middle = (start + stop) // 2
                gap = queries[q, axes[middle]] - cuts[middle]
                ranges[pending, 0], ranges[pending, 1] = (
                    (middle, stop) if gap < 0 else (start, middle)
                )
                start, stop = (start, middle) if gap < 0 else (middle, stop)
                gaps[pending], pending = gap * gap, pending + 1
            for i in range(start, stop):
                x, y = points[i, 0] - queries[q, 0], points[i, 1] - queries[q, 1]
                z = points[i, 2] - queries[q, 2]
                distance, slot = x * x + y * y + z * z, k - 1
                if distance < distances[slot]:
                    while slot and distances[slot - 1] > distance:
                        distances[slot], nearest[slot] = distances[slot - 1], nearest[slot - 1]
                        slot -= 1
                    distances[slot], nearest[slot] = distance, i
        for slot in range(len(points), k):
            nearest[slot] = nearest[0]
    return table


# Nearest neighbours among voxels, searched on the grid itself.

REACH = 2  # cells along each axis; the limit keeps strays and tile margins from mattering

# A column's voxels are rows `_FIRST` to `_STOP`. `_LEVELS` has a bit for each, counted up from the
# `_LOWEST`, or is `_TALL` if they span too many for that.
_FIRST, _STOP, _LOWEST, _LEVELS = range(4)
_TALL, _SPARE_BITS = -1, 2 * REACH + 1  # those are 0, so a window under the column finds nothing


def nearest_voxels(cells: np.ndarray, centroids: np.ndarray, k: int) -> np.ndarray:
    """The M x k neighbours of each voxel: itself first, then the nearest.

    They are the voxels with the nearest centroids among the 3 x 3 x 3 cells around it, or among 5 x
    5 x 5 where those would fill at most half of the row. The voxel itself fills what is left.
    `cells` are sorted as `Voxels` sorts them.
    """
    x, y, _ = cells.T
    left, front = int(x[0]) - REACH, int(y.min()) - REACH
    columns = np.zeros((x[-1] + REACH + 1 - left, y.max() + REACH + 1 - front, 4), np.int64)
    table = np.empty((len(cells), k), np.int32)
    near = np.empty((2 * REACH + 1) ** 3 + 2 * LANES, np.uint32)
    keys = np.empty((1, len(near)), np.float32)
    _nearest(cells, centroids, left, front, columns, near, keys, keys.view(np.int32), table)
    return table


@inner_kernel
def _search_column(cells: np.ndarray, row: int, stop: int, level: int) -> int:
    """The first of these rows that is at or above a level, or `stop`."""
    while row < stop:
        middle = (row + stop) >> 1
        row, stop = (middle + 1, stop) if cells[middle, 2] < level else (row, middle)
    return row


@inline_kernel
def _list_near(
    cells: np.ndarray, columns: np.ndarray, x: int, y: int, level: int, reach: int, near: np.ndarray
) -> int:
    """List the voxels within `reach` cells of one, itself included, and return their number."""
    listed, side = 0, 2 * reach + 1
    for east in range(side):
        for north in range(side):
            u, v = np.uint64(x - reach + east), np.uint64(y - reach + north)
            row, levels = columns[u, v, _FIRST], columns[u, v, _LEVELS]
            if levels == _TALL:
                row = _search_column(cells, row, columns[u, v, _STOP], level - reach)
                count = _search_column(cells, row, columns[u, v, _STOP], level + reach + 1) - row
            else:
                under = level - reach - columns[u, v, _LOWEST] + _SPARE_BITS
                under = 0 if under < 0 else 63 if under > 63 else under
                row += simd.count_bits(levels) - simd.count_bits(levels >> under)
                count = simd.count_bits(levels >> under & (1 << side) - 1)
            for step in range(side):  # the next column overwrites the surplus
                near[np.uint64(listed + step)] = row + step
            listed += count
    return listed


@kernel
def _nearest(
    cells: np.ndarray,
    centroids: np.ndarray,
    left: int,
    front: int,
    columns: np.ndarray,
    near: np.ndarray,
    keys: np.ndarray,
    key_bits: np.ndarray,
    table: np.ndarray,
) -> None:
    """Fill the table. Branches cost more than arithmetic here, so the inner loops have few."""
    for i in range(len(cells)):
        x, y = cells[i, 0] - left, cells[i, 1] - front
        if not columns[x, y, _LEVELS]:
            columns[x, y, _FIRST], columns[x, y, _LOWEST] = i, cells[i, 2]
        bit = cells[i, 2] - columns[x, y, _LOWEST] + _SPARE_BITS
        columns[x, y, _LEVELS] |= 1 << bit if bit < 63 else _TALL
        columns[x, y, _STOP] = i + 1

    k = table.shape[1]
    for i in range(len(cells)):
        x, y, level = cells[i, 0] - left, cells[i, 1] - front, int64(cells[i, 2])
        listed = _list_near(cells, columns, x, y, level, 1, near)
        if 2 * listed <= k:
            listed = _list_near(cells, columns, x, y, level, REACH, near)

        others = 0
        for slot in range(listed):
            j, at = near[slot], np.uint64(others)
            dx, dy = centroids[j, 0] - centroids[i, 0], centroids[j, 1] - centroids[i, 1]
            dz = centroids[j, 2] - centroids[i, 2]
            near[at], keys[0, at] = j, dx * dx + dy * dy + dz * dz
            key_bits[0, at] = key_bits[0, at] & ~127 | others  # the last bits settle ties
            others += j != i
        simd.store(keys, 0, others, simd.full(np.inf))
        for slot in range(k):
            table[i, slot] = i
        first = simd.load(keys, 0, 0)
        for slot in range(others):
            key = simd.spread(keys, 0, slot)
            rank, start = 1 + simd.count_below(first, key), LANES
            while start < others:
                rank, start = rank + simd.count_below(simd.load(keys, 0, start), key), start + LANES
            table[i, np.uint64(rank * (rank < k))] = near[slot]
        table[i, 0] = i
