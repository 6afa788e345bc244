"""The topics that a scan and its boxes are written to."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from pointmill.boxes import NO_TRACK, Boxes, transformed
from pointmill.cloud import PointCloud
from pointmill.formats.drives.ros.clouds import cloud_message
from pointmill.formats.drives.ros.markers import detection_message, marker_message
from pointmill.formats.drives.ros.messages import TRANSFORMS, new, new_header
from pointmill.formats.drives.scan import TimedScan

_MIRROR = np.diag([1.0, -1, 1, 1])


def messages_of(
    scan: TimedScan, stamp: int, boxes: Boxes | None, colours: np.ndarray | None
) -> Iterator[tuple[str, Any]]:
    """Each message with its topic. The transform comes first, since the others need it."""
    if scan.pose is not None and np.linalg.det(scan.pose) < 0:
        scan, boxes = _mirrored(scan, scan.pose, boxes)
    header = new_header(stamp, scan.frame)
    if scan.pose is not None and scan.world != scan.frame:
        shift = new("geometry_msgs/Vector3", *scan.pose[:3, 3])
        turn = new("geometry_msgs/Quaternion", *Rotation.from_matrix(scan.pose[:3, :3]).as_quat())
        link = (
            new_header(stamp, scan.world),
            scan.frame,
            new("geometry_msgs/Transform", shift, turn),
        )
        yield "/tf", new(TRANSFORMS, [new("geometry_msgs/TransformStamped", *link)])
    yield "/pointmill/points", cloud_message(header, scan.cloud, colours)
    if boxes is not None:
        yield "/pointmill/markers", marker_message(header, boxes, scan.pose)
        yield "/pointmill/detections", detection_message(header, boxes)


def _mirrored(
    scan: TimedScan, pose: np.ndarray, boxes: Boxes | None
) -> tuple[TimedScan, Boxes | None]:
    """The same scene in a right-handed frame. `--up -z` gives a left-handed one, unlike ROS's."""
    cloud = PointCloud(transformed(scan.cloud.xyz, _MIRROR), scan.cloud.fields)
    if boxes is not None:
        in_world, moved = (boxes.track_ids != NO_TRACK)[:, None], boxes.moved(_MIRROR)
        boxes = replace(moved, velocities=np.where(in_world, boxes.velocities, moved.velocities))
    return replace(scan, cloud=cloud, pose=pose @ _MIRROR), boxes
