"""`predict` on bags gives what it gives on the same scans as files."""

import csv
import json

import numpy as np
import pytest

import pointmill
from pointmill.cloud import PointCloud
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.errors import PointmillError
from pointmill.formats import write
from pointmill.formats.drives.bag import open_bag
from pointmill.formats.source import ReadOptions
from pointmill.visualization.colours import colours_of
from tests.bags.recorder import START, Recorder, pose, records, write_bag
from tests.bags.test_mcap import messages_in

POSES = [pose(x=number) for number in range(3)]
STEMS = [f"run_1700000000.{tenths}00000000" for tenths in range(3)]
ENGINE = "--engine", "onnxruntime"


def as_recorded(cloud):
    return PointCloud(cloud.xyz.astype("f4"), {"intensity": cloud.fields["intensity"]})


@pytest.fixture(scope="module")
def scans():
    return [as_recorded(simulate_drive(seed)[0]) for seed in (20, 21, 22)]


@pytest.fixture(scope="module")
def drive(scans, tmp_path_factory):
    return write_bag(tmp_path_factory.mktemp("drive") / "run", scans, POSES)


@pytest.fixture(scope="module")
def finder(detector):
    return pointmill.Predictor(detector.model_dir, engine="onnxruntime", score_threshold=0.1)


@pytest.fixture(scope="module")
def boxes(finder, scans):
    found = [result.to_dict()["boxes"] for result in finder(scans)]
    assert all(found)
    return found


