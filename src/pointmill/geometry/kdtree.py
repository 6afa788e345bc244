"""Exact k-nearest-neighbour search with a k-d tree, for points that lie on no grid."""

import numpy as np

from pointmill.geometry.jit import kernel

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
