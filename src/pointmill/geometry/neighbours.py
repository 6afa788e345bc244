"""Nearest neighbours among voxels, searched on the grid itself."""

import numpy as np

from pointmill.geometry.jit import kernel

REACH = 2  # cells along each axis; the limit keeps strays and tile margins from mattering

_STEPS = range(-REACH, REACH + 1)
_COLUMNS_NEAREST_FIRST = np.array(
    sorted(((x, y) for x in _STEPS for y in _STEPS), key=lambda step: np.hypot(*step)), np.int32
)


def nearest_voxels(cells: np.ndarray, centroids: np.ndarray, size: float, k: int) -> np.ndarray:
    """M x k voxels whose centroids are nearest to each voxel's own, the voxel itself first.

    Only voxels within `REACH` cells count; where there are too few, the voxel itself fills the
    row. `cells` are sorted as `Voxels` sorts them.
    """
    return _search(cells, centroids, np.float32(size), k, _COLUMNS_NEAREST_FIRST)


@kernel
def _search(
    cells: np.ndarray, xyz: np.ndarray, size: np.float32, k: int, steps: np.ndarray
) -> np.ndarray:
    count = len(cells)
    y0, y1 = cells[0, 1], cells[0, 1]
    for i in range(count):
        y0, y1 = min(y0, cells[i, 1]), max(y1, cells[i, 1])
    x0, y0, depth = cells[0, 0] - REACH, y0 - REACH, y1 - y0 + 1 + 2 * REACH
    starts = np.zeros((cells[-1, 0] + REACH + 1 - x0) * depth + 1, np.int32)
    for i in range(count):
        starts[(cells[i, 0] - x0) * depth + cells[i, 1] - y0 + 1] += 1
    for column in range(1, len(starts)):
        starts[column] += starts[column - 1]

    table, best = np.empty((count, k), np.int32), np.empty(k, np.float32)
    gap_x, gap_y = np.empty(2 * REACH + 1, np.float32), np.empty(2 * REACH + 1, np.float32)
    for i in range(count):
        x, y, z = xyz[i, 0], xyz[i, 1], xyz[i, 2]
        home, level = (cells[i, 0] - x0) * depth + cells[i, 1] - y0, cells[i, 2]
        for step in range(-REACH, REACH + 1):  # squared distance to the columns on each side
            left, front = (cells[i, 0] + step) * size, (cells[i, 1] + step) * size
            gap_x[step + REACH] = max(left - x, x - left - size, 0.0) ** 2
            gap_y[step + REACH] = max(front - y, y - front - size, 0.0) ** 2
        for slot in range(k):
            table[i, slot], best[slot] = i, np.inf
        for step in range(len(steps)):
            if gap_x[steps[step, 0] + REACH] + gap_y[steps[step, 1] + REACH] >= best[k - 1]:
                continue
            column = home + steps[step, 0] * depth + steps[step, 1]
            for j in range(starts[column], starts[column + 1]):
                if cells[j, 2] < level - REACH:
                    continue
                if cells[j, 2] > level + REACH:
                    break
                distance = (xyz[j, 0] - x) ** 2 + (xyz[j, 1] - y) ** 2 + (xyz[j, 2] - z) ** 2
                if distance < best[k - 1]:
                    slot = k - 1
                    while slot > 0 and best[slot - 1] > distance:
                        best[slot], table[i, slot] = best[slot - 1], table[i, slot - 1]
                        slot -= 1
                    best[slot], table[i, slot] = distance, j
    return table
