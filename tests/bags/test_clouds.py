"""PointCloud2 in the layouts that drivers send."""

import numpy as np
import pytest

from pointmill.boxes import transformed
from pointmill.errors import FormatError
from pointmill.formats.drives.bag import open_bag
from pointmill.formats.source import ReadOptions
from tests.bags.recorder import Recorder, pose, records

XYZ = np.arange(1.0, 19).reshape(6, 3)
BRIGHTNESS = np.array([0, 10, 20, 30, 40, 100])


def laid_out(step, **layout):
    """The points in records of `step` bytes, whose padding is not zero."""
    formats, offsets = zip(*layout.values(), strict=True)
    dtype = np.dtype({"names": [*layout], "formats": formats, "offsets": offsets, "itemsize": step})
    points = np.full(6 * step, 255, np.uint8).view(dtype)
    for name in layout:
        points[name] = XYZ[:, "xyz".index(name)] if name in "xyz" else BRIGHTNESS
    return points


def read_back(path, points, **changes):
    with Recorder(path) as bag:
        bag.points(0, points, **changes)
    [scan] = open_bag(path, ReadOptions())
    return scan.cloud


AXES = {"x": ("<f4", 0), "y": ("<f4", 4), "z": ("<f4", 8)}


@pytest.mark.parametrize("name", ["a.bag", "a"])
@pytest.mark.parametrize(
    "points",
    [
        laid_out(22, **AXES, intensity=("<f4", 12), ring=("<u2", 16), time=("<f4", 18)),
        laid_out(48, **AXES, intensity=("<f4", 16), t=("<u4", 20), reflectivity=("<u2", 24)),
        laid_out(16, **AXES, reflectivity=("u1", 12), _=("u1", 13)),
        laid_out(27, i=("<i2", 25), z=("<f8", 1), x=("<f8", 17), y=("<f8", 9)),
        laid_out(14, x=(">f4", 0), y=(">f4", 4), z=(">f4", 8), Intensity=(">u2", 12)),
        laid_out(8, x=("<i2", 0), y=("<i2", 2), z=("<i2", 4), intensity=("u1", 6)),
    ],
)
def test_any_layout_of_fields(tmp_path, name, points):
    cloud = read_back(tmp_path / name, points)
    np.testing.assert_equal([cloud.xyz, cloud.fields["intensity"]], [XYZ, BRIGHTNESS])
    assert "_" not in cloud.fields


@pytest.mark.parametrize(("padding", "row_step"), [(5, 41), (0, 0), (0, 3), (0, 72)])
def test_rows_with_padding_or_a_wrong_step(tmp_path, padding, row_step):
    grid = records(XYZ).reshape(2, 3)
    data = np.frombuffer(b"".join(row.tobytes() + b"\xff" * padding for row in grid), np.uint8)
    cloud = read_back(tmp_path / "a", grid, data=data, row_step=row_step)
    np.testing.assert_array_equal(cloud.xyz, XYZ)


def test_beams_with_no_return_are_left_out(tmp_path):
    xyz = XYZ.copy()
    xyz[0], xyz[2, 1], xyz[3, 2], xyz[4, :2] = 0, np.nan, np.inf, 0
    cloud = read_back(tmp_path / "a", records(xyz, ring=np.arange(6, dtype="u2")).reshape(2, 3))
    np.testing.assert_equal([cloud.xyz, cloud.fields["ring"]], [xyz[[1, 4, 5]], [1, 4, 5]])


def test_packed_colours_and_clouds_with_no_fields(tmp_path):
    cloud = read_back(tmp_path / "a", records(XYZ, rgb=np.full(6, 0xFF102030, "u4").view("f4")))
    assert {name: own[0] for name, own in cloud.fields.items()} == {
        "red": 16,
        "green": 32,
        "blue": 48,
    }
    assert not len(read_back(tmp_path / "b", records(XYZ[:0]), fields=[], point_step=0))


def test_damaged_messages_are_passed_over(tmp_path, caplog):
    with Recorder(path := tmp_path / "a") as bag:
        for number in range(4):
            bag.points(number, records(XYZ + number), width=7 if number == 1 else 6)
        bag.writer.write(bag.writer.connections[0], 2 * 10**18, b"\0\1\0\0 nonsense")
    drive = open_bag(path, ReadOptions())
    assert [(scan.time % 10, scan.cloud.xyz[0, 0]) for scan in drive] == [(0, 1), (2, 3), (3, 4)]
    assert drive.count == 3
    assert "2 damaged messages of points. In the first, it has 72 bytes for 7 points" in caplog.text


def test_a_topic_with_no_coordinates_is_refused(tmp_path):
    with pytest.raises(FormatError, match="it has no x, y and z, only range"):
        read_back(tmp_path / "a", np.zeros(3, [("range", "f4")]))


@pytest.mark.parametrize("up", ["y", "-x", "-z"])
def test_other_axes_and_units_leave_the_points_where_they_are_in_the_world(tmp_path, up):
    with Recorder(path := tmp_path / "a") as bag:
        bag.transform(0, "odom", "lidar", place := pose(1, 2, 3, yaw=0.4, roll=1))
        bag.points(0, records(XYZ * 1000))
    [scan] = open_bag(path, ReadOptions.of("mm", up=up))
    heights = XYZ[:, "xyz".index(up[-1])] * (-1 if "-" in up else 1)
    np.testing.assert_allclose(scan.cloud.xyz[:, 2], heights)
    np.testing.assert_allclose(transformed(scan.cloud.xyz, scan.pose), transformed(XYZ, place))
