"""Opening a drive of any kind."""

from pathlib import Path

from pointmill.errors import ConfigError, InputError, reading_path
from pointmill.formats.drives.folder import FolderDrive
from pointmill.formats.drives.scan import Drive
from pointmill.formats.source import ReadOptions


def open_drive(
    path: Path,
    hints: ReadOptions,
    *,
    topic: str | None = None,
    poses: Path | None = None,
    rate: float | None = None,
) -> Drive:
    """Open a bag or a folder of scans. `topic` is for a bag; `poses` and `rate` for a folder."""
    with reading_path(path):
        path.stat()
    if not path.is_dir():
        raise InputError(f"{path}: it is not a drive. Give a bag, or a folder of scans.")
    if topic is not None:
        raise ConfigError(f"{path} is not a bag, so it has no topics. Leave out --topic.")
    return FolderDrive(path, hints, poses, rate)
