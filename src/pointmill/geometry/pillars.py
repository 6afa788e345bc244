"""Grouping points into pillars, the vertical columns of a bird's-eye-view grid."""

from dataclasses import dataclass

import numpy as np

from pointmill.geometry.jit import allocating_kernel


@dataclass(frozen=True)
class Grid:
    """A bird's-eye-view grid. Rows run along y and columns along x."""

    x: float  # of its lowest corner
    y: float
    rows: int
    columns: int
    cell: float

    def coarser(self, stride: int) -> "Grid":
        return Grid(self.x, self.y, self.rows // stride, self.columns // stride, self.cell * stride)

    def offset_of(self, part: "Grid") -> tuple[int, int]:
        """The column and the row at which a part of this grid begins."""
        return round((part.x - self.x) / self.cell), round((part.y - self.y) / self.cell)

    def cells_of(self, points: np.ndarray) -> np.ndarray:
        """The number of each point's cell, counted row by row; -1 off the grid."""
        column = np.floor((points[:, 0] - self.x) / self.cell).astype(np.int64)
        row = np.floor((points[:, 1] - self.y) / self.cell).astype(np.int64)
        inside = (column >= 0) & (column < self.columns) & (row >= 0) & (row < self.rows)
        return np.where(inside, row * self.columns + column, -1)

    def middles(self, cells: np.ndarray) -> np.ndarray:
        """The x and y of the centres of these cells."""
        row, column = np.divmod(cells, self.columns)
        return np.asarray((np.column_stack([column, row]) + 0.5) * self.cell + [self.x, self.y])


@dataclass(frozen=True)
class Pillars:
    """The P occupied pillars of a scan, and the M points that are kept for them."""

    cells: np.ndarray  # P: the cell of each
    counts: np.ndarray  # P: the points in each
    means: np.ndarray  # P x 3, of all those points
    kept: np.ndarray  # M: the points that stand for them
    pillar: np.ndarray  # M: the pillar of each of those
    members: np.ndarray  # P x most: rows of `kept`, with repeats where there are too few


def make_pillars(points: np.ndarray, grid: Grid, most: int) -> Pillars:
    """Group points into pillars of at most `most` points.

    A full pillar keeps its lowest and highest points, and others at even ranks between.
    """
    cells = grid.cells_of(points)
    order = np.flatnonzero(cells >= 0)
    height = points[order, 2].astype(float) - (points[:, 2].min() if len(points) else 0)
    order = order[np.argsort(cells[order] + height / (height.max(initial=0) + 1))]
    starts = np.flatnonzero(np.diff(cells[order], prepend=-1))
    counts = np.diff(starts, append=len(order))
    taken = np.minimum(counts, most)
    means = np.zeros((len(starts), 3))
    kept = np.empty(taken.sum(), np.int64)
    members = np.empty((len(starts), most), np.int32)
    _fill(np.ascontiguousarray(points, np.float32), order, counts, means, kept, members)
    pillar = np.arange(len(starts), dtype=np.int32).repeat(taken)
    return Pillars(cells[order[starts]], counts, means, kept, pillar, members)


@allocating_kernel
def _fill(
    points: np.ndarray,
    order: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
    kept: np.ndarray,
    members: np.ndarray,
) -> None:
    start, row, most = 0, 0, members.shape[1]
    for p in range(len(counts)):
        count, taken = counts[p], min(counts[p], most)
        for i in range(start, start + count):
            for axis in range(3):
                means[p, axis] += points[order[i], axis] / count
        for slot in range(taken):
            kept[row + slot] = order[start + slot * (count - 1) // max(taken - 1, 1)]
        for slot in range(most):
            members[p, slot] = row + min(slot, taken - 1)
        start, row = start + count, row + taken
