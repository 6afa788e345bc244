"""A cloud in memory, read like any file."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from pointmill.cloud import PointCloud
from pointmill.crs import Crs, Units
from pointmill.formats.protocol import CHUNK_POINTS, Reader


class MemoryReader(Reader):
    name, format = "the cloud", "points in memory"

    def __init__(self, cloud: PointCloud) -> None:
        self._cloud, self.count, self.fields = cloud, len(cloud), tuple(cloud.fields)

    def crs(self) -> Crs:
        return replace(self._cloud.crs, units=self._cloud.crs.units or Units())

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        for start in range(0, max(len(self._cloud), 1), CHUNK_POINTS):
            yield self._cloud[start : start + CHUNK_POINTS]
