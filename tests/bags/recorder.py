"""Writes ROS bags for tests, with rosbags alone and none of pointmill's own encoders."""

from functools import cache

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

START = 1_700_000_000 * 10**9  # nanoseconds; the times below are in seconds after it
ZERO = -START / 1e9  # a stamp that was never set
TYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}


@cache
def store_for(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    if is_ros1:
        text = "geometry_msgs/TransformStamped[] transforms"
        store.register(get_types_from_msg(text, "tf2_msgs/msg/TFMessage"))
    return store


def pose(x=0.0, y=0.0, z=0.0, yaw=0.0, roll=0.0):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_euler("xz", [roll, yaw]).as_matrix(), (x, y, z)
    return matrix


def records(xyz, **fields):
    """Packed records, with float32 coordinates."""
    columns = dict(zip("xyz", np.asarray(xyz, np.float32).T, strict=True)) | fields
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


class Recorder:
    """Writes a ROS 1 bag if the path ends in `.bag`, and otherwise the folder of a ROS 2 bag.

    `compression` is `bz2` or `lz4` for the first; `file`, `message` or `storage` for the second.
    """

    def __init__(self, path, storage="mcap", compression=None):
        self.is_ros1 = path.suffix == ".bag"
        self._store, self._connections = store_for(self.is_ros1), {}
        if self.is_ros1:
            self.writer = rosbag1.Writer(path)
            if compression:
                self.writer.set_compression(rosbag1.Writer.CompressionFormat[compression.upper()])
        else:
            plugin = rosbag2.StoragePlugin["MCAP" if storage == "mcap" else "SQLITE3"]
            self.writer = rosbag2.Writer(path, version=8, storage_plugin=plugin)
            if compression:
                mode = rosbag2.CompressionMode[compression.upper()]
                self.writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)

    def __enter__(self):
        self.writer.open()
        return self

    def __exit__(self, *error):
        self.writer.close()

    def new(self, kind, *values, **named):
        return self._store.types[kind.replace("/", "/msg/")](*values, **named)

    def header(self, time, frame):
        stamp = self.new("builtin_interfaces/Time", *divmod(START + round(time * 1e9), 10**9))
        return self.new("std_msgs/Header", *[0] * self.is_ros1, stamp, frame)

    def write(self, topic, message, time, data=None):
        kind, store = message.__msgtype__, self._store
        if topic not in self._connections:
            self._connections[topic] = self.writer.add_connection(topic, kind, typestore=store)
        encode = store.serialize_ros1 if self.is_ros1 else store.serialize_cdr
        data = data or encode(message, kind)
        self.writer.write(self._connections[topic], START + round(time * 1e9), data)

    def points(self, time, points, topic="/points", frame="lidar", recorded=None, **changes):
        """Add a structured array, of one or two dimensions. `changes` overrule the message's."""
        points = np.atleast_2d(points)
        fields = [
            self.new("sensor_msgs/PointField", name, offset, TYPES[kind.base.str[1:]], count)
            for name, (kind, offset) in points.dtype.fields.items()
            for count in [int(np.prod(kind.shape))]
        ]
        values = {
            "height": points.shape[0],
            "width": points.shape[1],
            "fields": fields,
            "is_bigendian": points.dtype[0].byteorder == ">",
            "point_step": points.itemsize,
            "row_step": points.itemsize * points.shape[1],
            "data": np.frombuffer(points.tobytes(), np.uint8),
            "is_dense": False,
        }
        message = self.new("sensor_msgs/PointCloud2", self.header(time, frame), **values | changes)
        self.write(topic, message, time if recorded is None else recorded)

    def transform(self, time, parent, child, matrix, topic="/tf", recorded=None):
        link = self.new("geometry_msgs/Transform", *self._parts(matrix, "Vector3"))
        one = self.new("geometry_msgs/TransformStamped", self.header(time, parent), child, link)
        message = self.new("tf2_msgs/TFMessage", [one])
        self.write(topic, message, time if recorded is None else recorded)

    def odometry(self, time, parent, child, matrix, topic="/odom"):
        place = self.new("geometry_msgs/Pose", *self._parts(matrix, "Point"))
        still = self.new("geometry_msgs/Vector3", 0, 0, 0)
        twist = self.new("geometry_msgs/Twist", still, still)
        message = self.new(
            "nav_msgs/Odometry",
            self.header(time, parent),
            child,
            self.new("geometry_msgs/PoseWithCovariance", place, np.zeros(36)),
            self.new("geometry_msgs/TwistWithCovariance", twist, np.zeros(36)),
        )
        self.write(topic, message, time)

    def _parts(self, matrix, kind):
        turn = self.new("geometry_msgs/Quaternion", *Rotation.from_matrix(matrix[:3, :3]).as_quat())
        return self.new(f"geometry_msgs/{kind}", *matrix[:3, 3]), turn


def write_bag(path, clouds, poses=None, period=0.1, **options):
    """Write `PointCloud`s on `/points` and any 4 x 4 poses on `/tf`, and return the path."""
    with Recorder(path, **options) as bag:
        for number, cloud in enumerate(clouds):
            if poses is not None:
                bag.transform(number * period, "odom", "lidar", poses[number])
            fields = {name: cloud.fields[name] for name in ["intensity"] if name in cloud.fields}
            bag.points(number * period, records(cloud.xyz, **fields))
    return path
