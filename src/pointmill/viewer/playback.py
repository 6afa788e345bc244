"""The viewer's answers to the page that plays a drive. Each tab keeps its own place in it."""

import time
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from pointmill.cloud import finite_points, scalar_field
from pointmill.errors import PointmillError
from pointmill.formats.drives.scan import Drive
from pointmill.progress import counted, log, printable
from pointmill.spill import Spill
from pointmill.viewer.colouring import Colouring, field_colourings
from pointmill.viewer.matching import MismatchError, matched
from pointmill.viewer.scene import POINT
from pointmill.viewer.store import Rows
from pointmill.viewer.tracks import TrackStore

_ROW = np.dtype([("xyz", "f4", 3), ("intensity", "f4")])
_FIRST_SCANS = 10  # many drives agree in their first scan, at the origin and at time 0
_PATIENCE = 0.25  # seconds of reading, after which the page gets the last scan so far
_SAMPLE = 10_000  # points of each of the first scans
_NEAR = np.array([[-10, -10, -2], [10, 10, 2]])  # metres; the least that the first view shows


class ScanRequest(BaseModel):
    """The scan that a tab wants: the last one by a `time`, or else the one with an `index`."""

    index: Annotated[int, Field(ge=0)] = 0
    time: FiniteFloat | None = None
    colour: str


class Playback:
    """A drive that is read only as far as it is watched, into a scratch file for going back."""

    def __init__(
        self, name: str, drive: Drive, tracks: Path | None, colour: str | None, most_points: int
    ) -> None:
        self.name, self._count, self._most = name, drive.count, most_points
        self._tracks_name = tracks and printable(tracks.name)
        self._unread, self._is_read = matched(drive, tracks), False
        self._spill, self._tracks = Spill(f"V{_ROW.itemsize}"), TrackStore()
        self._starts, self._times, self._names = [0], list[float](), list[str]()
        self._has_boxes, self._fault = tracks is not None, ""
        self._thread = ThreadPoolExecutor(1)  # a bag's database stays on the thread that opened it
        try:
            sample = self._thread.submit(self._read_first).result()
            self._colourings = field_colourings(sample, 0)
            self._colour = (colour or "height").lower()
            self._colouring(self._colour)
        except BaseException:
            self.close()
            raise
        core = np.quantile(sample["xyz"], [0.005, 0.995], axis=0) if len(sample) else _NEAR
        self._extent = np.array([np.minimum(core[0], _NEAR[0]), np.maximum(core[1], _NEAR[1])])

    def describe(self) -> dict[str, Any]:
        """What stays the same from scan to scan."""
        return {
            "name": printable(self.name),
            "tracksFile": self._tracks_name,
            "start": self._times[0],
            "extent": self._extent.tolist(),
            "colour": self._colour,
            "legends": {name: own.legend for name, own in self._colourings.items()},
        }

    def scan(self, request: ScanRequest) -> tuple[np.ndarray, dict[str, Any]]:
        """A scan's coloured points and all else about it. If it is far ahead, an earlier one."""
        return self._thread.submit(self._scan, request).result()

    def close(self) -> None:
        with suppress(RuntimeError):  # it is closed already
            self._thread.submit(self._unread.close)
        self._thread.shutdown()
        self._spill.close()
        self._tracks.close()

    def _scan(self, request: ScanRequest) -> tuple[np.ndarray, dict[str, Any]]:
        def wanted() -> int:
            if request.time is None:
                return request.index
            return max(bisect_right(self._times, request.time) - 1, 0)

        colouring = self._colouring(request.colour)
        self._read_past(wanted)
        last = len(self._times) - 1
        index = min(wanted(), last if self._is_read else last - 1)  # the next one's time is needed
        rows = self._rows(index)
        points = np.zeros(len(rows), POINT)
        points["xyz"], points["rgb"] = rows["xyz"], colouring.paint(rows)
        return points, {
            "index": index,
            "count": last + 1 if self._is_read else self._count,
            "name": self._names[index],
            "time": self._times[index],
            "next": self._times[index + 1] if index < last else None,
            "classes": self._tracks.classes if self._has_boxes else [],
            "boxes": self._tracks.describe(index) if self._has_boxes else [],
            "fault": self._fault,
        }

    def _read_first(self) -> Rows:
        """Read the first scans, in which a fault refuses the drive, and return a sample of them."""
        while not self._is_read and len(self._times) < _FIRST_SCANS:
            self._read_next()
        if not self._times:
            raise PointmillError(f"{self.name}: there are no scans to play. Choose another drive.")
        return np.concatenate([_thinned(self._rows(at), _SAMPLE) for at in range(len(self._times))])

    def _read_past(self, wanted: Callable[[], int]) -> None:
        """Read on for a while. A fault ends the drive, and the scans before it can be played."""
        deadline = time.monotonic() + _PATIENCE
        try:
            while not self._is_read and wanted() + 1 >= len(self._times):
                self._read_next()
                if time.monotonic() > deadline:
                    return
        except (PointmillError, OSError) as error:
            self._is_read, outcome = True, f"Playing ends after {counted(len(self._times), 'scan')}"
            if isinstance(error, MismatchError):
                self._has_boxes, outcome = False, f"{outcome}, and no boxes are shown"
            self._fault = printable(f"{outcome}. {error}")
            log.warning("%s", self._fault)

    def _read_next(self) -> None:
        if not (pair := next(self._unread, None)):
            self._is_read = True
            return
        scan, line = pair
        cloud = scan.cloud[finite_points(scan.cloud.xyz)]
        rows = np.zeros(len(cloud), _ROW)
        rows["xyz"] = cloud.xyz
        if "intensity" in cloud.fields:
            rows["intensity"] = scalar_field(cloud, "intensity")
        self._spill.append(_thinned(rows, self._most).view(f"V{_ROW.itemsize}"))
        if line:
            self._tracks.add(line, scan.pose)
        self._starts.append(len(self._spill))
        self._times.append(scan.time)
        self._names.append(printable(PurePath(scan.name).name))

    def _rows(self, index: int) -> Rows:
        start, end = self._starts[index : index + 2]
        return self._spill.read(start, end - start).view(_ROW)

    def _colouring(self, name: str) -> Colouring:
        if name not in self._colourings:
            known = ", ".join(self._colourings)
            raise PointmillError(f"{self.name} cannot be coloured by {name}. Use: {known}.")
        return self._colourings[name]


def _thinned(rows: Rows, most: int) -> Rows:
    """At most so many, at random, since a stride would keep only some of a lidar's beams."""
    if len(rows) <= most:
        return rows
    return np.asarray(rows[np.random.default_rng(0).choice(len(rows), most, replace=False)])
