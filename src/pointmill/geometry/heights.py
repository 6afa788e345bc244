"""Heights above the lowest points nearby, measured from a plane so that slopes count as level.

Each grid cell gets a plane through the lowest points of its 3 x 3 cells. Points above the plane
lose weight, as in Kraus and Pfeifer's robust interpolation, so it settles under vegetation.
"""

import numpy as np

from pointmill.geometry.jit import kernel

_ROUNDS = 3


def local_heights(xyz: np.ndarray, cells: tuple[float, ...], sunken: np.ndarray) -> np.ndarray:
    """Local height features of N x 3 float32 points, as a (len(cells) + 2) x N array.

    The first rows are heights over planes on grids of the given cell sizes, coarsest first; each
    grid starts from the heights that the one before it found. Then come the gradient of the
    coarsest plane, and the depth below the highest point of the finest cell. No plane rests on the
    points that `sunken` marks.
    """
    rows = np.empty((len(cells) + 2, len(xyz)), np.float32)
    heights = np.ascontiguousarray(xyz[:, 2])
    for row, size in enumerate(cells):
        cell, lowest, top, depth = _extremes(xyz, np.float32(size), sunken)
        planes = _fit_planes(xyz, lowest, depth, heights, size)
        heights = rows[row]
        _heights_over_planes(xyz, cell, planes, heights)
        if row == 0:
            rows[-2] = np.hypot(planes[:, 1], planes[:, 2])[cell]
    rows[-1] = top[cell] - xyz[:, 2]
    return rows


@kernel
def _extremes(
    xyz: np.ndarray, size: np.float32, sunken: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Each point's cell, each cell's lowest point and top, and the grid's length along y."""
    left, right, front, back = xyz[0, 0], xyz[0, 0], xyz[0, 1], xyz[0, 1]
    for i in range(len(xyz)):
        left, right = min(left, xyz[i, 0]), max(right, xyz[i, 0])
        front, back = min(front, xyz[i, 1]), max(back, xyz[i, 1])
    x0, y0 = int(np.floor(left / size)) - 1, int(np.floor(front / size)) - 1  # an empty border
    depth = int(np.floor(back / size)) - y0 + 2
    lowest = np.full((int(np.floor(right / size)) - x0 + 2) * depth, -1, np.int32)
    top = np.full(len(lowest), -np.inf, np.float32)
    cell = np.empty(len(xyz), np.int32)
    for i in range(len(xyz)):
        x, y, z = xyz[i, 0], xyz[i, 1], xyz[i, 2]
        cell[i] = c = (int(np.floor(x / size)) - x0) * depth + int(np.floor(y / size)) - y0
        top[c] = max(top[c], z)
        j = lowest[c]
        if sunken[i]:
            continue
        if j < 0 or (z, x, y) < (xyz[j, 2], xyz[j, 0], xyz[j, 1]):  # x and y settle ties
            lowest[c] = i
    return cell, lowest, top, depth


@kernel
def _fit_planes(
    xyz: np.ndarray, lowest: np.ndarray, depth: int, heights: np.ndarray, size: float
) -> np.ndarray:
    """Fit a robust plane to each cell, and return the a, b and c of z = a + b x + c y."""
    planes = np.zeros((len(lowest), 3))
    near = np.empty((9, 4))  # x, y and z from the cell's own lowest point, and height over the fit
    tolerance, damping = 0.25 * size, 0.01 * size * size
    for cell in range(len(lowest)):
        anchor = lowest[cell]
        if anchor < 0:
            continue
        count, base = 0, heights[anchor]
        for slot in range(9):
            j = lowest[cell + (slot // 3 - 1) * depth + slot % 3 - 1]
            if j >= 0:
                for axis in range(3):
                    near[count, axis] = xyz[j, axis] - xyz[anchor, axis]
                near[count, 3], base = heights[j], min(base, heights[j])
                count += 1
        for slot in range(count):
            near[slot, 3] -= base
        a = b = c = 0.0
        for _ in range(_ROUNDS):
            n = sx = sy = sz = sxx = sxy = syy = sxz = syz = 0.0
            for slot in range(count):
                x, y, z = near[slot, 0], near[slot, 1], near[slot, 2]
                w = 1 / (1 + (max(near[slot, 3], 0.0) / tolerance) ** 2) ** 2
                n, sx, sy, sz = n + w, sx + w * x, sy + w * y, sz + w * z
                sxx, sxy, syy = sxx + w * x * x, sxy + w * x * y, syy + w * y * y
                sxz, syz = sxz + w * x * z, syz + w * y * z
            mx, my, mz = sx / n, sy / n, sz / n
            sxx, sxy, syy = sxx - sx * mx + damping, sxy - sx * my, syy - sy * my + damping
            sxz, syz = sxz - sx * mz, syz - sy * mz
            scale = 1 / (sxx * syy - sxy * sxy)
            b, c = (sxz * syy - syz * sxy) * scale, (syz * sxx - sxz * sxy) * scale
            a = mz - b * mx - c * my
            for slot in range(count):
                near[slot, 3] = near[slot, 2] - a - b * near[slot, 0] - c * near[slot, 1]
        planes[cell, 0] = a + xyz[anchor, 2] - b * xyz[anchor, 0] - c * xyz[anchor, 1]
        planes[cell, 1], planes[cell, 2] = b, c
    return planes


@kernel
def _heights_over_planes(
    xyz: np.ndarray, cell: np.ndarray, planes: np.ndarray, heights: np.ndarray
) -> None:
    for i in range(len(xyz)):
        c = cell[i]
        heights[i] = xyz[i, 2] - planes[c, 0] - planes[c, 1] * xyz[i, 0] - planes[c, 2] * xyz[i, 1]
