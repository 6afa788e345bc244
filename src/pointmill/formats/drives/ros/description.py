"""What `inspect` says of a bag."""

from typing import Any

import numpy as np

from pointmill.errors import FormatError
from pointmill.formats.drives.ros.messages import POINTS, SECOND
from pointmill.formats.drives.ros.recording import BagDrive, Recording
from pointmill.formats.source import ReadOptions


def describe(recording: Recording, hints: ReadOptions) -> dict[str, Any]:
    topics = {
        topic.name: {"type": topic.type, "messages": count}
        for topic, count in sorted(recording.counts.items())
    }
    for topic in recording.topics(POINTS):
        try:
            topics[topic.name] |= _scans(BagDrive(recording, hints, topic.name))
        except FormatError as error:
            topics[topic.name]["error"] = str(error)
    return {
        "kind": "bag",
        "format": recording.format,
        "files": len(recording.files),
        "cut_short": recording.is_cut,
        "topics": topics,
    }


def _scans(drive: BagDrive) -> dict[str, Any]:
    drive.log_assumptions()
    first, times, poses = next(drive.stored()), drive.times.values, drive.poses
    return {
        "scans": drive.count,
        "start": first.time,
        "seconds": float(times[-1] - times[0]) / SECOND,
        "rate": SECOND / float(np.median(np.diff(times))) if len(times) > 1 else None,
        "frame": first.frame,
        "points": len(first.cloud),
        "fields": list(first.cloud.fields),
        "poses": poses and poses.source,
        "world": poses and poses.world,
    }
