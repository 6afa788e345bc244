"""Voxels on a grid of fixed bounds, as detectors take them, and the tables of strided kernels."""

from dataclasses import dataclass
from itertools import product

import numpy as np

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class FilledVoxels:
    """M voxels in order of x, y and z, and the points that are kept, voxel by voxel."""

    cells: np.ndarray  # M x 3
    counts: np.ndarray  # M, of those that are kept
    kept: np.ndarray

    @classmethod
    def of(cls, cells: np.ndarray, shape: Triple, most: int) -> "FilledVoxels":
        """Group points by their N x 3 cells. A voxel keeps its first `most`."""
        inside = np.flatnonzero(((cells >= 0) & (cells < shape)).all(axis=1))
        keys = np.ravel_multi_index(tuple(cells[inside].T), shape)
        order = np.argsort(keys * len(keys) + np.arange(len(keys)))
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        counts, rows = np.diff(starts, append=len(order)), inside[order]
        ranks = np.arange(len(order)) - starts.repeat(counts)
        return cls(cells[rows[starts]], counts.clip(max=most), rows[ranks < most])

    @property
    def starts(self) -> np.ndarray:
        return np.asarray(self.counts.cumsum() - self.counts)

    def first(self, count: int, ranks: np.ndarray) -> "FilledVoxels":
        """No more than `count` of them: those with the lowest of these distinct ranks."""
        if len(ranks) <= count:
            return self
        stays = ranks < np.partition(ranks, count)[count]
        return FilledVoxels(
            self.cells[stays], self.counts[stays], self.kept[stays.repeat(self.counts)]
        )

    def means(self, values: np.ndarray) -> np.ndarray:
        """Of values that the kept points have."""
        if not len(values):
            return values
        return np.asarray(np.add.reduceat(values, self.starts) / self.counts[:, None].astype("f"))


@dataclass(frozen=True)
class Strided:
    """A sparse convolution that has an output wherever its kernel meets a voxel."""

    kernel: Triple
    stride: Triple
    padding: Triple

    def shape_after(self, shape: Triple) -> Triple:
        sides = (np.add(shape, np.multiply(2, self.padding)) - self.kernel) // self.stride + 1
        x, y, z = sides.tolist()
        return x, y, z

    def table(self, cells: np.ndarray, shape: Triple) -> tuple[np.ndarray, np.ndarray]:
        """The cells of the outputs in order, and their kernel map, in order of x, y and z."""
        after, axes = self.shape_after(shape), []
        for own, size, stride, pad, side in zip(
            cells.T, self.kernel, self.stride, self.padding, after, strict=True
        ):
            last, rest = np.divmod(own + pad, stride)
            steps = [(last - n, rest + n * stride) for n in range(-(-size // stride))]
            axes.append([(o, tap, (o >= 0) & (o < side) & (tap < size)) for o, tap in steps])
        found = []
        for (x, i, has_x), (y, j, has_y), (z, k, has_z) in product(*axes):
            rows = np.flatnonzero(has_x & has_y & has_z)
            keys = (x[rows] * after[1] + y[rows]) * after[2] + z[rows]
            found.append(
                (keys, (i[rows] * self.kernel[1] + j[rows]) * self.kernel[2] + k[rows], rows)
            )
        keys, taps, rows = map(np.concatenate, zip(*found, strict=True))
        keys, outputs = np.unique(keys, return_inverse=True)
        table = np.full((len(keys), np.prod(self.kernel)), -1, np.int32)
        table[outputs, taps] = rows
        return np.column_stack(np.unravel_index(keys, after)), table


def halvings(levels: int) -> list[Strided]:
    """SECOND's convolution to each further level, and its last one, which halves only heights."""
    steps = [Strided((3, 3, 3), (2, 2, 2), (1, 1, int(n != 3))) for n in range(1, levels)]
    return [*steps, Strided((1, 1, 3), (1, 1, 2), (0, 0, 0))]
