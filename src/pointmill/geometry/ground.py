"""A digital terrain model (DTM) from the ground points of a survey of any size."""

import math
from functools import lru_cache

import numpy as np

from pointmill.geometry.squares import Square, around, group_by_square
from pointmill.geometry.tiles import TileRuns, TileStore
from pointmill.geometry.tin import Tin

REACH = 200.0  # metres that a terrain model spans without ground points, at the least

_MARGIN_FRACTION, _COARSE_FRACTION = 1 / 8, 1 / 25  # of a square's side
_FINEST_COARSE = 3.2  # metres
_MOST_POINTS = 500_000  # a fuller square is thinned, which bounds memory


class Ground:
    """A TIN terrain model whose points are kept on disk. Add them all before asking for heights.

    Each square is triangulated with all the points in its margin. A few of those beyond carry the
    surface under wide roofs and across lakes.
    """

    def __init__(self, size: float) -> None:
        self.size, self._store = size, TileStore(size, size * _MARGIN_FRACTION, 1)
        self.bounds = np.array([[np.inf] * 2, [-np.inf] * 2])  # in plan
        self._rings = int(np.ceil(REACH / size))
        self._coarse = lru_cache(1024)(self._thinned)

    def add(self, xyz: np.ndarray) -> None:
        if len(xyz):
            store, values = self._store, np.zeros((len(xyz), 1), np.uint16)
            store.cores.add(store.sort_cores(xyz, values))
            store.margins.add(store.sort_margins(xyz, values))
            self.bounds[0] = np.fmin(self.bounds[0], [axis.min() for axis in xyz.T[:2]])
            self.bounds[1] = np.fmax(self.bounds[1], [axis.max() for axis in xyz.T[:2]])

    def squares(self) -> list[Square]:
        """The squares with ground, and their neighbours. Call this before using threads."""
        self._store.margins.runs  # noqa: B018 (fills the cache, which threads would race for)
        return sorted({near for square in self._store.cores.runs for near in around(square, 1)})

    def heights(self, square: Square, xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Tin.heights` for positions in the square. They are NaN with no ground within reach."""
        parts = [_read(runs, square) for runs in (self._store.cores, self._store.margins)]
        parts += [self._coarse(near) for near in around(square, self._rings) if near != square]
        if not len(xyz := np.concatenate(parts)):
            return np.full(len(xy), np.nan), np.zeros(len(xy), bool)
        return Tin(xyz).heights(xy)

    def nearest_height(self, square: Square) -> float:
        """Roughly the height of the nearest ground point, however far off. One must exist."""
        near = min(self._store.cores.runs, key=lambda other: math.dist(other, square))
        xyz, middle = self._coarse(near), np.add(square, 0.5) * self.size
        return float(xyz[np.linalg.norm(xyz[:, :2] - middle, axis=1).argmin(), 2])

    def close(self) -> None:
        self._store.close()
        self._coarse.cache_clear()

    def _thinned(self, square: Square) -> np.ndarray:
        xyz = _read(self._store.cores, square)
        cells = group_by_square(xyz, max(self.size * _COARSE_FRACTION, _FINEST_COARSE))
        return np.asarray(xyz[cells.order[cells.starts]])


def _read(runs: TileRuns, square: Square) -> np.ndarray:
    return runs.read(square, 0, 1 + runs.count(square) // _MOST_POINTS)[0]
