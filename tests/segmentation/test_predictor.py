import os

import numpy as np
import pytest

import pointmill
from pointmill import PointCloud, PointmillError, Predictor
from pointmill.datasets.simulated.scanner import scan
from pointmill.datasets.simulated.site import Scene
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import Plot, Terrain
from pointmill.formats import write
from tests.clouds import codes_in, labels, moved, random_las, with_fields, with_points


def test_labels_scores_and_the_saved_file_agree(predictor, town_file, town, town_labels, tmp_path):
    for steps in (["save", "labels"], ["scores", "save"]):
        result = next(predictor(town_file))
        for step in steps:
            result.save(tmp_path) if step == "save" else getattr(result, step)
        np.testing.assert_array_equal(result.labels, town_labels)
        np.testing.assert_array_equal(codes_in(tmp_path / "town.laz"), town_labels)
    noise = np.isin(town.fields["classification"], [7, 18])
    np.testing.assert_allclose(result.scores.sum(axis=1), ~noise, atol=1e-5)
    np.testing.assert_array_equal(
        np.array([2, 5, 6])[result.scores.argmax(1)][~noise], town_labels[~noise]
    )


def test_existing_labels_do_not_reach_the_network(predictor, town, town_labels):
    codes = town.fields["classification"]
    cleared = with_fields(town, classification=np.where(np.isin(codes, [7, 18]), codes, 1))
    np.testing.assert_array_equal(labels(predictor, cleared), town_labels)


def test_a_round_shift_changes_no_label_and_no_stored_coordinate(
    predictor, town, town_labels, tmp_path
):
    write(tmp_path / "far.laz", moved(town, 500_000, 6_600_000))
    saved = pointmill.read(next(predictor(tmp_path / "far.laz")).save(tmp_path / "out"))
    np.testing.assert_array_equal(saved.fields["classification"], town_labels)
    np.testing.assert_array_equal(saved.xyz, pointmill.read(tmp_path / "far.laz").xyz)


def test_any_shift_changes_few_labels(predictor, town, town_labels):
    far = moved(town, 3_141_592.65, -2_718_281.83, 1414.21)
    assert (labels(predictor, far) == town_labels).mean() > 0.99


def test_a_shuffled_cloud_with_duplicates(predictor, town, town_labels, monkeypatch):
    monkeypatch.setattr("pointmill.formats.memory.CHUNK_POINTS", 9_000)
    order = np.random.default_rng(0).permutation(np.r_[: len(town), :2000])
    assert (labels(predictor, town[order]) == town_labels[order]).mean() > 0.999


def test_strays_barely_touch_the_rest(predictor, town, town_labels):
    middle = np.median(town.xyz, axis=0)
    strays = middle + np.array(
        [[1e5, 0, 0], [0, 0, -200], [0, 9, 1e9], [np.nan, 0, 0], [0, 1e300, 0]]
    )
    found = labels(predictor, with_points(town, strays))
    assert (found[: len(town)] == town_labels).mean() > 0.998
    assert set(found[-5:-2]) <= {2, 5, 6}
    assert found[-2:].tolist() == [0, 0]


def test_every_point_of_a_diagonal_strip_is_labelled(predictor):
    rng = np.random.default_rng(0)
    along = np.r_[rng.uniform(0, 500, 20_000), np.arange(700, 1415, 119)]
    xyz = np.column_stack([along, along + rng.uniform(-5, 5, len(along)), 0 * along])
    result = next(predictor(xyz))
    np.testing.assert_allclose(result.scores.sum(axis=1), 1, atol=1e-5)
    assert (result.labels[:20_000] == 2).mean() > 0.99


@pytest.mark.parametrize("offset", [0, 37, 64])
def test_a_wide_flat_roof_is_building_to_its_middle(predictor, offset):
    scene = Scene(Terrain(200), [Solid(Plot(100, 100, 120, 120), 8)])
    cloud = scan(scene, 4, np.random.default_rng(0))
    found, truth = labels(predictor, moved(cloud, offset, offset)), cloud.fields["classification"]
    middle = np.abs(cloud.xyz[:, :2] - 100).max(axis=1) < 15
    assert (found[middle] == 6).mean() > 0.99
    assert (found == truth).mean() > 0.99


