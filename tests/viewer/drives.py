"""A small drive whose every position is known: the sensor turns as it passes two cars."""

import json

import numpy as np

from pointmill import PointCloud
from pointmill.boxes import pose_matrix
from pointmill.formats.drives.scan import TimedScan

PARKED, MOVING = 0, 1  # their tracks
VELOCITY = np.array([3.0, 4.0, 0.0])


def pose_at(time):
    half = (1 + 0.2 * time) / 2
    return pose_matrix([500 + 2 * time, 900, 0], [np.cos(half), 0, 0, np.sin(half)])


def seen_from(time, place):
    """A place in the world, in the sensor's frame."""
    return (np.linalg.inv(pose_at(time)) @ [*place, 1])[:3]


def moving_at(time):
    return np.array([498, 890, -1]) + time * VELOCITY


def scan_of(number):
    """It has 200 points more than its number."""
    xyz = np.random.default_rng(number).uniform([-15, -15, -2], [15, 15, -1.8], (200 + number, 3))
    cloud = PointCloud(xyz, {"intensity": np.linspace(0, 1, len(xyz), dtype=np.float32)})
    return TimedScan(f"{number:06}.bin", number / 10, cloud, pose_at(number / 10))


def line_of(number):
    time = number / 10
    boxes = [
        {"class_name": "car", "score": 0.9, "velocity": [0, 0], "track_id": PARKED},
        {"class_name": "<b>van</b>", "score": 0.4, "velocity": [3, 4], "track_id": MOVING},
    ]
    for box, place in zip(boxes, ([506, 905, -1], moving_at(time)), strict=True):
        box |= {"center": seen_from(time, place).tolist(), "size": [4, 2, 2], "yaw": -0.2 * time}
    return {
        "time": time,
        "scan": f"{number:06}.bin",
        "pose": pose_at(time).tolist(),
        "boxes": boxes,
    }


def write_tracks(path, lines):
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


def write_drive(folder, count):
    folder.mkdir()
    scans = list(map(scan_of, range(count)))
    for scan in scans:
        rows = np.column_stack([scan.cloud.xyz, scan.cloud.fields["intensity"]])
        rows.astype(np.float32).tofile(folder / scan.name)
    np.savetxt(folder / "times.txt", [scan.time for scan in scans])
    np.savetxt(folder / "poses.txt", [scan.pose[:3].ravel() for scan in scans])
    return folder
