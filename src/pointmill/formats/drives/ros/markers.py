"""Boxes as ROS messages: markers for people, and detections for programs."""

import colorsys
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pointmill.boxes import Box, Boxes
from pointmill.formats.drives.ros.messages import DETECTIONS, MARKERS, new

_ARROW, _CUBE, _TEXT = 0, 1, 9
_ADD, _DELETE_ALL = 0, 3
_HUE_STEP = (math.sqrt(5) - 1) / 2  # which keeps the colours of successive tracks far apart
_BOX_OPACITY, _TEXT_HEIGHT = 0.4, 0.6
_ARROW_SIZES = (0.15, 0.4, 0.0)  # of the shaft and the head across; 0 leaves the head's length open
_LEAST_SPEED = 0.2  # m/s, below which an arrow would be all head


def marker_message(header: Any, boxes: Boxes, pose: np.ndarray | None) -> Any:
    """A box, a label and an arrow for each object, after a marker that clears the last scan's."""
    markers = [_marker(header, "", 0, action=_DELETE_ALL)]
    for number, box in enumerate(boxes):
        markers += _markers_of(header, number, box, pose)
    return new(MARKERS, markers)


def detection_message(header: Any, boxes: Boxes) -> Any:
    detections = []
    for box in boxes:
        centre = _pose(box.center, box.yaw)
        result = new(
            "vision_msgs/ObjectHypothesisWithPose",
            new("vision_msgs/ObjectHypothesis", box.class_name, box.score),
            new("geometry_msgs/PoseWithCovariance", centre, np.zeros(36)),
        )
        bounds = new("vision_msgs/BoundingBox3D", centre, new("geometry_msgs/Vector3", *box.size))
        track = "" if box.track_id is None else str(box.track_id)
        detections.append(new("vision_msgs/Detection3D", header, [result], bounds, track))
    return new(DETECTIONS, header, detections)


def _markers_of(header: Any, number: int, box: Box, pose: np.ndarray | None) -> Iterator[Any]:
    is_tracked = box.track_id is not None
    key = zlib.crc32(box.class_name.encode()) if box.track_id is None else box.track_id
    colour = colorsys.hsv_to_rgb(key * _HUE_STEP % 1, 0.8, 1.0)
    place = _pose(box.center, box.yaw)
    yield _marker(header, "boxes", number, _CUBE, place, box.size, (*colour, _BOX_OPACITY))
    x, y, z = box.center
    above = _pose((x, y, z + box.size[2] / 2 + _TEXT_HEIGHT))
    text = f"{box.class_name} {box.track_id if is_tracked else format(box.score, '.2f')}"
    yield _marker(header, "labels", number, _TEXT, above, [_TEXT_HEIGHT] * 3, text=text)
    if box.velocity is not None and math.hypot(*box.velocity) >= _LEAST_SPEED:
        step = np.array([*box.velocity, 0])  # the way that it goes in a second
        if is_tracked and pose is not None:
            step = step @ pose[:3, :3]  # from the world's axes to the sensor's
        ends = [box.center, step + box.center]
        yield _marker(header, "velocities", number, _ARROW, None, _ARROW_SIZES, (*colour, 1), ends)


def _pose(position: Sequence[float] = (0, 0, 0), yaw: float = 0) -> Any:
    turn = new("geometry_msgs/Quaternion", 0, 0, math.sin(yaw / 2), math.cos(yaw / 2))
    return new("geometry_msgs/Pose", new("geometry_msgs/Point", *position), turn)


def _marker(
    header: Any,
    namespace: str,
    number: int,
    shape: int = _CUBE,
    pose: Any = None,
    size: Sequence[float] = (1, 1, 1),
    colour: Sequence[float] = (1, 1, 1, 1),
    points: Sequence[Any] = (),
    text: str = "",
    action: int = _ADD,
) -> Any:
    nothing = np.empty(0, np.uint8)
    return new(
        "visualization_msgs/Marker",
        header,
        ns=namespace,
        id=number,
        type=shape,
        action=action,
        pose=pose or _pose(),
        scale=new("geometry_msgs/Vector3", *size),
        color=new("std_msgs/ColorRGBA", *colour),
        lifetime=new("builtin_interfaces/Duration", 0, 0),
        frame_locked=False,
        points=[new("geometry_msgs/Point", *point) for point in points],
        colors=[],
        texture_resource="",
        texture=new("sensor_msgs/CompressedImage", header, "", nothing),
        uv_coordinates=[],
        text=text,
        mesh_resource="",
        mesh_file=new("visualization_msgs/MeshFile", "", nothing),
        mesh_use_embedded_materials=False,
    )
