"""Voxel grids over one tile. Memory grows with the tile's footprint, but not with its height."""

import math
from dataclasses import dataclass

import numpy as np

from pointmill.geometry.jit import inner_kernel, kernel


@dataclass(frozen=True)
class Voxels:
    """The occupied voxels, sorted by x, then y, then z."""

    cells: np.ndarray  # M x 3 int32 grid coordinates
    moments: np.ndarray  # M x 10 sums over points of 1, x, y, z, xx, xy, xz, yy, yz, zz
    centroids: np.ndarray  # M x 3 float32
    owner: np.ndarray  # the voxel of each point, or of each finer voxel

    def __len__(self) -> int:
        return len(self.cells)


def voxelize(xyz: np.ndarray, size: float) -> Voxels:
    """Group N x 3 float32 points, N > 0, into cubes of the given size."""
    scaled = xyz / np.float32(size)
    voxels = _empty_voxels(np.floor(scaled, out=scaled).astype(np.int32, order="C"))
    _add_points(np.ascontiguousarray(xyz), voxels.owner, voxels.moments, voxels.centroids)
    return voxels


def coarsen(fine: Voxels) -> tuple[Voxels, np.ndarray]:
    """Group voxels into cubes of twice the size, and list the 8 of each. Repeats fill a row."""
    voxels = _empty_voxels(fine.cells >> 1)
    children, filled = np.empty((len(voxels), 8), np.int32), np.zeros(len(voxels), np.int32)
    _add_voxels(fine.moments, voxels.owner, voxels.moments, voxels.centroids, children, filled)
    return voxels, children


def _empty_voxels(cells: np.ndarray) -> Voxels:
    """The voxels of these cells, with their moments and centroids still to be filled."""
    x, y, _ = cells.T
    left, front = int(x.min()), int(y.min())
    lowest = np.full((x.max() - left + 1, y.max() - front + 1), -1, np.int32)
    distinct, owner = np.empty_like(cells), np.empty(len(cells), np.int32)
    count = _group(cells, left, front, lowest, np.empty((len(cells), 2), np.int32), distinct, owner)
    return Voxels(distinct[:count], np.zeros((count, 10)), np.empty((count, 3), np.float32), owner)


@kernel
def _group(
    cells: np.ndarray,
    left: int,
    front: int,
    lowest: np.ndarray,
    links: np.ndarray,
    distinct: np.ndarray,
    owner: np.ndarray,
) -> int:
    """Find the sorted distinct cells and the row of each input, and return their number.

    Each column is a linked list from its `lowest` voxel. A link has a height and the voxel above.
    """
    count = 0
    for i in range(len(cells)):
        x, y, z = cells[i, 0] - left, cells[i, 1] - front, cells[i, 2]
        below, voxel = -1, lowest[x, y]
        if i and cells[i - 1, 0] - left == x and cells[i - 1, 1] - front == y:
            voxel = owner[i - 1] if cells[i - 1, 2] <= z else voxel  # no need to start again
        while voxel >= 0 and links[voxel, 0] < z:
            below, voxel = voxel, links[voxel, 1]
        if voxel < 0 or links[voxel, 0] != z:
            links[count, 0], links[count, 1] = z, voxel
            voxel, count = count, count + 1
            if below < 0:
                lowest[x, y] = voxel
            else:
                links[below, 1] = voxel
        owner[i] = voxel

    row = 0
    for x in range(lowest.shape[0]):
        for y in range(lowest.shape[1]):
            voxel = lowest[x, y]
            while voxel >= 0:
                distinct[row, 0], distinct[row, 1] = x + left, y + front
                distinct[row, 2], links[voxel, 0] = links[voxel, 0], row
                voxel, row = links[voxel, 1], row + 1
    for i in range(len(owner)):
        owner[i] = links[owner[i], 0]
    return count


@inner_kernel
def _find_centroids(moments: np.ndarray, centroids: np.ndarray) -> None:
    for voxel in range(len(moments)):
        for axis in range(3):
            centroids[voxel, axis] = moments[voxel, 1 + axis] / moments[voxel, 0]


