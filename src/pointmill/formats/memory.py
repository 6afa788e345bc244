"""A cloud in memory, as a source like any file."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud
from pointmill.formats.las.create import check_suffix, create_las
from pointmill.formats.protocol import CHUNK_POINTS, Reading


@dataclass(frozen=True)
class MemorySource:
    cloud: PointCloud
    name: str = "the cloud"

    @property
    def count(self) -> int:
        return len(self.cloud)

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self.cloud.fields)

    @property
    def claimed_bounds(self) -> np.ndarray:
        xyz = self.cloud.xyz
        return np.array([extreme.reduce(xyz, initial=np.nan) for extreme in (np.fmin, np.fmax)])

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        for start in range(0, max(self.count, 1), CHUNK_POINTS):
            yield self.cloud[start : start + CHUNK_POINTS]

    def reading(self, fields: Collection[str], threads: int) -> Reading:
        def write(path: Path, classes: Iterator[np.ndarray]) -> None:
            fields = {**self.cloud.fields, "classification": np.concatenate(list(classes))}
            create_las(path, PointCloud(self.cloud.xyz, fields))

        return Reading(self.chunks(fields, threads), write)

    def scratch_bytes(self) -> int:
        return 0

    def check_output(self, path: Path, codes: Collection[int]) -> None:
        check_suffix(path)
