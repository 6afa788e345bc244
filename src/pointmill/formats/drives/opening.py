"""Opening a drive of any kind."""

import glob
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pointmill.addresses import refuse_address
from pointmill.errors import ConfigError, FormatError, InputError, reading_path
from pointmill.formats.boxes.nuscenes import tables_in
from pointmill.formats.drives.bag import is_bag, open_bag
from pointmill.formats.drives.folder import FolderDrive
from pointmill.formats.drives.poses import NO_POSES, Trajectory
from pointmill.formats.drives.scan import Drive, TimedScan
from pointmill.formats.drives.scene import SceneDrive
from pointmill.formats.source import ReadOptions
from pointmill.progress import counted, notice

if TYPE_CHECKING:
    from pointmill.formats.drives.ros.recording import BagDrive


def open_drive(
    path: Path,
    hints: ReadOptions,
    *,
    topic: str | None = None,
    poses: Path | None = None,
    rate: float | None = None,
    scene: str | None = None,
) -> Drive:
    """Open a bag, a folder of scans, or a `scene` of a dataset in nuScenes' layout.

    `topic` is for a bag, and `rate` for a folder. `poses` is a file that takes the place of the
    drive's own, or `none`.
    """
    refuse_address(path)
    with reading_path(path):
        is_glob = glob.escape(str(path)) != str(path) and not path.exists()
        if not is_glob:
            path.stat()
    if path.is_dir() and (tables := tables_in(path)):
        if topic or poses or rate:
            raise ConfigError(f"{path} has its own tables. Leave out --topic, --poses and --rate.")
        return SceneDrive(tables, scene, hints)
    if scene is not None:
        raise ConfigError(f"{path} is not in nuScenes' layout. Leave out --scene.")
    if not is_glob and is_bag(path):
        if rate is not None:
            raise ConfigError(f"{path} is a bag, whose scans have their times. Leave out --rate.")
        bag = open_bag(path, hints, topic)
        return _Reposed(bag, poses) if poses else bag
    if not (is_glob or path.is_dir()):
        raise InputError(f"{path}: it is not a drive. Give a bag, or a folder of scans.")
    if topic is not None:
        raise ConfigError(f"{path} is not a bag, so it has no topics. Leave out --topic.")
    return FolderDrive(path, hints, poses, rate)


class _Reposed:
    """A bag with the poses of a file, such as an odometry's, or with none."""

    def __init__(self, bag: "BagDrive", path: Path) -> None:
        self._bag, self.count, self._poses = bag, bag.count, None
        notice("%s: --poses takes the place of any poses that it has.", bag.path)
        if str(path) == NO_POSES:
            return
        trajectory, times = Trajectory.read(path), bag.times.values / 1e9
        self._poses = trajectory.at(times) if trajectory.covers(times) else trajectory.poses
        if len(self._poses) != len(times):
            raise FormatError(
                f"{path}: it has {counted(len(self._poses), 'pose')} for "
                f"{counted(len(times), 'scan')}. Give one for each scan, or TUM's poses that span "
                f"the scans' own times, {times[0]:.2f} to {times[-1]:.2f} s."
            )

    def __iter__(self) -> Iterator[TimedScan]:
        for at, scan in enumerate(self._bag):
            yield replace(scan, pose=None if self._poses is None else self._poses[at])
