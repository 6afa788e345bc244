"""Choosing where the poses of a bag's scans come from. Either every scan has one, or none has."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pointmill.formats.drives.ros.messages import ODOMETRY, Message, frame_of, stamp_of
from pointmill.formats.drives.ros.stamps import Times
from pointmill.formats.drives.ros.transforms import FrameTree, Link, Route, follow

_LEAST_KNOWN = 0.8  # of the scans, which must be in reach of recorded transforms
_SMOOTH = re.compile(r"(^|[/_])odom(etry)?(_combined|_frame)?$", re.IGNORECASE)
_FIXED = re.compile(r"(^|[/_])(map|world)$", re.IGNORECASE)
_ON_VEHICLE = re.compile(r"(^|/)base(_link|_footprint)?$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Poses:
    """The pose of each scan, with what to tell the user about them."""

    matrices: np.ndarray  # N x 4 x 4, from the sensor to the world
    world: str  # its frame
    source: str  # a topic
    guessed: int  # how many scans are out of reach of the recorded transforms
    by_recorder: bool  # whether scans and transforms had to be matched by the recorder's clock


class Motion:
    """Collects a bag's transforms and odometry, and gives poses from the best of them."""

    def __init__(self) -> None:
        self._tree = FrameTree()
        self._odometry: dict[tuple[str, str, str], Link] = {}

    def add(self, message: Message) -> None:
        if (content := message.decoded()) is None:
            return
        topic, recorded = message.topic.name, message.recorded
        if message.topic.type != ODOMETRY:
            self._tree.add(content.transforms, recorded, topic.endswith("tf_static"))
            return
        child, parent = content.child_frame_id.lstrip("/") or "base_link", frame_of(content)
        if (topic, child, parent) not in self._odometry:
            self._odometry[topic, child, parent] = Link(child, parent or "odom")
        pose, link = content.pose.pose, self._odometry[topic, child, parent]
        link.add(stamp_of(content), recorded, pose.position, pose.orientation)

    def poses(self, frames: np.ndarray, times: Times, recorded: np.ndarray) -> Poses | str:
        """The poses of scans that are in these frames, or else the reason why there are none."""
        names = list(dict.fromkeys(frames.tolist()))
        reason = f"no /tf or odometry leads from its frame {names[0]!r} to a fixed one"
        if unjoined := [link.child for link in self._odometry.values()]:
            reason = f"no transform joins its frame {names[0]!r} to odometry's {unjoined[0]!r}"
        for source, route in self._routes(names[0]):
            mounts = [self._tree.route(name, names[0]) for name in names]
            if None in mounts:
                return f"no transforms join the frames of its scans, {', '.join(names)}"
            stamps_fail = times.are_recorded or any(link.goes_back for link, _ in route)
            for by_recorder in (True,) if stamps_fail else (False, True):
                matrices, is_known = np.empty((len(frames), 4, 4)), np.empty(len(frames), bool)
                for name, mount in zip(names, mounts, strict=True):
                    own, clock = frames == name, recorded if by_recorder else times.values
                    whole = [*(mount or ()), *route]
                    matrices[own], is_known[own] = follow(whole, clock[own], by_recorder)
                if is_known.mean() >= _LEAST_KNOWN:
                    guessed = int((~is_known).sum())
                    return Poses(matrices, route[-1][0].parent, source, guessed, by_recorder)
            reason = f"{source} covers only {is_known.sum():,} of its {len(frames):,} scans"
        return reason

    def _routes(self, sensor: str) -> Iterator[tuple[str, Route]]:
        """The routes from the sensor to a fixed frame, with their topics, the best first."""
        links = self._tree.ancestors(sensor)
        routes = [[(link, False) for link in links[: n + 1]] for n in range(len(links))]
        named = [r for kind in (_SMOOTH, _FIXED) for r in routes if kind.search(r[-1][0].parent)]
        root = [route for route in routes[-1:] if not _ON_VEHICLE.search(links[-1].parent)]
        yield from (("/tf", r) for r in named + root if any(link.moves for link, _ in r))
        for (topic, _, _), link in sorted(
            self._odometry.items(), key=lambda item: (not _SMOOTH.search(item[1].parent), item[0])
        ):
            if len(link) and (mount := self._tree.route(sensor, link.child)) is not None:
                yield topic, [*mount, (link, False)]
        yield from (("/tf", r) for r in named if not any(link.moves for link, _ in r))
