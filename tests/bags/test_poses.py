"""The times and poses of scans, against a motion that is known at every moment."""

from contextlib import contextmanager

import numpy as np
import pytest

from pointmill.formats.drives.bag import open_bag
from pointmill.formats.source import ReadOptions
from tests.bags.recorder import START, ZERO, Recorder, pose, records

POINT = records([[1, 2, 3]])
MOUNT = pose(1, 0, 1.8, yaw=0.3, roll=0.1)
TIMES = np.arange(40) / 10 + 0.013
TICKS = np.arange(82) / 20


def vehicle(time):
    """It turns through half a circle, where a quaternion changes its sign."""
    return pose(10 * time, -2 * time, yaw=2 + time)


@pytest.fixture(params=["a.bag", "a"])
def recording(request, tmp_path):
    """Gives a recorder, to which scans are added at the end, and a list that then has them."""

    @contextmanager
    def record(stamps=TIMES, frame="lidar"):
        scans = []
        with Recorder(path := tmp_path / request.param) as bag:
            yield bag, scans
            for stamp, time in zip(stamps, TIMES, strict=True):
                bag.points(stamp, POINT, frame=frame, recorded=time + 0.05)
        scans += open_bag(path, ReadOptions())

    return record


def drive_by(bag, ticks=TICKS, parent="odom", delay=0.0):
    bag.transform(ZERO, "base_link", "lidar", MOUNT, "/tf_static", recorded=0)
    for time in ticks:
        bag.transform(time, parent, "base_link", vehicle(time), recorded=time + delay)


def assert_poses(scans, times=TIMES, tolerance=1e-6):
    wanted = [vehicle(time) @ MOUNT for time in times]
    np.testing.assert_allclose([scan.pose for scan in scans], wanted, atol=tolerance)


def times_of(scans):
    return np.array([(scan.stamp - START) / 1e9 for scan in scans])


def test_a_chain_of_late_transforms_gives_the_smooth_frame(recording, caplog):
    with recording(frame="/lidar") as (bag, scans):
        for time in TICKS:
            bag.transform(time, "/map", "odom", pose(x=5 * int(time)), recorded=time + 3)
            bag.transform(time, "/odom", "/base_link", vehicle(time), recorded=time + 3)
        bag.transform(9, "base_link", "mast", pose(z=1), "/tf_static")
        bag.transform(9, "mast", "lidar", pose(z=-1) @ MOUNT, "/robot/tf_static")
    assert_poses(scans)
    np.testing.assert_allclose(times_of(scans), TIMES)
    assert (scans[0].frame, scans[0].world) == ("lidar", "odom")
    assert [message.split(": ")[-1] for message in caplog.messages] == [
        "the poses come from /tf, from lidar to odom."
    ]


@pytest.mark.parametrize("parent", ["map", "camera_init"])
def test_another_fixed_frame_serves(recording, parent):
    with recording() as (bag, scans):
        drive_by(bag, parent=parent)
    assert_poses(scans)
    assert scans[0].world == parent


def test_odometry_is_joined_to_the_sensor_through_the_mounts(recording, caplog):
    """Its frame is a sibling of the sensor's. The `odom` of tf is a placeholder."""
    with recording() as (bag, scans):
        bag.transform(0, "base_link", "gps", aerial := pose(-1, 0, 2, yaw=1), "/tf_static")
        for time in TICKS:
            bag.transform(time, "base_link", "lidar", MOUNT)
            bag.transform(time, "odom", "base_link", pose())
            bag.odometry(time, "map", "gps", pose(x=int(time)), "/a_fix")
            bag.odometry(time, "odom", "gps", vehicle(time) @ aerial, "/wheels")
    assert_poses(scans, tolerance=1e-3)  # the aerial moves on an arc
    assert "the poses come from /wheels" in caplog.text


def test_odometry_with_no_mount_is_not_used(recording, caplog):
    with recording() as (bag, scans):
        for time in TICKS:
            bag.odometry(time, "odom", "base_link", vehicle(time))
    assert all(scan.pose is None for scan in scans)
    assert "no transform joins its frame 'lidar' to odometry's 'base_link'" in caplog.text


