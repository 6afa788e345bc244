"""`pointmill track`, from scans to each kind of file."""

import csv
import json

import numpy as np
import pytest

import pointmill
from pointmill.boxes import Boxes, pose_matrix, transformed
from pointmill.cloud import PointCloud
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.detection.predictor import DetectionPredictor
from pointmill.formats import write
from pointmill.formats.drives.opening import open_drive
from pointmill.formats.drives.tracks import read_tracks
from pointmill.formats.source import ReadOptions
from tests.bags.recorder import START, write_bag
from tests.compatibility.stored import HOME

MODEL = max(HOME.iterdir()) / "detection"
FRAMES = 3, 4, 5, 7
POSES = np.array([pose_matrix([frame - 3, 0, 0], [1, 0, 0, 0]) for frame in FRAMES])  # 10 m/s
CALIB = """P2: 700 0 600 0 0 700 180 0 0 0 1 0
R_rect 1 0 0 0 1 0 0 0 1
Tr_velo_cam 0 -1 0 0 0 0 -1 0 1 0 0 0
"""


def clouds():
    """The vehicle passes two parked things, each of which is one point."""
    return [PointCloud(np.array([[20, 2, -1], [-9, 0, -1]]) - pose[:3, 3]) for pose in POSES]


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """A folder in the layout of KITTI's tracking, and a detector that boxes every point."""

    def find(self, scan, *_):
        rows = [[*point[:3], 4, 2, 1.5, 0] for point in scan]
        return Boxes.of(rows, ["Car", "=sum"][: len(rows)], 0.75)

    monkeypatch.setattr(DetectionPredictor, "find", find)
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "training/velodyne/0007"
    for frame, cloud in zip(FRAMES, clouds(), strict=True):
        write(folder / f"{frame:06}.pcd", cloud)
    np.savetxt(folder / "poses.txt", POSES.reshape(-1, 16))
    return folder


@pytest.fixture
def track(cli, drive):
    def run(out, *options, source=drive, model=MODEL):
        return cli("track", model, source, "--out", out, "--engine", "onnxruntime", *options)

    return run


def test_json_lines_have_each_scan_with_its_pose(track, tmp_path):
    status, printed, _ = track("out/a.jsonl", "--json")
    report = json.loads(printed)
    assert (status, report["scans"], report["boxes"], report["tracks"]) == (0, 4, 8, 2)
    assert report["classes"] == {"Car": 1, "=sum": 1}
    assert any("10 Hz" in warning for warning in report["warnings"])
    last = json.loads((tmp_path / "out/a.jsonl").read_text().splitlines()[-1])
    assert (last["time"], last["scan"], last["pose"]) == (0.7, "000007.pcd", POSES[-1].tolist())
    car = {"center": [16, 2, -1], "size": [4, 2, 1.5], "yaw": 0, "class_name": "Car", "score": 0.75}
    assert last["boxes"][0] == car | {"velocity": [0, 0], "track_id": 1}
    lines = list(read_tracks(tmp_path / "out/a.jsonl"))
    assert [line.boxes.track_ids.tolist() for line in lines] == [[1, 2]] * 4
    np.testing.assert_array_equal([line.pose for line in lines], POSES)


def test_a_table_keeps_text_as_text(track, tmp_path):
    assert "relative to the sensor" in track("a.csv", "--poses", "none", "--rate", 5)[1]
    *_, last = rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert (len(rows), last["time"], last["class_name"], last["track_id"]) == (
        8,
        "1.4",
        "'=sum",
        "2",
    )
    assert float(last["vx"]) == pytest.approx(-5, abs=0.1)


ODOMETRY_CALIB = CALIB.replace("R_rect", "P3:").replace("Tr_velo_cam", "Tr:")


@pytest.mark.parametrize(
    ("place", "text", "options"),
    [
        ("training/calib/0007.txt", CALIB, []),
        ("training/velodyne/calib.txt", ODOMETRY_CALIB, []),
        ("own/0007.txt", CALIB, ["--calib", "own"]),
        ("own/camera.txt", CALIB, ["--calib", "own/camera.txt"]),
    ],
)
def test_kittis_form_has_what_the_camera_sees_by_frame(track, tmp_path, place, text, options):
    (tmp_path / place).parent.mkdir(exist_ok=True)
    (tmp_path / place).write_text(text)
    assert track("0007.txt", *options)[0] == 0
    rows = [line.split() for line in (tmp_path / "0007.txt").read_text().splitlines()]
    assert [row[:3] for row in rows] == [[str(frame), "1", "Car"] for frame in FRAMES]
    outline = 600 - 700 * 3 / 18, 180 + 700 * 0.25 / 22, 600 - 700 / 22, 180 + 700 * 1.75 / 18
    expected = [*outline, 1.5, 2, 4, -2, 1.75, 20, -np.pi / 2, 0.75]
    np.testing.assert_allclose(np.array(rows[0][6:], float), expected, atol=1e-3)


def test_an_mcap_file_has_the_scans_and_is_a_drive_again(track, tmp_path):
    assert track("a.mcap")[0] == 0
    again = list(open_drive(tmp_path / "a.mcap", ReadOptions()))
    assert [scan.time for scan in again] == pytest.approx(np.divide(FRAMES, 10))
    np.testing.assert_allclose([scan.pose for scan in again], POSES, atol=1e-9)