@pytest.fixture(scope="module")
def patches(town):
    xyz = town.xyz - town.xyz.min(axis=0)
    whole = as_recorded(PointCloud(xyz, town.fields))
    return [whole[(xyz[:, 0] // 30 == n) & (xyz[:, 1] < 30)] for n in range(3)]


@pytest.fixture
def flight(patches, tmp_path):
    return write_bag(tmp_path / "run.bag", patches, POSES)


@pytest.fixture(scope="module")
def labels(predictor, patches):
    found = [result.labels for result in predictor(patches)]
    assert len(np.unique(np.concatenate(found))) > 1
    return found


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_boxes_of_a_bag_from_the_command_line(cli, detector, drive, boxes, tmp_path):
    out, model = tmp_path / "boxes.jsonl", detector.model_dir
    options = "--score-threshold", 0.1, "--topic", "/points", "--json", *ENGINE
    status, printed, _ = cli("predict", model, drive, "--out", out, *options)
    [file] = json.loads(printed)["files"]
    assert (status, file["scans"], file["output"]) == (0, 3, str(out))
    assert file["warnings"] == [f"{drive}: the poses come from /tf, from lidar to odom."]
    lines = lines_of(out)
    assert [line["boxes"] for line in lines] == boxes
    assert [line["time"] - START / 1e9 for line in lines] == pytest.approx([0, 0.1, 0.2], abs=1e-6)


def test_every_form_of_boxes(finder, drive, boxes, tmp_path):
    for suffix in (None, "mcap", "json", "csv"):
        report = finder.predict_files(drive, tmp_path, suffix=suffix)
        assert "3 scans of 1 bag" in report.summary(tmp_path)
    assert [line["boxes"] for line in lines_of(tmp_path / "run.jsonl")] == boxes
    assert [json.loads((tmp_path / f"{s}.json").read_text())["boxes"] for s in STEMS] == boxes
    found = messages_in(tmp_path / "run.mcap")["/pointmill/detections"]
    assert [len(message.detections) for message in found] == [*map(len, boxes)]
    with (tmp_path / "run.csv").open(encoding="utf-8-sig") as stream:
        scores = [float(row["score"]) for row in csv.DictReader(stream)]
    assert scores == [box["score"] for scan in boxes for box in scan]


def test_a_result_for_each_scan_in_order(finder, drive, scans, boxes, tmp_path):
    for inputs in ([scans[2], drive, scans[0]], iter([scans[2], drive, scans[0]])):
        results = list(finder(inputs))
        assert [r.to_dict()["boxes"] for r in results] == [boxes[2], *boxes, boxes[0]]
    assert results[0].scan is None
    np.testing.assert_allclose(results[2].scan.pose, POSES[1])
    assert results[2].save(tmp_path).name == f"{STEMS[1]}.json"
    assert not next(finder(drive, score_threshold=1)).boxes


def test_a_batch_goes_on_past_a_bad_bag(cli, detector, scans, tmp_path):
    (tmp_path / "in").mkdir()
    write_bag(tmp_path / "in/good.bag", scans[:1])
    write_bag(tmp_path / "in/other", scans[:1], storage="db3")
    (tmp_path / "in/bad.bag").write_text("not a bag at all")
    write(tmp_path / "scan.pcd", scans[0])
    inputs, out = (tmp_path / "in", tmp_path / "scan.pcd"), tmp_path / "out"
    status, printed, said = cli("predict", detector.model_dir, *inputs, "--out", out, *ENGINE)
    assert status == 2
    assert "1 file and 2 scans of 2 bags" in printed
    assert "bad.bag: it does not start as" in said
    assert {p.name for p in out.glob("[!.]*")} == {"good.jsonl", "other.jsonl", "scan.json"}


def test_neither_a_bag_nor_an_edited_result_is_replaced(finder, scans, tmp_path):
    bag = write_bag(tmp_path / "run", scans[:1])
    before = (inner := bag / "run.mcap").read_bytes()
    for given in (bag, bag / "metadata.yaml"):
        [failed] = finder.predict_files(given, inner, overwrite=True).failed
        assert "would overwrite an input" in failed.error
    with pytest.raises(PointmillError, match="would overwrite an input"):
        finder.predict_files(inner, inner, overwrite=True)
    assert inner.read_bytes() == before
    (out := tmp_path / "a.jsonl").write_text("mine")
    assert "--overwrite" in finder.predict_files(bag, out).failed[0].error
    assert out.read_text() == "mine"


def test_the_results_of_two_topics_stay_apart(finder, scans, tmp_path):
    with Recorder(path := tmp_path / "run.bag") as bag:
        for topic in ("/front/points", "/rear"):
            bag.points(0, records(scans[0].xyz), topic)
    assert "--topic one of" in finder.predict_files(path, tmp_path / "out").failed[0].error
    for topic in ("/front/points", "/rear"):
        finder.predict_files(path, tmp_path / "out", topic=topic)
    names = {path.name for path in tmp_path.glob("out/*.jsonl")}
    assert names == {"run_front_points.jsonl", "run_rear.jsonl"}
    with pytest.raises(PointmillError, match="No input is a ROS bag"):
        finder(scans[0], topic="/rear")


def test_classes_as_mcap(cli, model, predictor, flight, patches, labels, tmp_path):
    out = tmp_path / "classes.mcap"
    status, printed, said = cli("predict", model, flight, "--out", out, "--json", *ENGINE)
    [file] = json.loads(printed)["files"]
    assert (status, file["scans"], file["points"]) == (0, 3, sum(map(len, patches)))
    assert file["class_counts"]["ground"] == (np.concatenate(labels) == 2).sum()
    assert said.count("less accurate") == 1
    for number, scan in enumerate(open_bag(out, ReadOptions())):
        fields = scan.cloud.fields
        np.testing.assert_array_equal(scan.cloud.xyz, patches[number].xyz)
        np.testing.assert_array_equal(fields["intensity"], patches[number].fields["intensity"])
        np.testing.assert_array_equal(fields["classification"], labels[number])
        colours = colours_of(labels[number], predictor._classifier.spec.scheme)
        np.testing.assert_array_equal([fields[c] for c in ("red", "green", "blue")], colours.T)
        np.testing.assert_allclose(scan.pose, POSES[number])
    assert number == 2


def test_classes_as_files_are_made_once(predictor, flight, labels, tmp_path):
    out = tmp_path / "out"
    [first] = predictor.predict_files(flight, out).files
    files = sorted(out.glob("*.pcd"))
    assert [file.stem for file in files] == STEMS
    np.testing.assert_equal([pointmill.read(f).fields["classification"] for f in files], labels)
    [again] = predictor.predict_files(flight, out).files
    assert (again.status, again.changes) == ("skipped", first.changes)
    files[1].unlink()
    written = files[0].stat().st_mtime_ns
    assert predictor.predict_files(flight, out).files[0].status == "done"
    assert (files[1].exists(), files[0].stat().st_mtime_ns) == (True, written)


def test_classes_from_python(predictor, flight, patches, labels, tmp_path):
    results = list(predictor(flight))
    np.testing.assert_equal([result.labels for result in results], labels)
    np.testing.assert_array_equal(results[1].scan.cloud.xyz, patches[1].xyz)
    assert results[1].save(tmp_path / "out").name == f"{STEMS[1]}.pcd"


@pytest.mark.parametrize("out", ["out.mcap", "out/"])
def test_added_fields_and_empty_scans(model, patches, tmp_path, out):
    bag = write_bag(tmp_path / "run.bag", [patches[0][:0], patches[0], patches[0][:0]])
    options = {"confidence": True, "normalize": True, "engine": "onnxruntime"}
    with pointmill.Predictor(model, format=None if "." in out else "laz", **options) as predictor:
        assert not predictor.predict_files(bag, tmp_path / out).failed
    if "." in out:
        clouds = [scan.cloud for scan in open_bag(tmp_path / out, ReadOptions())]
    else:
        clouds = [pointmill.read(file) for file in sorted(tmp_path.glob("out/*.laz"))]
    assert [*map(len, clouds)] == [0, len(patches[0]), 0]
    fields = clouds[1].fields
    assert np.median(np.abs(clouds[1].xyz[fields["classification"] == 2, 2])) < 0.1
    np.testing.assert_allclose(fields["elevation"], patches[0].xyz[:, 2], atol=1e-3)
    assert fields["class_confidence"].min() > 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "a.laz"], "give a folder, or a name that ends in .mcap"),
        (["--out", "a", "--grid", "50"], "--grid does not apply to a ROS bag"),
        (["--out", "a", "--suffix", "json"], "give --suffix mcap"),
    ],
)
def test_wrong_calls(cli, model, flight, monkeypatch, tmp_path, options, message):
    monkeypatch.chdir(tmp_path)
    status, _, said = cli("predict", model, flight, *options, *ENGINE)
    assert (status, message in said) == (2, True)
    assert list(tmp_path.iterdir()) == [flight]


def test_inspect_describes_a_bag(cli, drive, scans):
    found = json.loads(cli("inspect", drive, "--json")[1])
    points = found["topics"]["/points"]
    assert (found["kind"], found["topics"]["/tf"]["messages"]) == ("bag", 3)
    assert (points["scans"], points["rate"], points["points"]) == (3, 10, len(scans[0]))
    assert "poses: /tf" in cli("inspect", drive)[1]


@pytest.mark.parametrize(
    "command", ["convert", "raster", "evaluate", pytest.param("train", marks=pytest.mark.slow)]
)
def test_other_commands_say_that_it_is_a_bag(cli, model, drive, tmp_path, command):
    for bag in (drive, drive / "run.mcap"):
        rest = (model, bag) if command == "evaluate" else (bag, "--out", tmp_path / "out")
        status, _, said = cli(command, *rest)
        assert (status, "this is a ROS bag" in said) == (2, True), said
