"""nuScenes' own scores and its file of results."""

import json
import shutil

import numpy as np
import pytest

import pointmill
from benchmarks.driving import write_imperfect
from pointmill import PointmillError
from pointmill.detection.datasets.nuscenes import NuScenes
from pointmill.formats.boxes.nuscenes import CLASSES
from pointmill.formats.boxes.plain import as_records
from pointmill.formats.boxes.submission import write_submission
from pointmill.outputs import Output

# What nuscenes-devkit gives for the same files, by benchmarks/peers/nuscenes_devkit.py.
DEVKIT = {0.1: (0.4436625, 0.6615128), 0.8: (0.2610368, 0.3498575)}


def frames_of(root):
    return list(NuScenes({"dataset": {"path": str(root)}}, "val"))


@pytest.fixture(scope="module")
def two_scenes(tmp_path_factory):
    return pointmill.simulate(tmp_path_factory.mktemp("d"), scenes=3, seconds=0.5, cameras=False)


@pytest.mark.parametrize("noise", DEVKIT)
def test_the_scores_are_the_devkits(two_scenes, tmp_path, noise):
    write_imperfect(two_scenes, path := tmp_path / "results.json", 0, noise)
    scores = pointmill.evaluate(path, two_scenes)
    assert (scores.map, scores.nds) == pytest.approx(DEVKIT[noise], abs=1e-6)


def test_the_truth_scores_fully_in_either_frame(traffic, tmp_path, cli):
    frames = frames_of(traffic)
    samples = [(own.on_map.token, own.on_map.true[own.on_map.counted]) for own in frames]
    write_submission(Output.unrecorded(tmp_path / "all.json"), samples, cameras=False)
    (tmp_path / "each").mkdir()
    for own in frames:
        records = as_records(own.boxes[own.on_map.counted])
        (tmp_path / f"each/{own.name}.json").write_text(json.dumps(records))
    for results in ("all.json", "each"):
        figures = json.loads(cli("evaluate", tmp_path / results, traffic, "--json")[1])
        present = [own for own in figures["nuscenes"]["classes"].values() if own["objects"]]
        assert len(present) > 7
        assert figures["map"] == pytest.approx(len(present) / 10)
        assert max(max(own["errors"].values()) for own in present) < 1e-3
    printed = cli("evaluate", tmp_path / "each", traffic, "--report", tmp_path / "a.html")[1]
    assert f"NDS {figures['nds']:.4f}" in printed
    assert f"<b>{100 * figures['nds']:.1f}</b>NDS" in (tmp_path / "a.html").read_text("utf-8")


def test_a_submission_scores_as_its_model_does(fusion, traffic, tmp_path, cli):
    model = fusion / "model"
    status, _, said = cli("predict", model, traffic, "--suffix", "nuscenes", "--out", tmp_path)
    assert status == 0
    assert "3 samples, from the validation split" in said
    written = json.loads((tmp_path / "submission.json").read_text())
    assert [*written["results"]] == [own.on_map.token for own in frames_of(traffic)]
    assert written["meta"]["use_camera"]
    arguments = "--suffix", "nuscenes", "--score-threshold", 0, "--out", tmp_path / "all.json"
    assert cli("predict", model, traffic / "v1.0-mini", *arguments)[0] == 0
    frame, samples = frames_of(traffic)[2], json.loads((tmp_path / "all.json").read_text())
    box = next(pointmill.Predictor(model, score_threshold=0)(frame.scan_file)).boxes[0]
    record, pose = samples["results"][frame.on_map.token][0], frame.on_map.pose
    np.testing.assert_allclose(record["translation"], (pose @ [*box.center, 1])[:3], atol=1e-3)
    np.testing.assert_allclose(record["velocity"], pose[:2, :2] @ box.velocity, atol=1e-3)
    np.testing.assert_allclose(record["size"], np.array(box.size)[[1, 0, 2]], atol=1e-3)
    assert record["detection_name"] in CLASSES


def test_a_submission_needs_a_dataset_and_its_classes(fusion, tiny_detector, traffic, tmp_path):
    scan = frames_of(traffic)[0].scan_file
    with pytest.raises(PointmillError, match="made from a whole dataset"):
        pointmill.Predictor(fusion).predict_files(scan, tmp_path, suffix="nuscenes")
    (mine := tmp_path / "mine.json").write_text("{}")
    with pytest.raises(PointmillError, match="overwrite"):
        pointmill.Predictor(tiny_detector).predict_files(traffic, mine, suffix="nuscenes")
    root = shutil.copytree(traffic, tmp_path / "cut")
    frames_of(root)[1].scan_file.unlink()
    with pytest.raises(PointmillError, match="LIDAR_TOP"):
        pointmill.Predictor(tiny_detector).predict_files(root, tmp_path / "o", suffix="nuscenes")
    assert not (tmp_path / "o/submission.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": [1, 0, 1]}, "no place, size or score"),
        ({"rotation": [0, 0, 0, 0]}, "no place, size or score"),
        ({"detection_name": "tram"}, "unknown class 'tram'"),
        ({"translation": [1, 2]}, "nor a submission"),
    ],
)
def test_a_faulty_submission_is_refused(traffic, tmp_path, change, message):
    write_imperfect(traffic, path := tmp_path / "results.json", 0, 0.1)
    tree = json.loads(path.read_text())
    next(iter(tree["results"].values()))[0].update(change)
    path.write_text(json.dumps(tree))
    with pytest.raises(PointmillError, match=message):
        pointmill.evaluate(path, traffic)


def test_a_sample_that_is_left_out_counts_as_missed(traffic, tmp_path, caplog):
    samples = [
        (own.on_map.token, own.on_map.true[own.on_map.counted]) for own in frames_of(traffic)
    ]
    write_submission(Output.unrecorded(path := tmp_path / "some.json"), samples[:2], cameras=False)
    assert 0.4 < pointmill.evaluate(path, traffic).map < 0.75
    assert "lacks 1 of the frames" in caplog.text
