"""How far the terrain model of the predicted ground is from that of the reference."""

from collections.abc import Collection, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from pointmill.cloud import NOISE_CODES
from pointmill.config.classes import GROUND
from pointmill.geometry.ground import Ground
from pointmill.geometry.squares import Square

_SQUARE = 80.0  # metres
_LEFT_OUT = (*NOISE_CODES, 9, 12)  # with water and overlap, which say nothing about the ground
_BINS = np.geomspace(1e-4, 1e4, 4000)  # metres; each is half a percent wide


@dataclass(frozen=True)
class TerrainError:
    """The difference in height between the predicted and the reference terrain.

    In metres, between the two triangulated surfaces, on a 1 m grid over the reference's.
    """

    rmse: float
    p95: float  # of the absolute error

    @classmethod
    def mean(cls, errors: Iterable["TerrainError | None"]) -> "TerrainError | None":
        known = [(error.rmse, error.p95) for error in errors if error]
        return cls(*np.mean(known, axis=0).tolist()) if known else None


class TerrainComparison:
    """Compares two terrains, taking a file's points piece by piece.

    The arguments are the codes of ground on each side.
    """

    def __init__(self, reference: Collection[int], predicted: Collection[int]) -> None:
        self._codes = list(reference), list(predicted)
        is_las = GROUND in reference
        self._left_out = [code for code in _LEFT_OUT if is_las and code not in reference]
        self._truth, self._predicted = Ground(_SQUARE), Ground(_SQUARE)

    def add(self, xyz: np.ndarray, reference: np.ndarray, predicted: np.ndarray) -> None:
        self._truth.add(xyz[np.isin(reference, self._codes[0])])
        self._predicted.add(
            xyz[np.isin(predicted, self._codes[1]) & ~np.isin(reference, self._left_out)]
        )

    def error(self, pool: Executor) -> TerrainError | None:
        """The terrain error, or None unless both sides have ground."""
        squared, counts = 0.0, np.zeros(len(_BINS), np.int64)
        if self._predicted.squares():
            for errors in pool.map(self._errors, self._truth.squares()):
                squared += float(errors @ errors)
                counts += np.bincount(np.searchsorted(_BINS[:-1], errors), minlength=len(_BINS))
        if not (nodes := counts.sum()):
            return None
        p95 = _BINS[np.searchsorted(counts.cumsum(), 0.95 * nodes)] if squared else 0.0
        return TerrainError(float(np.sqrt(squared / nodes)), float(p95))

    def close(self) -> None:
        self._truth.close()
        self._predicted.close()

    def _errors(self, square: Square) -> np.ndarray:
        (low, high), corner = self._truth.bounds, np.array(square) * _SQUARE
        first = low + np.ceil(np.maximum(corner - low, 0))
        axes = map(np.arange, first, np.minimum(corner + _SQUARE, high))
        nodes = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
        if not len(nodes):
            return np.empty(0)
        truth, inside = self._truth.heights(square, nodes)
        predicted = self._predicted.heights(square, nodes[inside])[0]
        if np.isnan(predicted).any():  # ground that was missed must still count as an error
            predicted[:] = self._predicted.nearest_height(square)
        return np.asarray(np.abs(predicted - truth[inside]))
