from pathlib import Path
from types import SimpleNamespace

import numpy as np

from pointmill.datasets.folder import split_by_place, training_files


def row_of_files(count):
    bounds = [np.array([[x, 0, 0], [x + 1, 1, 1]]) for x in range(count)]
    return [
        SimpleNamespace(path=Path(f"{x}.laz"), count=100, claimed_bounds=box)
        for x, box in enumerate(bounds)
    ]


def test_the_easternmost_files_validate():
    files = row_of_files(12)
    split = split_by_place(files, {file.path: np.array([90, 10]) for file in files})
    assert [part.file.path.stem for part in split.val] == ["11", "10"]
    assert len(split.train) == 10


def test_the_only_file_with_a_class_stays_in_training():
    files = row_of_files(7)
    points = {file.path: np.array([90, 10 * (file is files[-1])]) for file in files}
    assert Path("6.laz") in [part.file.path for part in split_by_place(files, points).train]


def test_a_few_files_each_give_up_a_strip():
    files = row_of_files(2)
    split = split_by_place(files, {file.path: np.array([90, 10]) for file in files})
    assert [(part.start, part.stop) for part in split.train] == [(0, 0.85)] * 2
    assert [(part.start, part.stop) for part in split.val] == [(0.85, 1)] * 2


def test_split_folders_in_other_spellings_and_never_the_test_folder(tmp_path):
    for folder in ("Train", "Validation", "test"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{folder}.laz").touch()
    assert [[p.stem for p in paths] for paths in training_files(tmp_path)] == [
        ["Train"],
        ["Validation"],
    ]
