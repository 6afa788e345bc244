import numpy as np
import pytest

import pointmill
from pointmill import PointmillError
from tests.clouds import assert_same, save_with_classes

RNG = np.random.default_rng(0)
ROWS = np.column_stack([RNG.normal(0, 9, (20, 3)), RNG.random(20), np.arange(20)]).astype("f4")
FIELDS = {"intensity": ROWS[:, 3], "ring": ROWS[:, 4]}


def positive(width):
    """Rows in which no negative value gives the width away."""
    rows = np.random.default_rng(0).uniform(0, 10, (120, width)) + 100 * np.arange(width)
    return rows.astype("<f4")


@pytest.mark.parametrize(("name", "width"), [("a.bin", 4), ("a.pcd.bin", 5), ("renamed.BIN", 5)])
def test_a_sweep_shows_its_width(tmp_path, name, width):
    ROWS[:, :width].tofile(tmp_path / name)
    assert_same(pointmill.read(tmp_path / name), ROWS[:, :3], dict([*FIELDS.items()][: width - 3]))


@pytest.mark.parametrize(
    "values",
    [ROWS[:, :3], ROWS[:, :4].ravel()[:-1], ROWS[:, :4].astype("f8"), *map(positive, [3, 6, 8])],
)
def test_other_rows_are_not_misread(tmp_path, values):
    values.tofile(tmp_path / "a.bin")
    with pytest.raises(PointmillError, match="--columns"):
        pointmill.read(tmp_path / "a.bin")


def test_columns_name_other_rows(tmp_path):
    ROWS[:, :3].tofile(tmp_path / "a.bin")
    assert_same(pointmill.read(tmp_path / "a.bin", columns="x,y,z"), ROWS[:, :3], {})


@pytest.mark.parametrize("array", [ROWS[:, :4], np.asfortranarray(ROWS[:, :4]).astype(">f8")])
def test_a_plain_array_becomes_a_structured_one(tmp_path, small_chunks, array):
    np.save(tmp_path / "a.npy", array)
    results = save_with_classes(tmp_path / "a.npy", tmp_path / "b.npy")
    assert np.load(tmp_path / "b.npy").dtype.names == ("x", "y", "z", "intensity", "classification")
    fields = {"intensity": ROWS[:, 3], **results}
    assert_same(pointmill.read(tmp_path / "b.npy"), ROWS[:, :3], fields)


@pytest.mark.parametrize(
    ("array", "message"),
    [(ROWS[:, :3].T, "one point in each row"), (np.array([{}]), "not an array of numbers")],
)
def test_other_arrays_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(PointmillError, match=message):
        pointmill.read(tmp_path / "a.npy")
