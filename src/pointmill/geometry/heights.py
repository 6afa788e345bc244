"""Heights above the lowest points nearby, measured from a plane so that slopes count as level.

Each grid cell gets a plane through the lowest points of its 3 x 3 cells. Points above the plane
lose weight, as in Kraus and Pfeifer's robust interpolation, so it settles under vegetation.
"""

import numpy as np

from pointmill.geometry import simd
from pointmill.geometry.jit import kernel
from pointmill.geometry.simd import LANES

_ROUNDS = 3
# The rows of a flattened grid. First comes each cell's lowest point, with its height over the last
# grid's plane. Then come its top, and its own plane: z = _A + _B x + _C y, from that point.
_X, _Y, _Z, _HEIGHT, _FILLED, _TOP, _A, _B, _C = range(9)


def local_heights(xyz: np.ndarray, cells: tuple[float, ...], sunken: np.ndarray) -> np.ndarray:
    """Local height features of N x 3 float32 points, as a (len(cells) + 2) x N array.

    The first rows are heights over planes on grids of the given cell sizes, coarsest first; each
    grid starts from the heights that the one before it found. Then come the gradient of the
    coarsest plane, and the depth below the highest point of the finest cell. No plane rests on the
    points that `sunken` marks.
    """
    xyz, rows = np.ascontiguousarray(xyz), np.empty((len(cells) + 2, len(xyz)), np.float32)
    (x, y, z), cell = xyz.T, np.empty(len(xyz), np.uint32)
    bounds, heights = np.array([x.min(), y.min(), x.max(), y.max()]), z.copy()
    for row, size in enumerate(map(np.float32, cells)):
        left, front, right, back = np.floor(bounds / size).astype(int).tolist()
        depth = back - front + 3  # with an empty border
        grid = np.zeros((9, (right - left + 3) * depth + LANES), np.float32)
        grid[_HEIGHT], grid[_TOP] = np.inf, -np.inf
        lowest = np.full(grid.shape[1], np.inf, np.float32)
        _find_extremes(xyz, heights, sunken, size, left - 1, front - 1, depth, cell, lowest, grid)
        _fit_planes(grid, depth, size)
        _heights_over_planes(xyz, cell, grid, heights := rows[row])
        if row == 0:
            rows[-2] = np.hypot(grid[_B], grid[_C]).take(cell)
    np.subtract(grid[_TOP].take(cell), z, out=rows[-1])
    return rows


@kernel
def _find_extremes(
    xyz: np.ndarray,
    heights: np.ndarray,
    sunken: np.ndarray,
    size: np.float32,
    left: int,
    front: int,
    depth: int,
    cell: np.ndarray,
    lowest: np.ndarray,
    grid: np.ndarray,
) -> None:
    """Find each point's cell, and each cell's lowest point and top. x and y settle ties.

    Three passes are quicker than one, whose branches could not be predicted.
    """
    for i in range(len(xyz)):
        east, north = np.floor(xyz[i, 0] / size), np.floor(xyz[i, 1] / size)
        cell[i] = (np.int32(east) - left) * depth + np.int32(north) - front
    for i in range(len(xyz)):
        c, z = cell[i], xyz[i, 2]
        grid[_TOP, c] = z if z > grid[_TOP, c] else grid[_TOP, c]
        z = np.float32(np.inf) if sunken[i] else z
        lowest[c] = z if z < lowest[c] else lowest[c]
    for i in range(len(xyz)):
        c = cell[i]
        if xyz[i, 2] == lowest[c] and not sunken[i]:
            x, y = xyz[i, 0], xyz[i, 1]
            if not grid[_FILLED, c] or x < grid[_X, c] or (x == grid[_X, c] and y < grid[_Y, c]):
                grid[_X, c], grid[_Y, c], grid[_Z, c] = x, y, xyz[i, 2]
                grid[_HEIGHT, c], grid[_FILLED, c] = heights[i], 1


@kernel
def _fit_planes(grid: np.ndarray, depth: int, size: np.float32) -> None:
    """Fit a robust plane to each cell, `LANES` cells at a time. An empty cell's plane is z = 0."""
    zero, one = simd.full(0.0), simd.full(1.0)
    sharpness, damping = simd.full(4 / size), simd.full(0.01 * size * size)
    for cell in range(depth + 1, grid.shape[1] - depth - LANES, LANES):
        filled = simd.load(grid, _FILLED, cell)
        if not simd.count_below(zero, filled):
            continue
        base = simd.full(np.inf)
        for slot in range(9):
            near = cell + (slot // 3 - 1) * depth + slot % 3 - 1
            base = simd.minimum(base, simd.load(grid, _HEIGHT, near))
        a = b = c = zero
        for turn in range(_ROUNDS):
            n = sx = sy = sz = sxx = sxy = syy = sxz = syz = zero
            for slot in range(9):
                near = cell + (slot // 3 - 1) * depth + slot % 3 - 1
                x = simd.load(grid, _X, near) - simd.load(grid, _X, cell)
                y = simd.load(grid, _Y, near) - simd.load(grid, _Y, cell)
                z = simd.load(grid, _Z, near) - simd.load(grid, _Z, cell)
                over = z - a - b * x - c * y if turn else simd.load(grid, _HEIGHT, near) - base
                over = simd.maximum(over, zero) * sharpness
                w = simd.load(grid, _FILLED, near) / ((one + over * over) * (one + over * over))
                n, sx, sy, sz = n + w, sx + w * x, sy + w * y, sz + w * z
                sxx, sxy, syy = sxx + w * x * x, sxy + w * x * y, syy + w * y * y
                sxz, syz = sxz + w * x * z, syz + w * y * z
            n = simd.maximum(n, simd.full(1e-30))
            mx, my, mz = sx / n, sy / n, sz / n
            sxx, sxy, syy = sxx - sx * mx + damping, sxy - sx * my, syy - sy * my + damping
            sxz, syz = sxz - sx * mz, syz - sy * mz
            scale = filled / simd.maximum(sxx * syy - sxy * sxy, damping * damping)
            b, c = (sxz * syy - syz * sxy) * scale, (syz * sxx - sxz * sxy) * scale
            a = filled * (mz - b * mx - c * my)
        simd.store(grid, _A, cell, a)
        simd.store(grid, _B, cell, b)
        simd.store(grid, _C, cell, c)


@kernel
def _heights_over_planes(
    xyz: np.ndarray, cell: np.ndarray, grid: np.ndarray, heights: np.ndarray
) -> None:
    for i in range(len(xyz)):
        c = cell[i]
        x, y, z = xyz[i, 0] - grid[_X, c], xyz[i, 1] - grid[_Y, c], xyz[i, 2] - grid[_Z, c]
        heights[i] = z - grid[_A, c] - grid[_B, c] * x - grid[_C, c] * y
