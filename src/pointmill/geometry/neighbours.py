"""Nearest neighbours among voxels, searched on the grid itself."""

import numpy as np

from pointmill.geometry.jit import kernel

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
