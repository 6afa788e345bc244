"""The tracker, on simulated objects whose paths are known."""

import copy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from pointmill import Box, PointmillError, Tracker
from pointmill.boxes import Boxes, pose_matrix, wrap_angle
from pointmill.detection import track_filter

CAR, PERSON = (4.2, 1.8, 1.5), (0.7, 0.6, 1.7)
RATES = 2, 5, 10, 20


def car(x, y=0.0, yaw=0.0, **more):
    return replace(Box((x, y, -1.0), CAR, yaw, "Car", 0.8), **more)


def pose_at(x, y, yaw):
    return pose_matrix([x, y, 0], [np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)])


def moving(starts, velocities, time, size=CAR, yaws=None):
    xy = np.add(starts, np.multiply(velocities, time))
    yaws = np.arctan2(*np.transpose(velocities)[::-1]) if yaws is None else yaws
    rows = [[x, y, -1, *size, yaw] for (x, y), yaw in zip(xy, yaws, strict=True)]
    return Boxes.of(rows, ["thing"] * len(xy), 0.8)


def follow(scans, noise=0.05, missed=0.0):
    """Track (time, true boxes, pose). Gives each object's numbers, and its last tracked box."""
    tracker, rng, numbers, last = Tracker(), np.random.default_rng(0), {}, {}
    for time, truth, pose in scans:
        seen = truth[rng.permutation(len(truth))[rng.random(len(truth)) >= missed]]
        seen.values[:, :2] += rng.normal(0, noise, (len(seen), 2))
        for box in tracker.update(list(seen), time, pose):
            gaps = np.linalg.norm(truth.values[:, :3] - box.center, axis=1)
            assert gaps.min() < 1
            numbers.setdefault(gaps.argmin(), set()).add(box.track_id)
            last[gaps.argmin()] = box
    assert [len(numbers.get(at, ())) for at in range(len(truth))] == [1] * len(truth)
    assert len(set.union(*numbers.values())) == len(truth)
    return Boxes.gather([last[at] for at in range(len(truth))])


@pytest.mark.parametrize("rate", RATES)
def test_traffic_keeps_its_numbers_from_a_turning_vehicle_in_utm_and_unix_time(rate):
    origin = np.array([650_000, 5_400_000])
    starts = np.add(origin, [[10, 4], [16, 4], [22, 4], [-20, 0], [120, -4], [40, -40]])
    velocities = [[0, 0], [0, 0], [0, 0], [25, 0], [-25, 0], [0, 8]]
    times = np.arange(0, 4, 1 / rate) + np.random.default_rng(1).uniform(0, 0.3 / rate, 4 * rate)
    poses = [pose_at(*np.add(origin, [12 * time, time]), 1 + 0.4 * time) for time in times]
    last = follow(
        (1.7e9 + time, moving(starts, velocities, time).moved(np.linalg.inv(pose)), pose)
        for time, pose in zip(times, poses, strict=True)
    )
    np.testing.assert_allclose(last.velocities, velocities, atol=0.5)
    headings = last.moved(poses[-1]).values[:, 6] - [0, 0, 0, 0, np.pi, np.pi / 2]
    np.testing.assert_allclose(wrap_angle(headings), 0, atol=0.05)


@pytest.mark.parametrize("rate", RATES)
def test_without_poses_velocities_are_relative_to_the_sensor(rate):
    starts = [[20, 6], [35, -9], [15, 0], [150, 3]]
    velocities = [[-20, 0], [-20, 0], [1, 0], [-45, 0]]
    times = np.arange(0, 3, 1 / rate)
    last = follow((t, moving(starts, velocities, t, yaws=[0, 0, 0, np.pi]), None) for t in times)
    np.testing.assert_allclose(last.velocities, velocities, atol=0.6)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("pose", [None, np.eye(4)], ids=["sensor", "world"])
