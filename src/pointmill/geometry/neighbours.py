"""Nearest neighbours: by a k-d tree for points, and by their grid for voxels."""

import numpy as np

from pointmill.geometry.jit import kernel

# Exact k-nearest-neighbour search with a k-d tree, for points that lie on no grid.

_LEAF = 16  # points


def nearest_points(points: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """For each query, the k nearest of N > 0 float32 points, nearest first. It repeats if N < k."""
    order, axes, cuts = _build(points)
    return np.asarray(order[_search(points[order], axes, cuts, queries, k)])


@kernel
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


@kernel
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


@kernel
def nearest_voxels(cells: np.ndarray, centroids: np.ndarray, k: int) -> np.ndarray:
    """The M x k neighbours of each voxel: itself first, then the others in no particular order.

    They are the voxels with the nearest centroids among the 3 x 3 x 3 cells around it, or among 5 x
    5 x 5 where those would fill at most half of the row. The voxel itself fills what is left.
    `cells` are sorted as `Voxels` sorts them.

    Branches cost more than arithmetic here, so the inner loops have none, and their indices are
    unsigned, which spares Numba's check for negative ones.
    """
    count = len(cells)
    y0 = cells[0, 1]
    y1 = cells[0, 1]
    levels = np.empty(count, np.int32)
    for i in range(count):
        y0 = min(y0, cells[i, 1])
        y1 = max(y1, cells[i, 1])
        levels[i] = cells[i, 2]
    x0, y0, depth = cells[0, 0] - REACH, y0 - REACH, y1 - y0 + 1 + 2 * REACH
    starts = np.zeros((cells[-1, 0] + REACH + 1 - x0) * depth + 1, np.uint32)  # of each column
    for i in range(count):
        starts[(cells[i, 0] - x0) * depth + cells[i, 1] - y0 + 1] += 1
    for column in range(1, len(starts)):
        starts[column] += starts[column - 1]

    table = np.empty((count, k), np.int32)
    near = np.empty((2 * REACH + 1) ** 3 + 1, np.uint32)
    keys = np.empty(len(near), np.float32)
    ranks = keys.view(np.int32)  # the bits of positive floats sort as the floats do
    for i in range(count):
        centre, level = (cells[i, 0] - x0) * depth + cells[i, 1] - y0, levels[i]
        for reach in range(1, REACH + 1):
            candidates = np.uint64(0)
            for row in range(-reach, reach + 1):  # the columns of a row lie side by side
                middle = centre + row * depth
                for j in range(starts[middle - reach], starts[middle + reach + 1]):
                    near[candidates] = j
                    candidates += np.uint64((abs(levels[j] - level) <= reach) & (j != i))
            if 2 * (candidates + 1) > k:
                break

        for slot in range(k):
            table[i, slot] = i
        if candidates < k:
            for a in range(candidates):
                table[i, np.int64(a) + 1] = near[a]
            continue
        for a in range(candidates):
            j = near[a]
            x, y = centroids[j, 0] - centroids[i, 0], centroids[j, 1] - centroids[i, 1]
            z = centroids[j, 2] - centroids[i, 2]
            keys[a] = x * x + y * y + z * z
            ranks[a] = ranks[a] & ~127 | np.int32(a)  # the last bits settle ties
        for a in range(candidates):
            rank, key = 1, ranks[a]
            for b in range(candidates):
                rank += ranks[b] < key
            table[i, np.uint64(rank * (rank < k))] = near[a]
        table[i, 0] = i
    return table