@kernel
def _add_points(
    xyz: np.ndarray, owner: np.ndarray, moments: np.ndarray, centroids: np.ndarray
) -> None:
    for i in range(len(xyz)):
        x, y, z = np.float64(xyz[i, 0]), np.float64(xyz[i, 1]), np.float64(xyz[i, 2])
        terms, voxel = (1.0, x, y, z, x * x, x * y, x * z, y * y, y * z, z * z), np.uint32(owner[i])
        for column in range(10):
            moments[voxel, column] += terms[column]
    _find_centroids(moments, centroids)


@kernel
def _add_voxels(
    fine: np.ndarray,
    owner: np.ndarray,
    moments: np.ndarray,
    centroids: np.ndarray,
    children: np.ndarray,
    filled: np.ndarray,
) -> None:
    for child in range(len(fine)):
        voxel = np.uint32(owner[child])
        for column in range(10):
            moments[voxel, column] += fine[child, column]
        children[voxel, filled[voxel]] = child
        filled[voxel] += 1
    for row in range(len(children)):
        for slot in range(8):
            children[row, slot] = children[row, slot * (slot < filled[row])]
    _find_centroids(moments, centroids)


# Covariance features, which tell a plane, a line and a scatter of points apart.

SHAPE_FEATURES = 6


def local_shape(moments: np.ndarray, neighbours: np.ndarray, size: float) -> np.ndarray:
    """M x 6 descriptors, each within -1 to 1, of the points in a voxel and its neighbours.

    In order: thickness, how upright the normal is, planarity, the vertical fraction of the spread,
    the voxel's height over the centre of the group, and the fraction of neighbours found.

    They need no eigenvalues. With eigenvalues a >= b >= c, the adjugate of the covariance has
    bc, ac and ab on the same axes, so the normal dominates it and det / trace(adj) is close to c.
    """
    features = np.empty((len(neighbours), SHAPE_FEATURES), np.float32)
    _describe(moments, np.ascontiguousarray(neighbours), float(size), features)
    return features


@kernel
def _describe(
    moments: np.ndarray, neighbours: np.ndarray, size: float, features: np.ndarray
) -> None:
    count, k = neighbours.shape
    floor = (0.005 * size) * (0.005 * size)  # keeps a lone point's covariance invertible
    for i in range(count):
        members = 0
        n = x = y = z = xx = xy = xz = yy = yz = zz = 0.0
        for slot in range(k):
            j = np.uint32(neighbours[i, slot] if slot else i)
            once = np.float64((slot == 0) | (j != i))  # the voxel itself fills a short row
            members += (slot == 0) | (j != i)
            n += once * moments[j, 0]
            x, y, z = x + once * moments[j, 1], y + once * moments[j, 2], z + once * moments[j, 3]
            xx, xy = xx + once * moments[j, 4], xy + once * moments[j, 5]
            xz, yy = xz + once * moments[j, 6], yy + once * moments[j, 7]
            yz, zz = yz + once * moments[j, 8], zz + once * moments[j, 9]
        each = 1 / n
        x, y, z = x * each, y * each, z * each
        xx, xy = xx * each - x * x + floor, xy * each - x * y
        yy, xz = yy * each - y * y + floor, xz * each - x * z
        zz, yz = zz * each - z * z + floor, yz * each - y * z
        across_x, across_z = yy * zz - yz * yz, xx * yy - xy * xy
        spread = max(xx + yy + zz, floor)
        adjugate = max(across_x + xx * zz - xz * xz + across_z, floor * floor)
        determinant = xx * across_x - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
        thickness = math.sqrt(max(determinant / adjugate, 0.0)) / size
        rise = (moments[i, 3] / moments[i, 0] - z) / size
        features[i, 0] = thickness / (thickness + 0.1)
        features[i, 1] = min(max(across_z / adjugate, 0.0), 1.0)
        features[i, 2] = min(3 * adjugate / (spread * spread), 1.0)
        features[i, 3] = min(max(zz / spread, 0.0), 1.0)
        features[i, 4] = rise / (abs(rise) + 0.3)
        features[i, 5] = members / k