@pytest.mark.parametrize(("poses", "speed"), [("own", 0), ("none", -10), ("file", 0), ("tum", 0)])
def test_a_bag_is_tracked_with_its_own_poses_or_others(track, tmp_path, poses, speed):
    bag = write_bag(tmp_path / "a.bag", clouds()[:3], None if poses in ("file", "tum") else POSES)
    np.savetxt("file", POSES[:3].reshape(-1, 16))
    np.savetxt("tum", [[START / 1e9 + time, 10 * time, 0, 0, 0, 0, 0, 1] for time in (0, 1)])
    options = ["--topic", "/points", *["--poses", poses] * (poses != "own")]
    assert track("a.jsonl", *options, source=bag)[0] == 0
    *_, last = read_tracks(tmp_path / "a.jsonl")
    assert last.time == pytest.approx(START / 1e9 + 0.2, abs=1e-6, rel=0)
    np.testing.assert_allclose(last.boxes.velocities, [[speed, 0]] * 2, atol=0.5)


def test_only_our_own_untouched_result_is_replaced(track, drive):
    out = drive / "tracks.csv"
    assert [track(out)[0] for _ in range(2)] == [0, 0]
    out.write_text("mine")
    assert "--overwrite" in track(out)[2]
    assert out.read_text() == "mine"
    assert track(out, "--overwrite")[0] == 0


@pytest.mark.parametrize("out", ["velodyne/0007/poses.txt", "calib/0007.txt", "label_02/0007.txt"])
def test_inputs_and_true_tracks_are_never_replaced(track, tmp_path, out):
    for folder in ("calib", "label_02"):
        (tmp_path / "training" / folder).mkdir()
        (tmp_path / "training" / folder / "0007.txt").write_text(CALIB)
    before = (target := tmp_path / "training" / out).read_bytes()
    assert track(target, "--overwrite")[0] == 2
    assert target.read_bytes() == before


def test_an_empty_scan_is_passed_and_a_damaged_one_leaves_no_file(track, drive, tmp_path):
    write(drive / "000004.pcd", pointmill.PointCloud(np.empty((0, 3))))
    assert "4 scans" in track("a.jsonl")[1]
    (drive / "000005.pcd").write_bytes(b"not a cloud")
    status, _, said = track("new/a.jsonl")
    assert (status, "000005.pcd" in said, (tmp_path / "new").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("arguments", "model", "message"),
    [
        (["a.jsonl"], "aerial", "a model for segmentation, and tracking needs boxes"),
        (["a.json"], MODEL, ".jsonl .csv .txt .mcap"),
        (["out/"], MODEL, "one file"),
        (["a.txt"], MODEL, "Give --calib"),
        (["a.csv", "--calib", "c.txt"], MODEL, "--calib is for"),
        (["a.csv", "--poses", "absent.txt"], MODEL, "absent.txt: cannot be read"),
        (["a.csv", "--max-age", "-1"], MODEL, "max_age"),
    ],
)
def test_a_wrong_call_is_explained(track, arguments, model, message):
    status, _, said = track(*arguments, model=model)
    assert status == 2
    assert message in said


@pytest.mark.parametrize(
    ("line", "message"),
    [("{", "not JSON"), ('{"boxes": []}', "time"), ('{"time": 1, "boxes": [{}]}', "center")],
)
def test_a_bad_line_of_tracks_is_named(tmp_path, line, message):
    (path := tmp_path / "a.jsonl").write_text(f'{{"time": 0, "boxes": []}}\n\n{line}\n')
    with pytest.raises(pointmill.PointmillError, match=f"line 3: .*{message}"):
        list(read_tracks(path))


def test_a_trained_detector_finds_that_parked_cars_stand_still(detector, tmp_path):
    street = simulate_drive(17)[0]
    poses = np.array([pose_matrix([at / 2, 0, 0], [1, 0, 0, at / 200]) for at in range(8)])
    for at, pose in enumerate(poses):
        seen = PointCloud(transformed(street.xyz, np.linalg.inv(pose)), street.fields)
        write(tmp_path / f"scans/{at}.pcd", seen)
    np.savetxt(tmp_path / "poses.txt", poses.reshape(-1, 16))
    out = tmp_path / "a.jsonl"
    pointmill.track(detector.model_dir, tmp_path / "scans", out, engine="onnxruntime")
    first, *_, last = read_tracks(out)
    kept = last.boxes[np.isin(last.boxes.track_ids, first.boxes.track_ids)]
    assert len(kept) >= max(2, len(first.boxes) / 2)
    assert np.median(np.hypot(*kept.velocities.T)) < 1  # the vehicle drives at 5 m/s


def test_a_sensor_that_hangs_upside_down_is_tracked_once_that_is_said(cli, tmp_path):
    cloud = simulate_drive(0)[0][::4]
    hanging = PointCloud(cloud.xyz * [1, -1, -1], cloud.fields)
    poses = [pose_matrix([n / 10, 0, 0], [0, 1, 0, 0]) for n in range(3)]
    given = MODEL, write_bag(tmp_path / "a.bag", [hanging] * 3, poses), "--score-threshold", 0.05
    out = tmp_path / "a.jsonl"
    assert "--up" in cli("track", *given, "--out", out)[2]
    assert cli("track", *given, "--up=-z", "--out", out)[0] == 0
    last = [*read_tracks(out)][-1]
    assert np.median(last.boxes.velocities, axis=0) == pytest.approx([1, 0], abs=0.3)
