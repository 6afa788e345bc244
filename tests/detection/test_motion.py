"""Sweeps and velocities."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import pointmill
from pointmill import PointmillError
from pointmill.boxes import Boxes, rotate_z
from pointmill.detection.config import BoxAugmentation, class_numbers
from pointmill.detection.datasets.nuscenes import NuScenes
from pointmill.detection.inference import _with_motion, coder_of
from pointmill.detection.roi import closeup_inputs, corrected, corrections_to
from pointmill.detection.scans import LAG, scan_of
from pointmill.detection.simulation.traffic import LIDAR_MOUNT, Traffic
from pointmill.detection.spec import DetectionSpec
from pointmill.detection.train.augment import LabelledScan, ObjectDatabase, vary_objects, vary_scene
from pointmill.detection.train.plan import plan_detection
from pointmill.formats.boxes.plain import as_table, read_boxes
from pointmill.formats.drives.scan import TimedScan
from pointmill.formats.drives.sweeps import with_sweeps
from pointmill.formats.drives.tracks import read_tracks
from pointmill.formats.spreadsheet import write_table
from pointmill.geometry.overlap import box_of_points
from pointmill.outputs import Output


def planned(root, **network):
    request = {"data": {"path": str(root)}, "network": network}
    return DetectionSpec.for_experiment(plan_detection(request, 1))


@pytest.fixture(scope="module")
def spec(traffic):
    return planned(traffic)


@pytest.fixture(scope="module")
def frame(traffic):
    return NuScenes({"dataset": {"path": str(traffic)}}, "val")[1]


@pytest.fixture(scope="module")
def scene(frame, spec):
    values = np.hstack([frame.boxes.values, frame.boxes.velocities])
    return LabelledScan(
        scan_of(frame.cloud()), values, class_numbers(frame.boxes.names, spec.classes)
    )


def held_by_the_fast(scene, chosen=slice(None)):
    """The oldest sweeps' points that fast boxes hold, as they move and if they moved backwards."""
    values, old = scene.values[chosen], scene.scan[scene.scan[:, LAG] > 0.3]
    fast = values[np.hypot(*values[:, 7:].T) > 3] + np.array([0, 0, 0.2, 0.2, 0.2, 0, 0, 0, 0])
    return [(box_of_points(old, fast, sign * old[:, LAG]) >= 0).sum() for sign in (1, -1)]


def test_the_plan_records_the_sweeps_and_learns_velocities_where_it_can(spec, drives):
    assert (spec.sweeps.count, spec.sweeps.seconds, spec.network.velocity) == (10, 0.45, True)
    assert spec.attributes["pedestrian"] == ("pedestrian.standing", "pedestrian.moving")
    plain = planned(drives)
    assert (plain.sweeps.count, plain.network.velocity, plain.attributes) == (1, False, {})
    with pytest.raises(PointmillError, match="has no sweeps"):
        planned(drives, velocity=True)


def test_the_tables_give_the_velocities_that_were_simulated(frame):
    things = Traffic(0, 1).things(0.5)
    nearest = [
        np.hypot(*(things.values[:, :2] - own[:2]).T).argmin() for own in frame.on_map.true.values
    ]
    np.testing.assert_allclose(frame.on_map.true.velocities, things.velocities[nearest], atol=0.03)
    moving = np.char.endswith(frame.boxes.attributes, "moving")
    assert moving.any()
    assert (np.hypot(*frame.boxes.velocities[moving].T) > 0.5).all()


@pytest.mark.parametrize("seed", range(4))
def test_a_moving_box_keeps_its_trail_through_every_augmentation(scene, spec, seed):
    settings = BoxAugmentation(
        thinning=1, reverse=True, turn=3, object_turn=1, paste=25, occlusion=0
    )
    rng, (right, wrong) = np.random.default_rng(seed), held_by_the_fast(scene)
    assert right > 1.5 * wrong
    for varied in (
        vary_scene(scene, np.zeros(2), settings, rng)[0],
        vary_objects(scene, settings, rng),
    ):
        assert held_by_the_fast(varied)[0] == pytest.approx(right, rel=0.05)
    pasted = ObjectDatabase([scene], spec, settings).paste(scene, rng)
    new = pasted.values[len(scene.values) :]
    assert np.abs(rotate_z(new[:, 7:], -new[:, 6])[:, 1]).max() < 0.05  # all drive straight ahead
    right, wrong = held_by_the_fast(pasted, slice(len(scene.values), None))
    assert right > 1.5 * wrong


def test_one_sweep_teaches_no_velocity(scene):
    alone = replace(scene, scan=scene.scan[scene.scan[:, LAG] == 0])
    assert np.isnan(alone.without_unseen().values[:, 7:]).all()
    assert np.isfinite(scene.without_unseen().values).all()


