"""The tracked boxes of a drive, and what the page draws of them: edges, arrows and trails."""

import math
from bisect import bisect_left
from typing import Any

import numpy as np

from pointmill.boxes import NO_TRACK, transformed
from pointmill.formats.drives.tracks import TrackedScan
from pointmill.progress import printable
from pointmill.spill import Spill
from pointmill.viewer.overlays import box_lines
from pointmill.visualization.colours import css, distinct_colour

_TRAIL, _ARROW = 2.0, 1.0  # seconds
_LEAST_SPEED = 0.5  # m/s; a slower box gets no arrow, since its direction is mostly noise
_BOX = np.dtype(
    [
        ("values", "f8", 7),
        ("class", "i8"),
        ("score", "f8"),
        ("track", "i8"),
        ("speed", "f8"),
        ("velocity", "f8", 3),  # in the sensor's axes
        ("base", "f8", 3),  # the middle of its underside, in the world
    ]
)


class TrackStore:
    """The boxes of each scan so far, in a scratch file. With no poses, the sensor is the world."""

    def __init__(self) -> None:
        self._spill = Spill(f"V{_BOX.itemsize}")
        self._starts, self._times, self._poses = [0], list[float](), list[np.ndarray]()
        self._classes: dict[str, int] = {}

    @property
    def classes(self) -> list[str]:
        """Their names, in the order of their first boxes."""
        return list(map(printable, self._classes))

    def add(self, line: TrackedScan, scan_pose: np.ndarray | None) -> None:
        """Add the next scan's boxes. The scan's own pose serves the trails if the line has none."""
        boxes, rows = line.boxes, np.zeros(len(line.boxes), _BOX)
        pose = next(own for own in (line.pose, scan_pose, np.eye(4)) if own is not None)
        rows["values"], rows["score"], rows["track"] = boxes.values, boxes.scores, boxes.track_ids
        rows["class"] = [self._classes.setdefault(n, len(self._classes)) for n in boxes.names]
        rows["speed"], rows["velocity"][:, :2] = np.hypot(*boxes.velocities.T), boxes.velocities
        if line.pose is not None:
            rows["velocity"][boxes.track_ids != NO_TRACK] @= line.pose[:3, :3]
        rows["base"] = transformed(boxes.values[:, :3] - boxes.values[:, 3:6] * [0, 0, 0.5], pose)
        self._spill.append(rows.view(f"V{_BOX.itemsize}"))
        self._starts.append(len(self._spill))
        self._times.append(line.time)
        self._poses.append(pose)

    def describe(self, index: int) -> list[dict[str, Any]]:
        """The boxes of one scan, with every position in its sensor's frame."""
        first = bisect_left(self._times, self._times[index] - _TRAIL, hi=index)
        start, own, end = (self._starts[at] for at in (first, index, index + 1))
        recent, pose = self._spill.read(start, end - start).view(_BOX), self._poses[index]
        places = ((recent["base"] - pose[:3, 3]) @ pose[:3, :3]).round(3)
        rows, names = recent[own - start :], self.classes
        described = []
        for row, lines in zip(rows, box_lines(rows["values"]).round(3).tolist(), strict=True):
            track, kind, speed = int(row["track"]), int(row["class"]), float(row["speed"])
            is_tracked = track != NO_TRACK
            label = f"{names[kind]} #{track}" if is_tracked else names[kind]
            described.append(
                {
                    "class": kind,
                    "score": float(row["score"]),
                    "label": label if math.isnan(speed) else f"{label}, {speed:.1f} m/s",
                    "colour": css(distinct_colour(track if is_tracked else kind)),
                    "lines": lines,
                    "arrow": _arrow(row["values"][:3], row["velocity"], speed),
                    "trail": places[is_tracked & (recent["track"] == track)].tolist(),
                }
            )
        return described

    def close(self) -> None:
        self._spill.close()


def _arrow(centre: np.ndarray, velocity: np.ndarray, speed: float) -> list[Any]:
    """A shaft to where the centre will be in a second, and a level head. Each is a path."""
    if not speed >= _LEAST_SPEED:  # it may be NaN
        return []
    tip, back = centre + _ARROW * velocity, -velocity * min(0.8 / speed, 0.4 * _ARROW)
    side = np.array([-back[1], back[0], 0]) / 2
    paths = [centre, tip], [tip + back + side, tip, tip + back - side]
    return [np.round(path, 3).tolist() for path in paths]
