import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import pointmill
from pointmill.boxes import Boxes
from pointmill.detection.average_precision import plain_curves


def unpacked(archive, folder):
    """`extractall` takes seconds to check these thousands of paths."""
    folder.mkdir()
    with tarfile.open(archive) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            (folder / Path(member.name).name).write_bytes(tar.extractfile(member).read())
    return folder


@pytest.mark.slow
def test_kittis_own_evaluator_is_matched(shared, cli, tmp_path):
    oracle = shared / "data/kitti/eval_oracle"
    labels, results = (
        unpacked(oracle / f"{name}.tar.gz", tmp_path / name) for name in ("label_2", "results")
    )
    (labels / "007480.txt").unlink()  # the official figures leave the last frame out
    ours = json.loads(cli("evaluate", results, labels, "--json")[1])
    official = json.loads((oracle / "expected_ap.json").read_text())["ap"]
    for kind, name in {"2d": "detection", "bev": "detection_ground", "3d": "detection_3d"}.items():
        for level, cell in official[name].items():
            assert ours["ap"]["Car"][kind][level] == pytest.approx(cell["AP_R40"], abs=0.001)
            assert ours["ap11"]["Car"][kind][level] == pytest.approx(cell["AP_R11"], abs=0.001)
            assert ours["objects"]["Car"][level] == cell["n_gt"]


def cars(places, scores=1.0, name="car"):
    return Boxes.of([[x, 0, 0, 4, 2, 1.5, 0.3] for x in places], [name] * len(places), scores)


def ap(true, found):
    return plain_curves(true, found, ["car"], None)["car"]["3d"]["all"].ap


@pytest.mark.parametrize("count", [1, 3, 41, 100])
def test_boxes_score_100_against_themselves(count):
    frames = [cars(10 * np.arange(count)), cars([])]
    assert ap(frames, frames) == 100


def test_a_worked_example():
    """Right, a duplicate, right, and two objects missed: 1 to a quarter, then 2/3 to a half."""
    found = cars([0, 0.1, 10], [0.9, 0.8, 0.7])
    assert ap([cars([0, 10, 20, 30])], [found]) == pytest.approx(25 + 25 * 2 / 3)


def test_a_box_matches_only_in_its_own_frame():
    assert ap([cars([0]), cars([])], [cars([]), cars([0])]) == 0


def test_a_find_on_an_ignored_object_is_not_false():
    true = [cars([0]), cars([0], name="van")]
    assert ap(true, [cars([0], 0.5), cars([0], 0.9)]) == 100
    assert ap([cars([])], [cars([0])]) is None


def test_kitti_labels_with_no_camera_score_100_against_themselves(tmp_path):
    (labels := tmp_path / "label_2").mkdir()
    (labels / "000000.txt").write_text("Car 0 0 0 0 0 0 0 1.5 1.6 4 2 1.6 20 0.3\n")
    assert pointmill.evaluate(labels, labels).ap == {
        "Car": {"3d": {"all": 100}, "bev": {"all": 100}}
    }