def test_people_who_pass_each_other_keep_their_numbers(rate, pose):
    starts = [[5, 0], [13, 0.7], [9, -4.6], [5, 1.5]]
    velocities = [[1.4, 0], [-1.4, 0], [0, 1.2], [1.4, 0]]
    follow((t, moving(starts, velocities, t, PERSON), pose) for t in np.arange(0, 6, 1 / rate))


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("pose", [None, np.eye(4)], ids=["sensor", "world"])
@pytest.mark.parametrize(("size", "speed"), [(CAR, 15), (PERSON, 4)])
def test_an_object_may_move_across_its_heading(rate, pose, size, speed):
    times = np.arange(0, 3, 1 / rate)
    last = follow((t, moving([[9, 0]], [[0, speed]], t, size, [0]), pose) for t in times)
    np.testing.assert_allclose(last.velocities, [[0, speed]], atol=0.5)


@pytest.mark.parametrize("rate", RATES)
def test_a_car_is_followed_round_a_tight_bend_and_through_hard_braking(rate):
    def scan(time):
        angle, braked = 0.7 * time, min(time, 2.5)  # 7 m/s² in the bend, and 8 on the brakes
        bend = car(14 * np.sin(angle), -14 * np.cos(angle), angle)
        return time, Boxes.gather([bend, car(20 * braked - 4 * braked**2, 30)]), np.eye(4)

    last = follow(map(scan, np.arange(0, 5, 1 / rate)))
    np.testing.assert_allclose(np.hypot(*last.velocities.T), [9.8, 0], atol=0.6)


@pytest.mark.parametrize("rate", RATES)
def test_a_noisy_detector_does_not_break_tracks(rate):
    starts, velocities = [[10, y] for y in range(0, 60, 15)], [[0, 0], [1, 0], [5, 0], [12, 0]]
    scans = ((t, moving(starts, velocities, t), np.eye(4)) for t in np.arange(0, 4, 1 / rate))
    follow(scans, noise=0.25)


def test_a_crowd_keeps_its_numbers_through_missed_boxes_and_dropped_scans():
    rng = np.random.default_rng(2)
    starts = np.mgrid[0:150:15, 0:40:4].reshape(2, -1).T
    velocities = np.tile(np.column_stack([rng.uniform(-15, 15, 10), np.zeros(10)]), (10, 1))
    times = [0, 0.1, 0.2, *np.arange(0.3, 5, 0.1)[rng.random(47) > 0.3]]
    scans = [(time, moving(starts, velocities, time), np.eye(4)) for time in times]
    np.testing.assert_allclose(follow(scans, missed=0.03).velocities, velocities, atol=0.8)


def test_the_detectors_velocity_is_turned_into_the_world_from_the_first_scan():
    [box] = Tracker().update([car(10, velocity=(7, 0))], 0, pose_at(5, 5, np.pi / 2))
    assert box.velocity == pytest.approx((0, 7))
    assert box.center == pytest.approx((10, 0, -1))


def test_the_detectors_velocity_settles_which_of_a_row_of_cars_is_which():
    starts, velocities = [[x, 0] for x in range(0, 60, 10)], np.tile([18.0, 0], (6, 1))
    times = np.arange(0, 2, 0.5)
    scans = [(t, replace(moving(starts, velocities, t), velocities=velocities)) for t in times]
    follow((time, boxes, np.eye(4)) for time, boxes in scans)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("pose", [None, np.eye(4)], ids=["sensor", "world"])
def test_positions_overrule_a_detectors_wrong_velocity(rate, pose):
    tracker = Tracker()
    for time in np.arange(0, 3, 1 / rate):
        [box] = tracker.update([car(12 * time, velocity=(0, 0))], time, pose)
        assert box.track_id == 1
    assert box.velocity == pytest.approx((12, 0), abs=0.5)


