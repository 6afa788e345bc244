"""A cloud in memory, read like any file."""

import hashlib
from collections.abc import Collection, Iterator

from pointmill.cloud import PointCloud
from pointmill.crs import Crs
from pointmill.formats.projection import parse_crs
from pointmill.formats.protocol import CHUNK_POINTS, Reader


class MemoryReader(Reader):
    """A `Reader` over a `PointCloud`."""

    format, in_memory = "points in memory", True

    def __init__(self, cloud: PointCloud, name: str = "the cloud") -> None:
        self.name = name
        self._cloud = cloud
        self.count = len(cloud)
        self.fields = tuple(cloud.fields)

    def crs(self) -> Crs:
        crs = self._cloud.crs
        return parse_crs(crs.wkt) if crs.wkt and not crs.units else crs

    def identity(self) -> str:
        digest = hashlib.sha256(repr(self._cloud.crs).encode())
        for name, values in {"": self._cloud.xyz, **self._cloud.fields}.items():
            digest.update(f"{name} {values.dtype} {values.shape}".encode() + values.tobytes())
        return digest.hexdigest()

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        for start in range(0, max(len(self._cloud), 1), CHUNK_POINTS):
            yield self._cloud[start : start + CHUNK_POINTS]
