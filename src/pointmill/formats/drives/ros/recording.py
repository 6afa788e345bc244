"""A bag's topics, and one topic of points as a drive."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from pointmill.cloud import concatenate_clouds
from pointmill.errors import FormatError
from pointmill.formats.drives.ros.clouds import cloud_of, records_of
from pointmill.formats.drives.ros.files import bag_files, bag_stem
from pointmill.formats.drives.ros.messages import (
    ENCODINGS,
    ODOMETRY,
    POINTS,
    SECOND,
    TRANSFORMS,
    Message,
    Topic,
    frame_of,
    stamp_of,
)
from pointmill.formats.drives.ros.poses import Motion, Poses
from pointmill.formats.drives.ros.stamps import scan_times
from pointmill.formats.drives.ros.storage import FORMATS, BagFile
from pointmill.formats.drives.scan import TimedScan
from pointmill.formats.memory import MemoryReader
from pointmill.formats.protocol import DamageError
from pointmill.formats.source import ReadOptions, Source
from pointmill.progress import counted, log, meter, notice

_RAW_PACKETS = ("VelodyneScan", "PacketMsg", "CustomMsg", "PandarScan", "RslidarScan", "UdpFrame")
_MOST_LISTED = 20


class Recording:
    """The files of a bag as one. `counts` has the number of messages on each topic."""

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, bag_files(path)
        self._parts = list(map(BagFile, self.files))
        self.format = FORMATS[self._parts[0].kind]
        self.counts = sum((part.counts for part in self._parts), Counter[Topic]())
        self.is_cut = any(part.is_cut for part in self._parts)
        if cut := [part.name for part in self._parts if part.is_cut]:
            log.warning(
                "%s: the recording is cut short%s. The %s before the cut can be read.",
                path,
                f" in {', '.join(cut)}" if len(self._parts) > 1 else "",
                counted(self.counts.total(), "message"),
            )

    def topics(self, *types: str) -> list[Topic]:
        """The topics of these types that have messages."""
        return sorted(t for t in self.counts if t.type in types and t.encoding in ENCODINGS)

    def messages(self, topics: Collection[Topic]) -> Iterator[Message]:
        for part in self._parts:
            yield from part.messages(topics)

    def points_topic(self, name: str | None) -> Topic:
        """The topic of points with this name, or the only one."""
        if not (clouds := self.topics(POINTS)):
            others = [f"{t.name} ({t.type.replace('/msg/', '/')})" for t in sorted(self.counts)]
            remedy = "Record the topic that has the lidar's points."
            if any(topic.type.endswith(_RAW_PACKETS) for topic in self.counts):
                remedy = "Play its raw packets through the lidar's driver, and record the points."
            elif self.is_cut:
                remedy = "Copy it again, if there is a whole one."
            held = f"It has {_listed(others)}" if others else "It has no messages at all"
            raise FormatError(f"{self.path}: the bag has no PointCloud2 messages. {held}. {remedy}")
        chosen = [t for t in clouds if name is None or t.name.strip("/") == name.strip("/")]
        if len(chosen) == 1:
            return chosen[0]
        cause = f"has no points on {name}" if name else "has several topics of points"
        choices = [f"{topic.name} ({counted(self.counts[topic], 'scan')})" for topic in clouds]
        raise FormatError(f"{self.path}: the bag {cause}. Give --topic one of: {_listed(choices)}.")


class BagDrive:
    """The scans on one topic of a bag. It can be iterated more than once.

    Opening it takes one pass for the times and poses, since a transform may be recorded long after
    the scan that needs it. No points are kept.
    """

    count: int | None

    def __init__(self, recording: Recording, hints: ReadOptions, topic: str | None) -> None:
        self.recording, self.path, self._hints = recording, recording.path, hints
        self.topic = recording.points_topic(topic)
        self._damaged: dict[int, str] = {}  # the cause, by the number of the message
        motion, stamps, recorded, frames = self._survey()
        self._frames, self.times = frames, scan_times(stamps, recorded)
        self.count = len(frames)
        poses = motion.poses(frames, self.times, recorded)
        self.poses = poses if isinstance(poses, Poses) else None
        self._no_poses = None if self.poses else poses

    def __iter__(self) -> Iterator[TimedScan]:
        return map(self.upright, self.stored())

    def stored(self) -> Iterator[TimedScan]:
        """The scans in the bag's own units and axes."""
        messages = enumerate(self.recording.messages([self.topic]))
        whole = (message for number, message in messages if number not in self._damaged)
        for number, message in enumerate(whole):
            stamp, poses = int(self.times.values[number]), self.poses
            yield TimedScan(
                f"{self.path} (scan {number})",
                stamp / SECOND,
                cloud_of(message.decoded()),
                poses.matrices[number].copy() if poses else None,
                frame=str(self._frames[number]) or TimedScan.frame,
                world=poses.world if poses else TimedScan.world,
                stamp=stamp,
            )

    @cached_property
    def stem(self) -> str:
        """A name for results, which has the topic in it if the bag has several of points."""
        is_alone = len(self.recording.topics(POINTS)) == 1
        topic = "" if is_alone else re.sub(r"\W", "_", f"/{self.topic.name.lstrip('/')}")
        return bag_stem(self.path) + topic

    def scan_stem(self, stamp: int) -> str:
        """A name for the results of the scan with this stamp. Such names sort by time."""
        return f"{self.stem}_{stamp // SECOND:010}.{stamp % SECOND:09}"

    def log_assumptions(self) -> None:
        """Say where the times and the poses come from."""
        path, times, poses = self.path, self.times, self.poses
        if self._damaged:
            cause = next(iter(self._damaged.values()))
            count = counted(len(self._damaged), "damaged message")
            log.warning("%s: passing over %s of points. In the first, %s.", path, count, cause)
        if times.mended:
            log.warning(
                "%s: the stamp is zero, repeated or out of order in %s of %s, so %s.",
                path,
                f"{times.mended:,}",
                counted(len(times.values), "scan"),
                "all are timed by the recorder's clock"
                if times.are_recorded
                else "the recorder's clock places those among the others",
            )
        if poses is None:
            notice("%s: the scans have no poses, since %s.", path, self._no_poses)
            return
        frames = f"from {self._frames[0]} to {poses.world}"
        notice("%s: the poses come from %s, %s.", path, poses.source, frames)
        if poses.by_recorder and not times.are_recorded:
            log.warning(
                "%s: the scans and %s are not stamped by one steady clock. They are matched by "
                "when they were recorded, so the poses may lag.",
                path,
                poses.source,
            )
        if poses.guessed:
            log.warning(
                "%s: %s has nothing within a second of %s, so positions and velocities in the "
                "world are a guess there.",
                path,
                poses.source,
                counted(poses.guessed, "scan"),
            )

    def _survey(self) -> tuple[Motion, np.ndarray, np.ndarray, np.ndarray]:
        """The bag's motion, and the stamp, time of recording and frame of each whole scan."""
        motion, scans = Motion(), list[tuple[int, int, str]]()
        topics = {self.topic, *self.recording.topics(TRANSFORMS, ODOMETRY)}
        with meter("Reading times and poses", self.recording.counts[self.topic], "scans") as bar:
            for message in self.recording.messages(topics):
                if message.topic != self.topic:
                    motion.add(message)
                    continue
                try:
                    if (content := message.decoded()) is None:
                        raise DamageError("its bytes are no PointCloud2")
                    records_of(content)
                    scans.append((stamp_of(content), message.recorded, frame_of(content)))
                except DamageError as error:
                    self._damaged[len(scans) + len(self._damaged)] = str(error)
                bar.advance(1)
        if not scans:
            cause = next(iter(self._damaged.values()), "there is none")
            raise FormatError(
                f"{self.path}: no message on {self.topic.name} can be read as points. In the "
                f"first, {cause}. Choose another --topic, or record it again."
            )
        stamps, recorded, frames = map(np.array, zip(*scans, strict=True))
        return motion, stamps, recorded, frames

    def upright(self, scan: TimedScan) -> TimedScan:
        """The scan in metres with z up. Transforms are in metres already, as ROS requires."""
        source = Source(MemoryReader(scan.cloud, scan.name), self._hints)
        scan = replace(scan, cloud=concatenate_clouds(source.chunks((), 1)))
        if source.up == "z":
            return scan
        axes = np.eye(4)
        axes[:3, :3] = np.sign(source.to_metres(np.eye(3)))
        pose = None if scan.pose is None else scan.pose @ axes
        return replace(scan, pose=pose, frame=f"{scan.frame}_upright")


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more
