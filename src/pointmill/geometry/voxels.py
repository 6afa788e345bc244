"""Voxel grids over one tile. Memory grows with the tile's footprint, but not with its height."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pointmill.geometry.jit import kernel


@dataclass(frozen=True)
class Voxels:
    """The occupied voxels, sorted by x, then y, then z."""

    cells: np.ndarray  # M x 3 int32 grid coordinates
    moments: np.ndarray  # M x 10 sums over points of 1, x, y, z, xx, xy, xz, yy, yz, zz
    owner: np.ndarray  # the voxel of each point, or of each finer voxel

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def centroids(self) -> np.ndarray:
        return (self.moments[:, 1:4] / self.moments[:, :1]).astype(np.float32)


def voxelize(xyz: np.ndarray, size: float) -> Voxels:
    """Group N x 3 float32 points, N > 0, into cubes of the given size."""
    cells, owner = _group(np.floor(xyz / np.float32(size)).astype(np.int32))
    return Voxels(cells, _moments(xyz, owner, len(cells)), owner)


def coarsen(fine: Voxels) -> Voxels:
    """Group voxels into cubes of twice the size."""
    cells, owner = _group(fine.cells >> 1)
    moments = np.zeros((len(cells), 10))
    _accumulate(fine.moments, owner, moments)
    return Voxels(cells, moments, owner)


def children(coarse: Voxels) -> np.ndarray:
    """M x 8 finer voxels of each voxel made by `coarsen`; repeats fill the row."""
    return _members(coarse.owner, len(coarse))


def average(values: np.ndarray, voxels: Voxels) -> np.ndarray:
    """The mean of N x C point values in each voxel made by `voxelize`."""
    sums = np.zeros((len(voxels), values.shape[1]), np.float32)
    _accumulate(values, voxels.owner, sums)
    sums /= voxels.moments[:, :1].astype(np.float32)
    return sums


@kernel
def _group(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted distinct rows and the row of each input, through a linked list per column."""
    count = len(cells)
    x0, x1, y0, y1 = cells[0, 0], cells[0, 0], cells[0, 1], cells[0, 1]
    for i in range(count):
        x0, x1 = min(x0, cells[i, 0]), max(x1, cells[i, 0])
        y0, y1 = min(y0, cells[i, 1]), max(y1, cells[i, 1])
    depth = y1 - y0 + 1
    lowest = np.full((x1 - x0 + 1) * depth, -1, np.int32)
    above, height = np.empty(count, np.int32), np.empty(count, np.int32)
    owner = np.empty(count, np.int32)
    voxels = 0
    for i in range(count):
        column, z = (cells[i, 0] - x0) * depth + cells[i, 1] - y0, cells[i, 2]
        below, voxel = -1, lowest[column]
        while voxel >= 0 and height[voxel] < z:
            below, voxel = voxel, above[voxel]
        if voxel < 0 or height[voxel] != z:
            above[voxels], height[voxels] = voxel, z
            voxel, voxels = voxels, voxels + 1
            if below < 0:
                lowest[column] = voxel
            else:
                above[below] = voxel
        owner[i] = voxel

    distinct = np.empty((voxels, 3), np.int32)
    rank = np.empty(voxels, np.int32)
    row = 0
    for column in range(len(lowest)):
        voxel = lowest[column]
        while voxel >= 0:
            distinct[row, 0], distinct[row, 1] = column // depth + x0, column % depth + y0
            distinct[row, 2], rank[voxel] = height[voxel], row
            voxel, row = above[voxel], row + 1
    for i in range(count):
        owner[i] = rank[owner[i]]
    return distinct, owner


@kernel
def _moments(xyz: np.ndarray, owner: np.ndarray, voxels: int) -> np.ndarray:
    sums = np.zeros((voxels, 10))
    for i in range(len(xyz)):
        x = np.float64(xyz[i, 0])
        y = np.float64(xyz[i, 1])
        z = np.float64(xyz[i, 2])
        for column, term in enumerate((1.0, x, y, z, x * x, x * y, x * z, y * y, y * z, z * z)):
            sums[owner[i], column] += term
    return sums


@kernel
def _accumulate(values: np.ndarray, owner: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(values)):
        voxel = owner[i]
        for column in range(values.shape[1]):
            sums[voxel, column] += values[i, column]


@kernel
def _members(owner: np.ndarray, voxels: int) -> np.ndarray:
    table = np.empty((voxels, 8), np.int32)
    filled = np.zeros(voxels, np.int32)
    for member in range(len(owner)):
        voxel = owner[member]
        for slot in range(filled[voxel], 8):
            table[voxel, slot] = member
        filled[voxel] += 1
    return table


# Covariance features, which tell a plane, a line and a scatter of points apart.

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
