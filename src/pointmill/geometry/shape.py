"""Covariance features, which tell a plane, a line and a scatter of points apart."""

import numpy as np

from pointmill.geometry.jit import kernel

SHAPE_FEATURES = 6


@kernel
def local_shape(moments: np.ndarray, neighbours: np.ndarray, size: float) -> np.ndarray:
    """M x 6 descriptors, each within -1 to 1, of the points in a voxel and its neighbours.

    In order: thickness, how upright the normal is, planarity, the vertical fraction of the spread,
    the voxel's height over the centre of the group, and the fraction of neighbours found.

    They need no eigenvalues. With eigenvalues a >= b >= c, the adjugate of the covariance has
    bc, ac and ab on the same axes, so the normal dominates it and det / trace(adj) is close to c.
    """
    count, k = neighbours.shape
    features = np.empty((count, SHAPE_FEATURES), np.float32)
    total = np.empty(10)
    floor = (0.005 * size) ** 2  # keeps a lone point's covariance invertible
    for i in range(count):
        members = 1
        for column in range(10):
            total[column] = moments[i, column]
        for slot in range(1, k):
            j = neighbours[i, slot]
            if j != i:
                members += 1
                for column in range(10):
                    total[column] += moments[j, column]
        each = 1 / total[0]
        x, y, z = total[1] * each, total[2] * each, total[3] * each
        xx, xy = total[4] * each - x * x + floor, total[5] * each - x * y
        yy, xz = total[7] * each - y * y + floor, total[6] * each - x * z
        zz, yz = total[9] * each - z * z + floor, total[8] * each - y * z
        across_x, across_z = yy * zz - yz * yz, xx * yy - xy * xy
        spread = max(xx + yy + zz, floor)
        adjugate = max(across_x + xx * zz - xz * xz + across_z, floor * floor)
        determinant = xx * across_x - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
        thickness = np.sqrt(max(determinant / adjugate, 0.0)) / size
        rise = (moments[i, 3] / moments[i, 0] - z) / size
        features[i, 0] = thickness / (thickness + 0.1)
        features[i, 1] = min(max(across_z / adjugate, 0.0), 1.0)
        features[i, 2] = min(3 * adjugate / (spread * spread), 1.0)
        features[i, 3] = min(max(zz / spread, 0.0), 1.0)
        features[i, 4] = rise / (abs(rise) + 0.3)
        features[i, 5] = members / k
    return features