@pytest.mark.parametrize("name", ["CenterPoint", "PointPillars"])
def test_a_code_gives_back_the_velocity(traffic, scene, name):
    coder, box = (
        coder_of(spec := planned(traffic, name=name)),
        scene.values[np.abs(scene.values[:, 7]).argmax()],
    )
    grid = spec.grid(box[0] - 8, box[1] - 8, 16, 16).coarser(2)
    targets = coder.encode(box[None], np.zeros(1, int), grid)
    codes = np.zeros((grid.rows * grid.columns * coder.boxes, coder.width))
    codes[targets.rows] = targets.codes
    flat = np.hstack(
        [np.where(targets.scores == 1, 9, -9), codes.reshape(len(targets.scores), -1)]
    ).T
    ((values, _, _),) = coder.candidates(flat, grid, 0.5, None)
    np.testing.assert_allclose(values[0, [0, 1, 7, 8]], box[[0, 1, 7, 8]], atol=1e-6)


def test_a_correction_gives_back_the_velocity(scene):
    rough = scene.values + np.random.default_rng(0).normal(0, 0.03, scene.values.shape)
    steps = np.insert(corrections_to(scene.values, rough), 7, 0, axis=1)
    np.testing.assert_allclose(corrected(rough, steps)[:, 7:], scene.values[:, 7:], atol=1e-9)


def test_the_drift_of_a_boxs_sides_shows_the_error_of_its_velocity(scene, spec):
    true = scene.values[(scene.counts > 500) & (scene.values[:, 3] > 4)]
    rough = true.copy()
    rough[:, 7:] += rotate_z(np.tile([-2.0, 0], (len(true), 1)), true[:, 6])
    settings = closeup_inputs(scene.scan, rough, np.zeros(len(true), int), spec)["settings"]
    wanted = corrections_to(true, rough)[:, 7]
    assert len(true) > 3
    assert np.median(np.abs(settings[:, -4] - wanted)) < 0.1 * np.abs(wanted).min()  # the near end


def test_a_drive_gets_the_sweeps_of_the_models_span():
    street, times = Traffic(1, 1), [0, 0.1, 0.2, 0.3, 0.9]
    scans = [TimedScan("", t, street.scan(t), street.vehicle(t) @ LIDAR_MOUNT) for t in times]
    clouds = [cloud for _, cloud in with_sweeps(scans, 10, 0.2)]
    assert [len(np.unique(own.fields["time_lag"])) for own in clouds] == [1, 2, 3, 3, 1]
    things = street.things(0.3).moved(np.linalg.inv(scans[3].pose))
    raised = clouds[3][clouds[3].xyz[:, 2] > -1.7]
    values = np.hstack([things.values + np.array([0, 0, 0, 0.2, 0.2, 0.2, 0]), things.velocities])
    assert (box_of_points(raised.xyz, values, raised.fields["time_lag"]) >= 0).mean() > 0.99
    unplaced = [replace(scan, pose=None) for scan in scans]
    assert all(cloud is scan.cloud for scan, cloud in with_sweeps(unplaced, 10, 0.2))


def test_a_root_and_a_keyframes_own_file_get_their_sweeps(fusion, traffic, frame, tmp_path, cli):
    status, _, said = cli("predict", fusion, traffic, "--score-threshold", 0, "--out", tmp_path)
    assert (status, len([*tmp_path.glob("*.json")])) == (0, 6)
    assert "single sweep" not in said
    saved = json.loads((tmp_path / f"{frame.scan_file.stem}.json").read_text())["boxes"]
    predictor = pointmill.Predictor(fusion, score_threshold=0)
    cameras = [(view.image, view.projection) for view in frame.views]
    for result in (*predictor(frame.scan_file), *predictor(frame.cloud(), cameras=cameras)):
        assert result.boxes[0].velocity == pytest.approx(saved[0]["velocity"], abs=1e-3)
    assert all(box.attribute for box in result.boxes if box.class_name == "car")


def test_a_single_sweep_is_never_taken_silently(fusion, frame, caplog):
    alone = pointmill.read(frame.scan_file)
    for result in pointmill.Predictor(fusion, score_threshold=0)([alone, alone]):
        assert result.boxes
        assert {box.velocity for box in result.boxes} == {None}
    assert caplog.text.count("single sweep, and the model has learnt from 10") == 1


def test_only_the_start_of_a_drive_may_lack_its_sweeps_in_silence(
    fusion, traffic, tmp_path, caplog
):
    root = shutil.copytree(traffic, tmp_path / "drives")
    scans = json.loads((table := root / "v1.0-mini/sample_data.json").read_text())
    first = next(own for own in scans if own["is_key_frame"] and own["fileformat"] == "pcd")
    first["prev"] = ""
    table.write_text(json.dumps(scans))
    pointmill.evaluate(fusion, root)
    assert "single sweep" not in caplog.text
    shutil.rmtree(root / "sweeps")
    pointmill.evaluate(fusion, root)
    assert caplog.text.count("single sweep") == 1


