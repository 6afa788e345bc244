"""ROS 1 and ROS 2 bags as drives. Only opening one needs the extra `bags`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pointmill.addresses import refuse_address
from pointmill.extras import require
from pointmill.formats.drives.ros.files import bag_stem, is_bag
from pointmill.formats.source import ReadOptions

if TYPE_CHECKING:
    from pointmill.formats.drives.ros.recording import BagDrive, Recording

__all__ = ["bag_stem", "describe_bag", "is_bag", "open_bag", "open_recording"]


def open_recording(path: Path) -> "Recording":
    """Open a bag, and list its topics."""
    refuse_address(path)
    require("bags", f"Reading the ROS bag {path}")
    from pointmill.formats.drives.ros.recording import Recording

    return Recording(path)


def open_bag(path: Path, hints: ReadOptions, topic: str | None = None) -> "BagDrive":
    """Open the scans on one topic of a bag, and log where their times and poses come from.

    The topic may be left out if only one has points.
    """
    recording = open_recording(path)
    from pointmill.formats.drives.ros.recording import BagDrive

    drive = BagDrive(recording, hints, topic)
    drive.log_assumptions()
    return drive


def describe_bag(path: Path, hints: ReadOptions) -> dict[str, Any]:
    """What `inspect` says of a bag: all its topics, and the scans on each that has points."""
    recording = open_recording(path)
    from pointmill.formats.drives.ros.description import describe

    return describe(recording, hints)
