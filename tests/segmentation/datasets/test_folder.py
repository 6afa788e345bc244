import numpy as np
import pytest

from pointmill import PointCloud
from pointmill.formats import write
from pointmill.segmentation.datasets.folder import Folder


def row_of_files(folder, count):
    for x in range(count):
        write(folder / f"{x:02}.laz", PointCloud(np.eye(3) + 10 * x))
    return {"data": {"path": folder}}


def stems(dataset):
    return [part.file.path.stem for part in dataset]


def test_the_easternmost_files_validate(tmp_path):
    cfg = row_of_files(tmp_path, 12)
    options = Folder(cfg, "train").choose_split(dict.fromkeys(range(12), np.array([90, 10])))
    cfg["dataset"] = {"options": options}
    assert stems(Folder(cfg, "val")) == ["10", "11"]
    assert stems(Folder(cfg, "train")) == [f"{x:02}" for x in range(10)]


def test_the_only_file_with_a_class_stays_in_training(tmp_path):
    points = {x: np.array([90, 10 * (x == 6)]) for x in range(7)}
    held_out = Folder(row_of_files(tmp_path, 7), "train").choose_split(points)["held_out"]
    assert held_out == ["05.laz", "04.laz"]


def test_a_few_files_each_give_up_a_strip(tmp_path):
    cfg = row_of_files(tmp_path, 2)
    assert Folder(cfg, "train").choose_split({0: np.ones(2)}) == {"held_out": []}
    assert [(part.start, part.stop) for part in Folder(cfg, "train")] == [(0, 0.85)] * 2
    assert [(part.start, part.stop) for part in Folder(cfg, "val")] == [(0.85, 1)] * 2


def test_a_folder_on_one_side_alone_is_used_whole(tmp_path):
    row_of_files(tmp_path, 1)
    cfg = {"data": {"train": [tmp_path], "val": ["elsewhere/"]}, "dataset": {"path": tmp_path}}
    assert [(part.start, part.stop) for part in Folder(cfg, "train")] == [(0, 1)]


@pytest.mark.parametrize(("split", "name"), [("pretrain", "Train"), ("val", "Validation")])
def test_split_folders_in_other_spellings(tmp_path, split, name):
    for folder in ("Train", "Validation", "test"):
        write(tmp_path / folder / f"{folder}.laz", PointCloud(np.eye(3)))
    assert stems(Folder({"data": {"path": tmp_path}}, split)) == [name]
