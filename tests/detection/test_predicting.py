import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import pointmill
from pointmill import PointmillError
from pointmill.boxes import Boxes
from pointmill.formats import write
from pointmill.formats.boxes.plain import read_boxes
from pointmill.geometry.overlap import bev_iou
from pointmill.pipelines import ObjectDetection
from tests.processes import python


@pytest.fixture(scope="module")
def finder(detector):
    return pointmill.Predictor(detector.model_dir, device="cpu", engine="onnxruntime")


@pytest.fixture(scope="module")
def scan(drives):
    return drives / "val/16.pcd"


@pytest.fixture(scope="module")
def points(scan):
    return np.column_stack([(cloud := pointmill.read(scan)).xyz, cloud.fields["intensity"]])


def values(boxes):
    return Boxes.gather(boxes).values


def test_it_learns_and_evaluate_agrees_with_training_and_with_its_saved_results(
    detector, drives, cli, tmp_path
):
    said = cli("evaluate", detector.folder, drives, "--save", tmp_path / "found", "--json")[1]
    ap = json.loads(said)["ap"]["Car"]["3d"]["all"]
    assert ap > 50
    assert ap == pytest.approx(detector.metrics["ap"]["Car"]["3d"]["all"], abs=0.5)
    assert pointmill.evaluate(tmp_path / "found", drives).ap["Car"]["3d"]["all"] == pytest.approx(
        ap, abs=0.5
    )
    assert "Bird's-eye AP" in cli("evaluate", detector.folder, drives, "--iou", 0.7)[1]


def test_box_files_score_100_against_themselves(drives):
    ap = pointmill.evaluate(drives / "val", drives).ap
    assert ap == {name: {"3d": {"all": 100}, "bev": {"all": 100}} for name in ("Car", "Pedestrian")}


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_one_graph_matches_pytorch_at_any_point_count(detector, points, engine):
    finder, rng = pointmill.Predictor(detector.folder, engine=engine), np.random.default_rng(0)
    pipeline = ObjectDetection(detector.folder, device="cpu")
    for count in (1, 17, 4_097, 100_000):
        some = points[rng.integers(len(points), size=count)]
        expected = pipeline.run_inference({"point": some})
        assert_allclose(values(next(finder(some)).boxes), values(expected), atol=2e-3)
    assert expected


def test_any_format_scale_and_stray_gives_the_same_boxes(finder, scan, points, tmp_path):
    boxes = next(finder(scan, score_threshold=0.5)).boxes
    assert boxes == sorted(boxes, key=lambda box: -box.score) != []
    strays = [[np.nan, 0, 0, 0.3], [1e5, 0, 0, 0.3], [9, 0, -200, 0.3]]
    write(
        tmp_path / "a.laz",
        pointmill.PointCloud(points[:, :3], {"intensity": (points[:, 3] * 60000).astype("u2")}),
    )
    for given in (np.vstack([points[::-1], strays]), tmp_path / "a.laz", points[:, :3]):
        found = values(next(finder(given, score_threshold=0.2)).boxes)
        assert (bev_iou(values(boxes), found).max(axis=1) > 0.6).all()


def test_results_save_in_every_form(finder, scan, tmp_path):
    result = next(finder(scan))
    for name in ("a.json", "a.csv"):
        assert_allclose(
            read_boxes(result.save(tmp_path / name)).values, values(result.boxes), atol=1e-4
        )
    assert (np.asarray(Image.open(result.save(tmp_path / "a.png"))) == (0, 114, 178)).all(2).any()
    with pytest.raises(PointmillError, match="need its calibration"):
        result.save(tmp_path / "a.txt")
    with pytest.raises(PointmillError, match="score_threshold must be"):
        finder(scan, score_threshold=30)


def test_an_unknown_class_is_named_with_its_line(detector, drives, cli, tmp_path):
    shutil.copytree(drives / "val", data := tmp_path / "val")
    lines = (data / "16.csv").read_text().splitlines()
    (data / "16.csv").write_text("\n".join([*lines[:2], "9,0,0,4,2,2,0,Cra,1", *lines[2:]]))
    status, table, said = cli("evaluate", detector.folder, data)
    assert (status, "3 frames" in table, "16.csv, line 3: unknown class 'Cra'" in said) == (
        2,
        True,
        True,
    )
    assert cli("evaluate", detector.folder, data, "--class", "car=Car,Cra")[0] == 0


def test_a_model_for_the_other_task_is_refused(detector, drives, small_survey):
    with pytest.raises(PointmillError, match="is for detection"):
        pointmill.evaluate(detector.folder, small_survey)
    with pytest.raises(PointmillError, match="is for segmentation"):
        pointmill.evaluate("aerial", drives)
    with pytest.raises(PointmillError, match="tile_size does not apply to detection"):
        pointmill.evaluate(detector.folder, drives, tile_size=50)


def test_a_bundle_needs_no_pytorch(detector, scan):
    script = "import sys; sys.modules['torch'] = None; import pointmill as p; print(next(p.Predictor(sys.argv[1])(sys.argv[2])))"  # noqa: E501
    assert " boxes)" in python("-c", script, detector.model_dir, scan, check=True).stdout


@pytest.mark.slow
def test_inspect_and_bench_know_detection(detector, drives, scan, cli):
    assert json.loads(cli("inspect", drives, "--json")[1])["splits"]["val"]["frames"] == 4
    assert "shapes" in json.loads(cli("inspect", detector.model_dir, "--json")[1])
    for sample in ([], [scan]):
        figures = json.loads(cli("bench", detector.folder, *sample, "--device", "cpu", "--json")[1])
        assert [engine["agrees"] for engine in figures["engines"]] == [True, True]


def test_kittis_root_stands_for_its_scans(tiny_detector, few_kitti):
    names = [result.path.stem for result in pointmill.Predictor(tiny_detector)(few_kitti)]
    assert names == ["000001", "000007", "000008", "000010"]
