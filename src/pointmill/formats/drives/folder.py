"""A folder of scans as a drive, with the times and the poses that lie beside them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud
from pointmill.errors import ConfigError, FormatError
from pointmill.formats.boxes.folder import boxed_clouds, frame_name
from pointmill.formats.drives.poses import NO_POSES, Trajectory
from pointmill.formats.drives.scan import TimedScan
from pointmill.formats.drives.times import read_times, times_in_names
from pointmill.formats.finding import KNOWN, find_clouds, some_names
from pointmill.formats.scans import open_scan, read_all
from pointmill.formats.source import ReadOptions, log_assumptions
from pointmill.progress import counted, notice

RATE = 10.0  # scans a second

_TIMES, _POSES, _CALIB = ("times.txt", "timestamps.txt"), "poses.txt", "calib.txt"
_BESIDE = (*_TIMES, _POSES, _CALIB, "timestamps_start.txt", "timestamps_end.txt")
_INNER = ("velodyne_points/data", "data")  # of KITTI's raw drives
_MOST_FRAMES = 10**7  # a greater number in a name counts something else


class FolderDrive:
    """The scans of a folder, or those in it that a glob matches, in natural order.

    `poses` and `rate` overrule what the folder has. `frames` has each scan's number in the
    recording, which skips those that were dropped.
    """

    def __init__(
        self, folder: Path, hints: ReadOptions, poses: Path | None = None, rate: float | None = None
    ) -> None:
        if rate is not None and not (isinstance(rate, Real) and 0 < rate < math.inf):
            raise ConfigError(f"rate must be a number of scans a second above 0, not {rate!r}.")
        self._hints = hints
        self.paths = _scans_in(folder, poses)
        self.count: int | None = len(self.paths)
        self.folder = self.paths[0].absolute().parent
        times = times_in_names([frame_name(path) for path in self.paths])
        if times is not None:
            self.paths, times = [self.paths[at] for at in np.argsort(times)], np.sort(times)
        numbers = _numbers_in(self.paths) if times is None else None
        self.frames = np.arange(len(self.paths)) if numbers is None else numbers

        poses = None if str(poses) == NO_POSES else poses or self._own_poses()
        trajectory = Trajectory.read(poses, self._beside(_CALIB)) if poses else None
        listed = self._beside(*_TIMES) if rate is None else None
        self.sources = [*self.paths, *filter(None, [poses, listed, self._beside(_CALIB)])]
        if listed:
            times = (stated := read_times(listed))[self._rows(len(stated), "time", listed)]
        self._poses = None
        if trajectory and times is not None and trajectory.covers(times):
            self._poses = trajectory.at(times)
        elif trajectory:
            rows = self._rows(len(trajectory.poses), "pose", trajectory.path)
            self._poses = trajectory.poses[rows]
            if times is None and trajectory.times is not None:
                times = trajectory.times[rows]
        self._times = self._at_rate(rate) if rate or times is None else times

    def __iter__(self) -> Iterator[TimedScan]:
        for at, (path, time) in enumerate(zip(self.paths, self._times.tolist(), strict=True)):
            pose = None if self._poses is None else self._poses[at]
            yield TimedScan(path.name, time, self._read(path, is_first=not at), pose)

    def _read(self, path: Path, is_first: bool) -> PointCloud:
        source = open_scan(path, self._hints)
        log_assumptions(source.assumptions() if is_first else [])
        return read_all(source)

    def _beside(self, *names: str) -> Path | None:
        """The first of these files that is among the scans, or beside their folder."""
        paths = (place / name for place in (self.folder, self.folder.parent) for name in names)
        return next(filter(Path.is_file, paths), None)

    def _own_poses(self) -> Path | None:
        """`poses.txt` or, for `sequences/08/velodyne` of KITTI's odometry, `poses/08.txt`."""
        sequence = self.folder.parent
        odometry = sequence.parent.parent / "poses" / f"{sequence.name}.txt"
        in_layout = sequence.parent.name == "sequences" and odometry.is_file()
        return self._beside(_POSES) or (odometry if in_layout else None)

    def _rows(self, count: int, noun: str, path: Path) -> np.ndarray:
        """Which of a file's rows each scan has. The file may also list scans that are missing."""
        first, last = self.frames[[0, -1]]
        if count == len(self.paths):
            return np.arange(count)
        amounts = f"{path}: it has {counted(count, noun)} for {counted(len(self.paths), 'scan')}"
        # Elsewhere, spare rows may as well come from a sensor with another rate.
        is_excerpt = count > last and self.folder.parent.parent.name == "sequences"
        if is_excerpt or count in (last + 1, last - first + 1):
            notice("%s, so each scan takes the one that its number gives.", amounts)
            return self.frames - (0 if count > last else first)
        remedy = {"time": "give --rate", "pose": "TUM's poses that span the scans' own times"}[noun]
        raise FormatError(
            f"{amounts}, {self.paths[0].name} to {self.paths[-1].name}. Give one for each scan, "
            f"or {remedy}."
        )

    def _at_rate(self, rate: float | None) -> np.ndarray:
        if rate is None:
            notice(
                "%s: the scans have no times, and are taken to come at %g Hz. If they do not, give "
                "--rate, or add a times.txt.",
                self.folder,
                RATE,
            )
        if dropped := int(np.ptp(self.frames)) + 1 - len(self.frames):
            missing = counted(dropped, "dropped scan")
            notice("%s: the gaps in the files' numbers are taken as %s.", self.folder, missing)
        return self.frames / (rate or RATE)


def _scans_in(given: Path, poses: Path | None) -> list[Path]:
    """The clouds of the commonest format: of a glob, a folder, or the folder's usual subfolder."""
    folders = filter(Path.is_dir, [*(given / name for name in _INNER), given])
    own = poses and poses.resolve()
    for found in map(boxed_clouds, folders) if given.is_dir() else [find_clouds([given])]:
        clouds = (path for path in found if path.name.lower() not in _BESIDE)
        if paths := [path for path in clouds if not own or path.resolve() != own]:
            break
    else:
        inner = sorted(path for path in given.glob("[!.]*") if path.is_dir())
        remedy = f"Name one drive's folder: it has {some_names(inner)}" if inner else "Check it"
        raise FormatError(f"{given}: the folder has no scans ({KNOWN}). {remedy}.")
    if len({path.parent for path in paths}) > 1:
        raise FormatError(f"{given}: it matches scans in several folders. Give those of one drive.")
    ((suffix, _),) = Counter(path.suffix.lower() for path in paths).most_common(1)
    if others := [path for path in paths if path.suffix.lower() != suffix]:
        notice("Reading the %s files, and passing over %s.", suffix, some_names(others))
    return sorted(set(paths) - set(others), key=lambda path: (_parts(path), path))


def _parts(path: Path) -> list[str | int]:
    """A name's text and its numbers in turn, which sort as a person would sort the names."""
    parts = re.split(r"(\d+)", path.stem.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def _numbers_in(paths: Sequence[Path]) -> np.ndarray | None:
    """The number of each scan, if the names differ in one number and in nothing else."""
    names = list(map(_parts, paths))
    if len(set(map(len, names))) > 1:
        return None
    columns = list(zip(*names, strict=True))
    varied = [column for column in columns if len(set(column)) > 1] or columns[-2:-1]
    if len(varied) != 1 or not isinstance(last := varied[0][-1], int) or last > _MOST_FRAMES:
        return None
    return np.array(varied[0]) if len(set(varied[0])) == len(paths) else None