def test_tile_size_barely_matters_and_threads_not_at_all(model, town, town_labels):
    assert (labels(Predictor(model, tile_size=32), town) == town_labels).mean() > 0.995
    np.testing.assert_array_equal(
        labels(Predictor(model, device="cpu", threads=1), town), town_labels
    )


def test_a_dense_cloud_gets_smaller_tiles(model, predictor, town, monkeypatch):
    halved = next(Predictor(model, device="cpu", tile_size=50)(town)).scores
    assert not np.array_equal(next(predictor(town)).scores, halved)
    monkeypatch.setattr("pointmill.segmentation.inference._TILE_POINTS", len(town) // 2)
    np.testing.assert_array_equal(next(predictor(town)).scores, halved)


def test_an_overfull_tile_is_taken_in_parts(predictor, town, town_labels, monkeypatch):
    monkeypatch.setattr("pointmill.segmentation.tiling.PATCH_POINTS", 40_000)
    agreement = (labels(predictor, town) == town_labels).mean()
    assert 0.97 < agreement < 1


def test_coordinates_alone_are_classified_with_a_warning(predictor, town, town_labels, caplog):
    assert (labels(predictor, town.xyz) == town_labels).mean() > 0.95
    assert "has no intensity or returns" in caplog.text
    labels(predictor, np.column_stack([town.xyz, town.fields["intensity"]]))
    assert "has no returns" in caplog.text


def test_noise_and_withheld_points_stay_as_they_are(model, predictor, tmp_path):
    las = random_las(tmp_path / "a.las", 3, count=5000)
    before, withheld = np.array(las.classification), np.array(las.withheld, bool)
    for keeper, kept in [(predictor, range(7, 32)), (Predictor(model, keep="none,9"), [9])]:
        after = pointmill.read(next(keeper(tmp_path / "a.las")).save(tmp_path / "b.las")).fields
        stays = withheld | np.isin(before, kept)
        np.testing.assert_array_equal(after["classification"][stays], before[stays])
        assert set(after["classification"][~stays]) <= {2, 5, 6}
        np.testing.assert_array_equal(after["withheld"], withheld)


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize("point_format", [1, 6])
def test_a_file_with_no_points_gives_an_empty_output(predictor, tmp_path, name, point_format):
    random_las(tmp_path / name, point_format, count=0)
    result = next(predictor(tmp_path / name))
    assert len(codes_in(result.save(tmp_path / "out"))) == 0
    assert result.scores.shape == (0, 3)


@pytest.mark.slow
def test_every_real_las_file_is_classified(model, shared, tmp_path):
    predictor = Predictor(model, tile_size=1000)  # these few points lie kilometres apart
    report = predictor.predict_files(shared / "data/formats/las", tmp_path)
    assert not report.failed
    for file in report.files:
        assert len(codes_in(file.output)) == file.points


def test_points_far_too_scattered_are_refused(predictor):
    with pytest.raises(PointmillError, match="--units"):
        labels(predictor, np.random.default_rng(0).uniform(0, 1e6, (30_000, 3)))


def test_inputs_are_checked_at_the_call(predictor):
    for given, message in [("gone.laz", "no such file"), (np.zeros((4, 2)), "N x 4"), (3, "a int")]:
        with pytest.raises(PointmillError, match=message):
            predictor([np.zeros((1, 3)), given])


def test_saving_harms_no_input_and_no_other_result(predictor, tmp_path):
    paths = [tmp_path / "a/tile.laz", tmp_path / "b/tile.laz"]
    for path in paths:
        write(path, PointCloud(np.eye(3)))
    (tmp_path / "link").symlink_to(tmp_path / "a")
    first, second = predictor(paths)
    for place in ("a", "b", "link" if os.name == "posix" else "A"):
        with pytest.raises(PointmillError, match="overwrite an input"):
            first.save(tmp_path / place)
    first.save(tmp_path / "out")
    with pytest.raises(PointmillError, match="would both be written"):
        second.save(tmp_path / "out")