def test_a_heading_that_flips_is_held_and_a_wrong_first_one_is_corrected():
    tracker, flips = Tracker(), [1, 0, 0, 0, 0, 0, 1, 0, 1, 1, 0]
    found = [[car(10, yaw=3.1 - np.pi * flip)] for flip in flips]
    yaws = [tracker.update(boxes, at / 10)[0].yaw for at, boxes in enumerate(found)]
    assert yaws[2:] == pytest.approx([3.1] * 9)


def test_an_unseen_object_is_predicted_briefly_and_keeps_its_number_for_longer():
    tracker, seen = Tracker(), [*range(10), 22, 50, 51]
    scans = [tracker.update([car(at)] * (at in seen), at / 10) for at in range(52)]
    numbers = {at: boxes[0].track_id for at, boxes in enumerate(scans) if boxes}
    assert numbers == {**dict.fromkeys([*range(13), *range(22, 26)], 1), 51: 2}
    assert scans[11][0].center[0] == pytest.approx(11, abs=0.05)
    assert scans[11][0].score <= scans[9][0].score


def test_the_settings_change_when_a_track_is_returned():
    tracker, seen = Tracker(max_age=5, coast=0, min_hits=3), [*range(10), 45]
    scans = [tracker.update([car(9)] * (at in seen), at / 10) for at in range(46)]
    numbers = {at: boxes[0].track_id for at, boxes in enumerate(scans) if boxes}
    assert numbers == dict.fromkeys(seen[2:], 1)


def test_an_object_that_leaves_the_detectors_view_is_not_predicted():
    tracker = Tracker()
    parked = [car(40 + 8 * at, (-1) ** at * 10) for at in range(20)]
    for at in range(12):  # the view ends at y = 10, and one car in plain view is missed too
        found = [car(10, at, np.pi / 2), *parked] if at <= 10 else parked[1:]
        tracked = tracker.update(found, at / 10)
    assert sorted(box.center[0] for box in tracked) == pytest.approx(range(40, 200, 8), abs=0.1)


@pytest.mark.parametrize("scale", [lambda p: p, lambda p: 20 * p - 25], ids=["shares", "logits"])
def test_a_weak_box_waits_for_a_second_scan_and_a_strong_one_does_not(scale):
    tracker, steady = Tracker(), car(10, score=scale(0.9))
    for at in range(5):
        tracker.update([steady], at / 10)
    found = [steady, car(30, score=scale(0.3)), car(50, score=scale(0.8))]
    assert [box.center[0] for box in tracker.update(found, 0.5)] == [10, 50]
    near, weak, strong = tracker.update(found, 0.6)
    assert (near.track_id, strong.track_id, weak.track_id) == (1, 2, 3)
    assert scale(0.3) == weak.score < strong.score < near.score <= scale(0.9)


def test_of_two_classes_in_one_place_the_weaker_is_marked_down():
    rider, passer = (Box((9, y, -1), PERSON, 0, "Pedestrian", 0.6) for y in (0, 1))
    found = [Box((9, 0, -1), (1.8, 0.6, 1.7), 0, "Cyclist", 0.9), rider, passer, car(30, score=0.1)]
    cyclist, rider, passer, _ = Tracker().update(found, 0)
    assert rider.score < passer.score < cyclist.score


def test_a_lost_track_does_not_leap_to_clutter():
    tracker, person = Tracker(), Box((9, 0, -1), PERSON, 0, "Pedestrian", 0.9)
    clutter = replace(person, center=(9, 2.5, -1), score=0.1)
    for at in range(20):
        tracked = tracker.update([person] if at < 10 else [clutter] * (at > 15), at / 10)
    assert [box.track_id for box in tracked] == [2]


def test_classes_stay_apart_and_results_are_plain_python():
    tracker, named = Tracker(), car(10, class_name="Straßenbahn", attribute="parked", track_id=77)
    tracker.update([car(10)], 0)
    tracker.update([named], np.float32(0.1))
    [box] = tracker.update(Boxes.gather([named]), 0.2)
    assert box == replace(named, track_id=2, velocity=(0, 0))
    assert type(box.track_id) is int


