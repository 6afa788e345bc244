"""What every format offers."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from pointmill.cloud import PointCloud

CHUNK_POINTS = 400_000  # eight usual LAZ chunks, which two, four or eight cores share evenly

Writer = Callable[[Path, Iterator[np.ndarray]], None]


@dataclass(frozen=True)
class Reading:
    """One pass over a source, and the means to write it back with other classes.

    Once `chunks` has run out, `write(path, classes)` takes one uint8 array for each chunk, and may
    be called more than once.
    """

    chunks: Iterator[PointCloud]
    write: Writer


class Source(Protocol):
    """Points that can be read in chunks. Opening one checks its header and reads no points."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def count(self) -> int: ...

    @property
    def fields(self) -> tuple[str, ...]: ...

    @property
    def claimed_bounds(self) -> np.ndarray:
        """2 x 3 lowest and highest coordinates. A header may have them wrong."""

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        """The points in order, with those of `fields` that the source has."""

    def reading(self, fields: Collection[str], threads: int) -> Reading:
        """Like `chunks`, keeping what the writer needs so that no point is decoded twice."""

    def scratch_bytes(self) -> int:
        """How much `reading` keeps."""

    def check_output(self, path: Path, codes: Collection[int]) -> None:
        """Raise if `path` could not be written with these class codes."""


class CloudFile(Source, Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def format(self) -> str:
        """Such as `LAZ 1.4, point format 6`."""

    def crs(self) -> str | None:
        """The name of the coordinate system."""
