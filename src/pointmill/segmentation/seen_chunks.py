"""What is kept of a cloud's chunks as they are read, for when their predictions come."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pointmill.cloud import PointCloud, class_codes, finite_points
from pointmill.formats.projection import plan_of
from pointmill.formats.source import Source
from pointmill.segmentation.postprocessing import ChunkPrediction
from pointmill.spill import Spill


class SeenChunks:
    """The cloud's true bounds and, if they are asked for, its codes and its points.

    The points are kept if `fields` are given, with those and with `withheld`.
    """

    def __init__(self, source: Source, fields: Sequence[str] | None, with_codes: bool) -> None:
        self._up, self._with_points, self._with_codes = source.up, fields is not None, with_codes
        self._xyz, self._codes = Spill(np.float64, 3), Spill(np.uint8)
        self._fields = {name: Spill(np.uint16) for name in fields or ()}
        self._fields["withheld"] = Spill(np.bool_)
        self._runs: list[tuple[int, int]] = []
        self.plan: list[list[float]] = []  # 2 x 2, as stored

    def take_stored(self, chunk: PointCloud) -> None:
        if len(xyz := chunk.xyz[finite_points(chunk.xyz)]):
            ends = plan_of(
                np.array([[own(axis) for axis in xyz.T] for own in (np.min, np.max)]), self._up
            )
            ends = np.array([*self.plan, *ends])
            self.plan[:] = ends.min(axis=0).tolist(), ends.max(axis=0).tolist()

    def taking(self, chunks: Iterable[PointCloud]) -> Iterator[PointCloud]:
        for chunk in chunks:
            self._runs.append((sum(self._runs[-1]) if self._runs else 0, len(chunk)))
            if self._with_points:
                self._xyz.append(chunk.xyz)
                for name, spill in self._fields.items():
                    spill.append(chunk.fields.get(name, np.zeros(len(chunk), bool)))
            if self._with_codes:
                codes = np.zeros(len(chunk), np.uint8)  # a point with no position has 0
                finite = finite_points(chunk.xyz)
                codes[finite] = class_codes(chunk)[finite]
                self._codes.append(codes)
            yield chunk

    def codes(self) -> Iterator[np.ndarray]:
        return (self._codes.read(*run) for run in self._runs)

    def attaching(self, predictions: Iterable[ChunkPrediction]) -> Iterator[ChunkPrediction]:
        """The predictions, each with its `points` if those were kept."""
        for number, prediction in enumerate(predictions):
            if self._with_points:
                run = self._runs[number]
                fields = {name: spill.read(*run) for name, spill in self._fields.items()}
                prediction = replace(prediction, points=PointCloud(self._xyz.read(*run), fields))
            yield prediction

    def close(self) -> None:
        for spill in (self._xyz, self._codes, *self._fields.values()):
            spill.close()
