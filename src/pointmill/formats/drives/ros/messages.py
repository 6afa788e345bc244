"""The standard ROS messages that pointmill reads and writes.

Their definitions are built in, so a bag need not embed any.
"""

from functools import cache
from typing import Any, NamedTuple

from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

POINTS = "sensor_msgs/msg/PointCloud2"
TRANSFORMS = "tf2_msgs/msg/TFMessage"
ODOMETRY = "nav_msgs/msg/Odometry"
MARKERS = "visualization_msgs/msg/MarkerArray"
DETECTIONS = "vision_msgs/msg/Detection3DArray"

SECOND = 10**9  # in nanoseconds, the unit of all times here
ENCODINGS = ("ros1", "cdr")

_ADDED = {
    "ros1": {TRANSFORMS: "geometry_msgs/TransformStamped[] transforms"},
    "cdr": {  # as in vision_msgs 4, which ROS 2 has had since Humble
        "vision_msgs/msg/ObjectHypothesis": "string class_id\nfloat64 score",
        "vision_msgs/msg/ObjectHypothesisWithPose": (
            "vision_msgs/ObjectHypothesis hypothesis\ngeometry_msgs/PoseWithCovariance pose"
        ),
        "vision_msgs/msg/BoundingBox3D": "geometry_msgs/Pose center\ngeometry_msgs/Vector3 size",
        "vision_msgs/msg/Detection3D": (
            "std_msgs/Header header\nvision_msgs/ObjectHypothesisWithPose[] results\n"
            "vision_msgs/BoundingBox3D bbox\nstring id"
        ),
        DETECTIONS: "std_msgs/Header header\nvision_msgs/Detection3D[] detections",
    },
}


class Topic(NamedTuple):
    name: str
    type: str  # as ROS 2 spells it
    encoding: str

    @classmethod
    def of(cls, name: str, spelling: str, encoding: str) -> "Topic":
        if spelling.count("/") == 1:
            spelling = spelling.replace("/", "/msg/")
        return cls(name, TRANSFORMS if spelling == "tf/msg/tfMessage" else spelling, encoding)


class Message(NamedTuple):
    topic: Topic
    recorded: int  # when the recorder received it
    data: bytes

    def decoded(self) -> Any:
        """The message as an object, or None if its bytes are not of its type."""
        store = typestore(self.topic.encoding)
        decode = store.deserialize_ros1 if self.topic.encoding == "ros1" else store.deserialize_cdr
        try:
            return decode(self.data, self.topic.type)
        except Exception:  # the generated decoders fail in whatever way the bytes lead to
            return None


@cache
def typestore(encoding: str = "cdr") -> Typestore:
    store = get_typestore(Stores.ROS1_NOETIC if encoding == "ros1" else Stores.ROS2_HUMBLE)
    for name, text in _ADDED[encoding].items():
        store.register(get_types_from_msg(text, name))
    return store


def new(kind: str, /, *values: Any, **named: Any) -> Any:
    """Make a ROS 2 message of a type such as `std_msgs/Header`."""
    return typestore().types[Topic.of("", kind, "").type](*values, **named)


def new_header(stamp: int, frame: str) -> Any:
    return new("std_msgs/Header", new("builtin_interfaces/Time", *divmod(stamp, SECOND)), frame)


def stamp_of(message: Any) -> int:
    return int(message.header.stamp.sec * SECOND + message.header.stamp.nanosec)


def frame_of(message: Any) -> str:
    """The frame of a message. ROS 1 allowed a leading slash, which means nothing."""
    return str(message.header.frame_id.lstrip("/"))
