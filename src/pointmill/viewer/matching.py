"""Pairing a drive's scans with the lines of a file of tracks, which must be that drive's."""

from collections.abc import Generator
from contextlib import closing, suppress
from itertools import zip_longest
from pathlib import Path

import numpy as np

from pointmill.decoding import open_text
from pointmill.errors import FormatError, reading_path
from pointmill.formats.drives.scan import Drive, TimedScan
from pointmill.formats.drives.tracks import WRITERS, TrackedScan, read_tracks
from pointmill.progress import counted

# Other programs may round what they write.
_TIME_TOLERANCE = 1e-3  # seconds
_POSE_TOLERANCE = 1e-2  # metres, or radians


class MismatchError(FormatError):
    """Tracks that are not those of the drive, so that none of their boxes can be trusted."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path} does not fit this drive: {cause}. Give the drive's own tracks, with a line "
            "for each scan, and any --topic, --poses or --rate that `track` was given."
        )


def matched(drive: Drive, path: Path | None) -> Generator[tuple[TimedScan, TrackedScan | None]]:
    """Each scan with its line, if there is a file. A pair is checked before it is given."""
    if path is None:
        yield from ((scan, None) for scan in drive)
        return
    if path.suffix.lower() in WRITERS.keys() - {".jsonl"}:
        raise FormatError(f"{path}: the viewer reads tracks as JSON lines. Track into a .jsonl.")
    if drive.count is not None and (lines := _count_lines(path)) not in (None, drive.count):
        next(read_tracks(path), None)  # a file of another kind has a better message
        amounts = counted(lines or 0, "line"), counted(drive.count, "scan")
        raise MismatchError(path, "it has {} for {}".format(*amounts))
    with closing(line for line in read_tracks(path)) as tracks:
        for scan, line in zip_longest(drive, tracks):
            if scan is None or line is None:
                cause = f"it ends before {scan.name}" if scan else "it goes on after the last scan"
                raise MismatchError(path, cause)
            if difference := _difference(scan, line):
                raise MismatchError(path, f"the line in the place of {scan.name} {difference}")
            yield scan, line


def _count_lines(path: Path) -> int | None:
    """Those that are not blank. It is far quicker than parsing them."""
    with reading_path(path), path.open("rb") as stream, suppress(UnicodeError):
        return sum(1 for text in open_text(stream) if text.strip())
    return None


def _difference(scan: TimedScan, line: TrackedScan) -> str | None:
    # A bag's scans are named after its path, which changes with the working directory.
    has_name = scan.stamp is None and line.name is not None
    if has_name and _bare(scan.name) != _bare(str(line.name)):
        return f"is for {line.name}"
    if abs(line.time - scan.time) > _TIME_TOLERANCE:
        return f"has the time {line.time:.3f} s, and the scan has {scan.time:.3f} s"
    if line.points not in (None, len(scan.cloud)):
        return f"is for a scan of {line.points:,} points, and this one has {len(scan.cloud):,}"
    if line.pose is None or scan.pose is None:
        return None
    return "has another pose" if np.abs(line.pose - scan.pose).max() > _POSE_TOLERANCE else None


def _bare(name: str) -> str:
    """A scan's name without its folders and suffix, which a copy or a conversion changes."""
    last = name.replace("\\", "/").rpartition("/")[2]
    stem, dot, suffix = last.rpartition(".")
    return stem if dot and not suffix.isdigit() else last