def test_a_turret_or_a_loop_is_no_world(recording, caplog):
    with recording() as (bag, scans):
        for time in TICKS:
            bag.transform(time, "base_link", "lidar", pose(yaw=time))
            bag.transform(time, "lidar", "base_link", pose(yaw=-time))
    assert all(scan.pose is None for scan in scans)
    assert "the scans have no poses" in caplog.text


def test_ends_and_short_gaps_are_bridged(recording, caplog):
    with recording() as (bag, scans):
        drive_by(bag, [*TICKS[8:30], *TICKS[50:70]])
        bag.transform(1.7, "odom", "base_link", pose(x=np.nan))
    assert_poses(scans)
    assert "guess" not in caplog.text


def test_a_long_gap_is_warned_of(recording, caplog):
    with recording() as (bag, scans):
        drive_by(bag, [*TICKS[:11], *TICKS[60:]])
    assert_poses(scans)
    assert "nothing within a second of 5 scans" in caplog.text


def test_poses_that_stop_early_are_not_used(recording, caplog):
    with recording() as (bag, scans):
        drive_by(bag, TICKS[:11])
    assert all(scan.pose is None for scan in scans)
    assert "/tf covers only 15 of its 40 scans" in caplog.text


def test_a_sensor_with_a_clock_of_its_own(recording, caplog):
    with recording(TIMES - 1e6) as (bag, scans):
        drive_by(bag)
    np.testing.assert_allclose(times_of(scans), TIMES - 1e6)
    assert_poses(scans, TIMES + 0.05)
    assert "matched by when they were recorded" in caplog.text


def test_faulty_stamps_are_placed_among_the_others(recording, caplog):
    stamps = TIMES.copy()
    stamps[[0, 5, 11, 20, 30, 39]] = ZERO, ZERO, TIMES[10], TIMES[2], 5000, ZERO
    with recording(stamps) as (bag, scans):
        drive_by(bag)
    np.testing.assert_allclose(times_of(scans), TIMES, atol=1e-6)
    assert_poses(scans, tolerance=1e-5)
    assert "in 6 of 40 scans" in caplog.text


@pytest.mark.parametrize("stamps", [TIMES * 0 + ZERO, TIMES * 0 + 1, TIMES - (TIMES > 2) * 1.05])
def test_a_broken_clock_gives_way_to_the_recorders(recording, caplog, stamps):
    with recording(stamps) as (bag, scans):
        drive_by(bag)
    np.testing.assert_allclose(times_of(scans), TIMES + 0.05)
    assert_poses(scans, TIMES + 0.05)
    assert "all are timed by the recorder's clock" in caplog.text


def test_a_simulation_starts_at_zero(tmp_path, caplog, monkeypatch):
    """Its stamps are by the simulator's clock, which is slow, and the recorder has the wall's."""
    monkeypatch.setattr("tests.bags.recorder.START", 0)
    with Recorder(path := tmp_path / "a") as bag:
        for step in range(5):
            bag.transform(step / 8, "odom", "lidar", pose(x=step), recorded=step + 1e9)
            bag.points(step / 8, POINT, recorded=step + 1e9)
    scans = list(open_bag(path, ReadOptions()))
    assert [(scan.time, scan.pose[0, 3]) for scan in scans] == [(n / 8, n) for n in range(5)]
    assert len(caplog.messages) == 1


def test_times_rise_even_if_no_clock_does(tmp_path):
    with Recorder(path := tmp_path / "a") as bag:
        for _ in range(3):
            bag.points(0, POINT)
    assert (np.diff([scan.time for scan in open_bag(path, ReadOptions())]) > 0).all()


def test_scans_in_several_frames_and_in_the_world(tmp_path):
    with Recorder(path := tmp_path / "a") as bag:
        drive_by(bag)
        for time, frame in enumerate(["lidar", "base_link", "odom"]):
            bag.points(time, POINT, frame=frame)
    poses = [scan.pose for scan in open_bag(path, ReadOptions())]
    np.testing.assert_allclose(poses, [vehicle(0) @ MOUNT, vehicle(1), np.eye(4)], atol=1e-9)