def test_a_scene_is_tracked_with_its_sweeps_and_images(fusion, traffic, tmp_path, cli):
    given = fusion, traffic, "--score-threshold", 0, "--out", (out := tmp_path / "tracks.jsonl")
    assert "Name one with --scene: scene-0103, simulated-0000" in cli("track", *given)[2]
    status, _, said = cli("track", *given, "--scene", "scene-0103")
    assert (status, "less accurate" in said) == (0, False)
    lines = [*read_tracks(out)]
    assert np.diff([line.time for line in lines]).tolist() == [0.5, 0.5]
    first = next(pointmill.Predictor(fusion, score_threshold=0)(traffic))
    assert first.path.name == lines[0].name
    np.testing.assert_allclose(lines[0].boxes.values[0, :3], first.boxes[0].center, atol=1e-3)
    with pointmill.view(traffic, scene="scene-0103", tracks=out, browser=False, wait=False, port=0):
        pass
    with pytest.raises(PointmillError, match="does not fit this drive"):
        pointmill.view(traffic, scene="simulated-0000", tracks=out, browser=False, wait=False)


@pytest.mark.parametrize("change", [lambda t: 1000 * t, lambda t: -t, lambda t: 1.6e9 - t])
def test_a_time_lag_that_is_no_age_in_seconds_is_refused(fusion, frame, change):
    cloud = frame.cloud()
    wrong = pointmill.PointCloud(cloud.xyz, {"time_lag": change(cloud.fields["time_lag"])})
    with pytest.raises(PointmillError, match="age in seconds"):
        next(pointmill.Predictor(fusion)(wrong))


def test_sweeps_older_than_the_model_knows_are_left_out(spec, scene):
    slow = scene.scan * np.float32([1, 1, 1, 1, 2, 1])
    assert spec.taken(slow)[:, LAG].max() == pytest.approx(0.6)


def test_each_door_tells_of_missing_sweeps(fusion, traffic, tmp_path, cli):
    root = shutil.copytree(traffic, tmp_path / "drives")
    min(root.glob("sweeps/LIDAR_TOP/scene-0103*")).unlink()
    for command, *more in (
        ["evaluate"],
        ["predict", "--out", tmp_path / "boxes"],
        ["predict", "--suffix", "nuscenes", "--out", tmp_path],
        ["track", "--scene", "scene-0103", "--out", tmp_path / "a.csv"],
    ):
        assert "is missing, so boxes are less accurate" in cli(command, fusion, root, *more)[2]


def test_a_table_keeps_velocities_and_attributes(frame, tmp_path):
    frame = replace(frame, boxes=frame.boxes[np.arange(len(frame.boxes))])
    frame.boxes.velocities[0] = np.nan
    write_table(Output.unrecorded(path := tmp_path / "a.csv"), as_table(frame.boxes))
    np.testing.assert_allclose(read_boxes(path).velocities, frame.boxes.velocities, atol=1e-4)
    assert read_boxes(path).attributes.tolist() == frame.boxes.attributes.tolist()
    path.write_text("x;y;z;l;w;h;yaw;class;VX (m/s);VY (m/s)\n1;2;3;4;2;1,5;0;car;-1,5;2\n")
    assert [box.velocity for box in read_boxes(path)] == [(-1.5, 2)]


def test_fine_tuning_keeps_the_order_of_the_same_classes(drives):
    shapes = {"Pedestrian": [1, 1, 2, -1], "Car": [4, 2, 2, -1]}
    request = {"data": {"path": str(drives)}}
    assert [*plan_detection(request, 1, inherited={"data": {"shapes": shapes}}).data.classes] == [
        *shapes
    ]


def test_a_box_that_reverses_fast_is_turned_round(spec):
    boxes = Boxes.of([[0, 0, 0, 4, 2, 2, 0.1]] * 3, ["car"] * 3)
    moving = _with_motion(boxes, np.array([[8, 0], [-8, 0], [-0.3, 0]]), spec)
    np.testing.assert_allclose(moving.values[:, 6], [0.1, 0.1 - np.pi, 0.1])
    assert moving.attributes.tolist() == ["vehicle.moving", "vehicle.moving", "vehicle.parked"]


def test_what_is_unknown_of_a_box_is_none():
    given = [
        pointmill.Box((1, 2, 3), (4, 2, 1), 0.5, "a"),
        pointmill.Box((1, 2, 3), (4, 2, 1), 0.5, "b", 0.5, (0, -2), 0, "parked"),
    ]
    assert list(Boxes.gather(given)) == given


def test_simulating_replaces_nothing(tmp_path, cli):
    (tmp_path / "mine.txt").write_text("kept")
    status, _, said = cli("simulate", tmp_path)
    assert (status, [own.name for own in tmp_path.iterdir()]) == (2, ["mine.txt"])
    assert "not empty" in said
    assert "2 scenes or more" in cli("simulate", tmp_path / "new", "--seconds", 1e9)[2]