def test_scans_may_be_empty_repeated_or_far_apart():
    tracker = Tracker()
    assert tracker.update([], 0) == []
    scans = [tracker.update([car(5)], time) for time in (0.1, 0.2, 0.2, 1e9)]
    assert [[box.track_id for box in boxes] for boxes in scans] == [[], [1], [1], [2]]


ON_ITS_SIDE = pose_matrix([0, 0, 0], [1, 1, 0, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time": 0.05}, "goes back"),
        ({"time": np.nan}, "finite number of seconds"),
        ({"time": "0.3"}, "finite number of seconds"),
        ({"pose": None}, "every scan"),
        ({"pose": np.eye(3)}, "4 x 4"),
        ({"pose": "north"}, "4 x 4"),
        ({"pose": np.diag([1, 2, 1, 1])}, "rotation"),
        ({"pose": pose_at(9, 9, 1).T}, "last column"),
        ({"pose": pose_at(np.nan, 0, 0)}, "finite"),
        ({"pose": ON_ITS_SIDE}, "camera"),
        ({"boxes": [car(3), car(np.nan)]}, "finite numbers"),
        ({"boxes": [car(3, score=np.nan)]}, "finite numbers"),
        ({"boxes": [car(3, velocity=(np.inf, 0))]}, "finite numbers"),
        ({"boxes": [car(3, size=(4, 0, 1))]}, "size above 0"),
        ({"boxes": np.ones((2, 7))}, "list of pointmill.Box"),
        ({"boxes": None}, "list of pointmill.Box"),
    ],
)
def test_a_bad_call_is_explained_and_changes_nothing(change, message):
    tracker, call = Tracker(), {"boxes": [car(2)], "time": 0.2, "pose": np.eye(4)}
    for at in range(2):
        tracker.update([car(at)], at / 10, np.eye(4))
    untouched = copy.deepcopy(tracker)
    with pytest.raises(PointmillError, match=message):
        tracker.update(**call | {"time": 5} | change)
    assert tracker.update(**call) == untouched.update(**call) != []


@pytest.mark.parametrize("setting", [{"max_age": 0}, {"coast": -1}, {"min_hits": 1.5}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(PointmillError, match=next(iter(setting))):
        Tracker(**setting)


@pytest.mark.parametrize("seed", range(5))
def test_sparse_matching_is_as_cheap_as_that_of_all_pairs(seed):
    rng = np.random.default_rng(seed)
    centres, points = rng.uniform(0, 40, (2, 60, 2))
    reach, gaps = rng.uniform(1, 5, 60), np.linalg.norm(centres[:, None] - points, axis=2)
    rows, columns = track_filter.pairs_within(centres, reach, points)
    assert sorted(zip(rows, columns, strict=True)) == [
        *map(tuple, np.argwhere(gaps <= reach[:, None]))
    ]
    gains = np.where(gaps <= reach[:, None], track_filter._MOST_COST - 3 * gaps, 0).clip(0)
    pairs = track_filter._assigned(rows, columns, 3 * gaps[rows, columns])
    best = gains[linear_sum_assignment(gains, maximize=True)].sum()
    assert gains[rows[pairs], columns[pairs]].sum() == pytest.approx(best)


def test_tracking_loads_no_framework_and_no_compiler():
    code = "import pointmill, sys; pointmill.Tracker().update([], 0); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert {"torch", "numba", "numpy"} & set(loaded.split()) == {"numpy"}


def test_a_stated_velocity_does_not_hide_the_sensors_own():
    tracker, ids = Tracker(), set()
    for time in np.arange(0, 4, 0.5):
        row = [
            Box((6 * n - 10 * time, 5, 0), (4.5, 1.9, 1.6), 0, "car", 0.9, (0, 0))
            for n in range(10)
        ]
        ids |= {box.track_id for box in tracker.update(row, time)}
    assert len(ids) == 10
