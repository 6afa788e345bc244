"""The MCAP files that pointmill writes."""

from collections import defaultdict

import numpy as np
import pytest
from rosbags.highlevel import AnyReader

from pointmill.boxes import Box, Boxes, transformed
from pointmill.cloud import PointCloud
from pointmill.errors import FormatError
from pointmill.formats.drives.bag import open_bag
from pointmill.formats.drives.mcap import McapWriter
from pointmill.formats.drives.scan import TimedScan
from pointmill.formats.source import ReadOptions
from pointmill.outputs import Output
from tests.bags.recorder import pose

CLOUD = PointCloud(np.arange(1.0, 13).reshape(4, 3))
TRACKED = Box((10, 2, -1), (4, 2, 1.5), np.pi / 3, "Car", 0.9, (3, 0), 7)
UNTRACKED = Box((5, 0, -1), (1, 1, 2), 0, "Cyclist", 0.5, (3, 0))


def write(path, *items):
    with McapWriter(Output.claim(path)) as writer:
        for item in items:
            writer.write(*item)
    return path


def messages_in(path):
    """The messages on each topic, decoded by the definitions that the file itself has."""
    found = defaultdict(list)
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            found[connection.topic].append(reader.deserialize(data, connection.msgtype))
    return found


def xyz(point):
    return np.array([point.x, point.y, point.z])


@pytest.mark.parametrize("offset", [0, 5_000_000.001])
def test_scans_come_back_as_they_were(tmp_path, offset):
    fields = {"ring": np.arange(4, dtype="u1"), "t": np.arange(4) + 2**40, "on": np.ones(4, bool)}
    fields |= {c: np.arange(4, dtype="u1") + n for n, c in enumerate(["red", "green", "blue"])}
    fields["normal"] = np.ones((4, 3), "f4")
    cloud = PointCloud(CLOUD.xyz + offset, fields)
    scans = [TimedScan("", n / 10, cloud, pose(n, yaw=n), "top", "map") for n in range(3)]
    path = write(tmp_path / "a.mcap", *([scan] for scan in scans))
    for scan, back in zip(scans, open_bag(path, ReadOptions()), strict=True):
        assert (back.time, back.frame, back.world) == (scan.time, "top", "map")
        np.testing.assert_allclose(back.pose, scan.pose, atol=1e-12)
        np.testing.assert_equal([back.cloud.xyz, back.cloud.fields], [cloud.xyz, fields])
    assert sorted(path.name for path in tmp_path.iterdir()) == [".pointmill", "a.mcap"]


def test_boxes_become_markers_and_detections(tmp_path):
    scan = TimedScan("", 5, CLOUD, pose(yaw=np.pi / 2))
    boxes = Boxes.gather([TRACKED, UNTRACKED]), Boxes.gather([TRACKED]), Boxes.gather([])
    found = messages_in(write(tmp_path / "a.mcap", *((scan, some) for some in boxes)))
    first, second, third = (message.markers for message in found["/pointmill/markers"])
    assert [m.action for m in (first[0], second[0], *third)] == [first[0].DELETEALL] * 3
    assert len({(marker.ns, marker.id) for marker in first}) == len(first) == 7
    _, cube, label, arrow, other_cube, other_label, other_arrow = first
    assert (cube.type, label.type, arrow.type) == (cube.CUBE, cube.TEXT_VIEW_FACING, cube.ARROW)
    np.testing.assert_allclose(
        [xyz(cube.pose.position), xyz(cube.scale)], [[10, 2, -1], [4, 2, 1.5]]
    )
    assert cube.pose.orientation.z == pytest.approx(0.5)
    assert (label.text, other_label.text) == ("Car 7", "Cyclist 0.50")
    assert cube.color == second[1].color != other_cube.color
    # The sensor faces the world's y, so the world's x is on its right.
    np.testing.assert_allclose(xyz(arrow.points[1]), [10, -1, -1])
    np.testing.assert_allclose(xyz(other_arrow.points[1]), [8, 0, -1])
    detections = found["/pointmill/detections"][0].detections
    seen = [(one.id, one.results[0].hypothesis.class_id, one.bbox.size.x) for one in detections]
    assert seen == [("7", "Car", 4), ("", "Cyclist", 1)]


def test_a_left_handed_frame_keeps_its_place_in_the_world(tmp_path):
    scan = TimedScan("", 5, CLOUD, pose(3, yaw=1, roll=np.pi) @ np.diag([1, 1, -1, 1]))
    path = write(tmp_path / "a.mcap", (scan, Boxes.gather([TRACKED])))
    [back] = open_bag(path, ReadOptions())
    wanted = transformed(CLOUD.xyz, scan.pose)
    np.testing.assert_allclose(transformed(back.cloud.xyz, back.pose), wanted, atol=1e-6)
    arrow = messages_in(path)["/pointmill/markers"][0].markers[3]
    start, end = (transformed(xyz(point), back.pose) for point in arrow.points)
    np.testing.assert_allclose(start, transformed(np.array(TRACKED.center), scan.pose))
    np.testing.assert_allclose(end - start, [3, 0, 0], atol=1e-9)


def test_a_failure_leaves_nothing(tmp_path):
    with pytest.raises(FormatError, match="cannot hold the time of late"):
        write(tmp_path / "a.mcap", [TimedScan("", 1, CLOUD)], [TimedScan("late", 1e15, CLOUD)])
    assert not list(tmp_path.iterdir())
