"""The order, the times and the poses of a folder of scans."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pointmill import PointmillError
from pointmill.formats.drives.opening import open_drive
from pointmill.formats.source import ReadOptions

# The velodyne's frame to the camera's, with KITTI's axes and offset.
TR = np.array([[0, -1, 0, 0], [0, 0, -1, -0.08], [1, 0, 0, -0.27], [0, 0, 0, 1]])


def scans(folder, names=(0, 1, 2)):
    """Each scan has one point, whose x is its place in `names`."""
    folder.mkdir(parents=True, exist_ok=True)
    for at, name in enumerate(names):
        stem = f"{name:06}" if isinstance(name, int) else name
        np.array([at + 0.5, 1, 1, 0.5], "<f4").tofile(folder / f"{stem}.bin")
    return folder


def read(folder, **options):
    found = list(open_drive(folder, ReadOptions(), **options))
    assert [int(scan.cloud.xyz[0, 0]) for scan in found] == list(range(len(found)))
    return [scan.time for scan in found], [scan.pose for scan in found]


def path_at(times):
    poses = np.tile(np.eye(4), (len(times), 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(np.outer(times, [0, 0, 0.5])).as_matrix()
    poses[:, :3, 3] = np.outer(times, [10, 1, 0])
    return poses


def save_kitti(path, poses, width=12, **options):
    np.savetxt(path, poses.reshape(-1, 16)[:, :width], **options)


def save_tum(path, times, start=0):
    poses = path_at(times)
    turns = Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    rows = np.column_stack([np.add(times, start), poses[:, :3, 3], turns])
    np.savetxt(path, rows, header="timestamp tx ty tz qx qy qz qw")


@pytest.mark.parametrize(
    ("names", "times"),
    [
        (["scan8", "scan9", "scan10"], [0.8, 0.9, 1]),
        (["v2_0_lidar1", "v2_1_lidar1", "v2_4_lidar1"], [0, 0.1, 0.4]),
        (["a", "B", "c"], [0, 0.1, 0.2]),
        (["20240101120059", "20240101120100"], [0, 0.1]),
        (["1700000000.25", "1700000000.5"], [1700000000.25, 1700000000.5]),
        (["1700000000_050000000", "1700000000_150000000"], [1700000000.05, 1700000000.15]),
        (["1700000000000", "1700000000050"], [1700000000, 1700000000.05]),
        (
            ["n1__TOP__1532402927647951", "n1__TOP__1532402928147847"],
            [1532402927.647951, 1532402928.147847],
        ),
        (["1700000000000000000", "1700000000200000000"], [1700000000, 1700000000.2]),
        (["9.950000000", "10.000000000"], [9.95, 10]),
    ],
)
def test_names_give_the_order_and_the_times(tmp_path, names, times):
    scans(tmp_path, names)
    assert read(tmp_path)[0] == pytest.approx(times, abs=1e-6, rel=0)


def test_the_default_rate_and_dropped_scans_are_said_once_and_a_rate_overrules(tmp_path, caplog):
    read(scans(tmp_path, [0, 1, 4]))
    assert [caplog.text.count(text) for text in ("10 Hz", "2 dropped scans")] == [1, 1]
    (tmp_path / "times.txt").write_text("unusable")
    assert read(tmp_path, rate=2)[0] == [0, 0.5, 2]


@pytest.mark.parametrize(
    "text",
    [
        "1317042145.0\n1317042145.1\n1317042145.25\n",
        "time\r\n1317042145,0\r\n1317042145,1\r\n1317042145,25",
        "1317042145000000000\n1317042145100000000\n1317042145250000000\n",
        "2011-09-26 13:02:25.000000000\n\n2011-09-26 13:02:25.100000000\n2011-09-26T15:02:25.25+02",
    ],
)
def test_times_are_read_from_above_the_scans_of_a_raw_drive(tmp_path, text):
    scans(tmp_path / "velodyne_points/data")
    (tmp_path / "velodyne_points/timestamps.txt").write_text(text, newline="")
    assert np.subtract(read(tmp_path)[0], 1317042145) == pytest.approx([0, 0.1, 0.25], abs=1e-6)


@pytest.mark.parametrize(("width", "delimiter"), [(12, " "), (16, ","), (12, ";")])
def test_files_among_the_scans_are_not_taken_for_scans(tmp_path, width, delimiter):
    poses = path_at([0, 0.1, 0.2])
    save_kitti(scans(tmp_path) / "poses.txt", poses, width, delimiter=delimiter)
    np.savetxt(tmp_path / "imu.csv", np.ones((9, 6)), delimiter=",")
    (tmp_path / "000000.txt").write_text("1 2 3 4 2 1 0 Car\n")
    np.testing.assert_allclose(read(tmp_path)[1], poses)
    assert read(tmp_path, poses=Path("none"))[1] == [None] * 3


@pytest.mark.parametrize("place", ["sequences/08/poses.txt", "poses/08.txt"])
@pytest.mark.parametrize("is_of_camera", [True, False])
def test_an_excerpt_of_kittis_odometry_gets_the_lidars_poses(tmp_path, place, is_of_camera):
    sequence = scans(tmp_path / "sequences/08/velodyne", [2, 3, 7]).parent
    poses = path_at(times := np.arange(10) * 0.104)
    (tmp_path / "poses").mkdir()
    save_kitti(tmp_path / place, TR @ poses @ np.linalg.inv(TR) if is_of_camera else poses)
    np.savetxt(sequence / "times.txt", times)
    (sequence / "calib.txt").write_text(f"Tr: {' '.join(map(str, TR[:3].flat))}\n")
    found = read(sequence)
    np.testing.assert_allclose(found[0], times[[2, 3, 7]])
    np.testing.assert_allclose(found[1], poses[[2, 3, 7]], atol=1e-9)


def test_a_cameras_poses_with_no_calibration_are_turned_upright_with_a_warning(tmp_path, caplog):
    poses = path_at([0, 0.1, 0.2])
    save_kitti(scans(tmp_path) / "poses.txt", TR @ poses @ np.linalg.inv(TR))
    np.testing.assert_allclose(read(tmp_path)[1], poses, atol=0.05)
    assert "taken as a camera's" in caplog.text


def test_tums_poses_are_interpolated_to_the_scans_times(tmp_path):
    folder = scans(tmp_path / "scans", ["1700000000.13", "1700000000.21", "1700000000.38"])
    save_tum(tmp_path / "path.tum", np.arange(12) / 20, 1.7e9)
    poses = read(folder, poses=tmp_path / "path.tum")[1]
    np.testing.assert_allclose(poses, path_at([0.13, 0.21, 0.38]), atol=1e-4)


def test_tums_times_serve_scans_that_have_none(tmp_path):
    save_tum(scans(tmp_path) / "poses.txt", [0, 0.5, 0.7])
    times, poses = read(tmp_path)
    assert times == [0, 0.5, 0.7]
    np.testing.assert_allclose(poses, path_at(times), atol=1e-9)


def test_a_glob_picks_some_scans_of_one_folder(tmp_path):
    scans(tmp_path / "a", ["top1", "top3", "rear1", "rear3"])
    assert read(tmp_path / "a/top*")[0] == [0.1, 0.3]
    scans(tmp_path / "b")
    with pytest.raises(PointmillError, match="several folders"):
        read(tmp_path / "*/*.bin")


STILL = "1 0 0 0 0 1 0 0 0 0 1 0\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("times.txt", "0\n0.1\n", "2 times for 3 scans"),
        ("times.txt", "0\n0.1\n0.2\n0.3\n", "4 times for 3 scans"),
        ("times.txt", "", "0 times for 3 scans"),
        ("times.txt", "0\n0.2\n0.1\n", "line 3: its time is not later"),
        ("times.txt", "0\n0.1 5\n0.2\n", "line 2: '0.1 5' is not a time"),
        ("times.txt", "0\nnan\n0.2\n", "line 2: 'nan' is not a number"),
        ("poses.txt", STILL * 30, "30 poses for 3 scans"),
        ("poses.txt", "n/a" + STILL[1:] + STILL * 3, "line 1: 'n/a' is not a number"),
        ("poses.txt", "", "no poses"),
        ("poses.txt", STILL * 2 + "1 0 0\n", "line 3: it has 3 values"),
        ("poses.txt", STILL * 2 + "2" + STILL[1:], "line 3: it is not a rotation"),
        ("poses.txt", "0 1 2 3 0 0 0 0\n", "line 1: it is not a rotation"),
    ],
)
def test_a_file_that_does_not_fit_is_explained(tmp_path, name, text, message):
    (scans(tmp_path) / name).write_text(text)
    with pytest.raises(PointmillError, match=f"{name}.*{message}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("", {}, "no scans.*it has 0001"),
        ("absent", {}, "cannot be read"),
        ("0001/000000.bin", {}, "not a drive"),
        ("0001", {"topic": "/points"}, "not a bag"),
        ("0001", {"rate": 0}, "above 0"),
    ],
)
def test_a_wrong_input_is_explained(tmp_path, given, options, message):
    scans(tmp_path / "0001")
    with pytest.raises(PointmillError, match=message):
        read(tmp_path / given, **options)
