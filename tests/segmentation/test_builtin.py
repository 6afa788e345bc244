"""The model `aerial`, and the options that surveyors use with it."""

import json
import os

import laspy
import numpy as np
import pytest
from scipy.interpolate import LinearNDInterpolator

import pointmill
from pointmill import PointCloud, PointmillError, Predictor
from pointmill.datasets.simulated import simulate
from pointmill.datasets.simulated.scanner import scan
from pointmill.datasets.simulated.site import Scene
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import Plot, Terrain
from pointmill.formats import write
from pointmill.runtime.bundle import BUILT_IN
from tests.clouds import labels, miou, with_fields, with_points
from tests.processes import python

HOUSE = "data/aerial/val/0931_6449_house.laz"


@pytest.fixture(scope="module")
def aerial():
    return Predictor("aerial")


def cleared(cloud):
    return with_fields(cloud, classification=np.ones(len(cloud), np.uint8))


def on_a_slope(density, size=200):
    """A roof 120 m wide and 8 m up, beside ground that climbs at 45 degrees."""
    terrain = Terrain(size)
    terrain.z += np.maximum(terrain.axis - 170, 0)[:, None]
    return scan(
        Scene(terrain, [Solid(Plot(90, 100, 120, 120), 8)]), density, np.random.default_rng(0)
    )


def test_it_is_small_and_a_folder_of_its_name_does_not_hide_it(cli, town, tmp_path, monkeypatch):
    assert sum(path.stat().st_size for path in BUILT_IN.rglob("*")) < 10e6
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "aerial/a.laz", town[:5000])
    assert cli("predict", "aerial", "aerial", "--out", "out/")[0] == 0
    assert json.loads(cli("inspect", "aerial", "--json")[1])["kind"] == "dataset"
    assert pointmill.evaluate("./aerial/", "aerial").miou == 100


@pytest.mark.parametrize("density", [0.3, 1, 10])
def test_one_model_serves_every_density(aerial, density):
    for cloud in (
        simulate(min(300, 300 / density**0.5), density, seed=7),
        on_a_slope(min(density, 3)),
    ):
        found, truth = next(aerial(cloud.xyz)).labels, cloud.fields["classification"]
        for code in (2, 6):
            assert (found[truth == code] == code).mean() > 0.9
        assert (found[truth == 1] == 6).sum() <= 0.15 * (truth == 1).sum()


def test_strays_in_a_real_tile_become_noise_and_move_no_other_label(aerial, shared):
    cloud, rng = cleared(pointmill.read(shared / HOUSE)), np.random.default_rng(0)
    strays = cloud.xyz[rng.choice(len(cloud), 40)]
    strays[:20, 2] = cloud.xyz[:, 2].min() - np.geomspace(5, 300, 20)
    strays[20:, 2] = cloud.xyz[:, 2].max() + np.geomspace(20, 900, 20)
    clean, noisy = (result.labels for result in aerial([cloud, with_points(cloud, strays)]))
    assert noisy[len(cloud) :].tolist() == [7] * 20 + [18] * 20
    assert (noisy[: len(cloud)] == clean).mean() > 0.99
    assert np.isin(clean, [7, 18]).mean() < 1e-4


def test_a_sheet_of_multipath_echoes_is_noise_but_a_courtyard_is_ground(aerial):
    wings = [(100, 85, 45, 15), (100, 115, 45, 15), (85, 100, 15, 15), (115, 100, 15, 15)]
    scene = Scene(Terrain(200), [Solid(Plot(*wing), 18) for wing in wings])
    xyz = scan(scene, 1, np.random.default_rng(0)).xyz
    echoes = xyz[np.abs(xyz[:, :2] - 40).max(axis=1) < 6] - [0, 0, 25]
    real, found = np.split(next(aerial(np.vstack([xyz, echoes]))).labels, [len(xyz)])
    assert set(found) == {7}
    assert 7 not in real
    assert (real[np.abs(xyz[:, :2] - 100).max(axis=1) < 5] == 2).mean() > 0.9


def test_overlap_points_are_classified_and_keep_their_flag(aerial, town, tmp_path):
    write(path := tmp_path / "a.laz", cleared(town))
    las = laspy.read(path)
    las.overlap = flags = np.arange(len(town)) % 2
    las.write(path)
    result = laspy.read(next(aerial(path)).save(tmp_path / "b.laz"))
    np.testing.assert_array_equal(result.overlap, flags)
    assert (result.classification == town.fields["classification"])[flags == 1].mean() > 0.95


@pytest.mark.parametrize(("units", "metres"), [("m", 1), ("ft", 0.3048)])
def test_heights_are_above_the_ground_found_also_in_the_middle_of_a_wide_roof(
    tmp_path, units, metres
):
    cloud = with_points(on_a_slope(3), [[np.nan, 0, 0]])
    write(tmp_path / "a.ply", PointCloud(cloud.xyz / metres))
    result = next(Predictor("aerial", height=True, units=units)(tmp_path / "a.ply"))
    fields = pointmill.read(result.save(tmp_path / "b.ply")).fields
    heights, middle = (
        fields["height_above_ground"] * metres,
        np.abs(cloud.xyz[:, :2] - 95).max(axis=1) < 30,
    )
    ground = cloud.xyz[fields["classification"] == 2]
    below = LinearNDInterpolator(ground[:, :2], ground[:, 2])(cloud.xyz[middle, :2])
    assert np.percentile(np.abs(heights[fields["classification"] == 2]), 99.9) < 0.1
    assert np.median(heights[middle]) == pytest.approx(np.median(8 - below), abs=0.5)
    assert np.median(heights[middle]) > 7
    assert np.isnan(heights[-1])


@pytest.mark.parametrize(
    ("option", "limits"), [("--split-vegetation", (0.5, 1.5)), ("--vegetation-heights=1,6", (1, 6))]
)
def test_vegetation_is_split_by_those_heights(cli, aerial, town_file, tmp_path, option, limits):
    assert cli("predict", "aerial", town_file, "--out", tmp_path, option, "--height")[0] == 0
    fields, plain = pointmill.read(tmp_path / "town.laz").fields, next(aerial(town_file)).labels
    layers = 3 + np.digitize(fields["height_above_ground"], limits)
    np.testing.assert_array_equal(fields["classification"], np.where(plain == 5, layers, plain))
    assert {3, 4, 5} < set(fields["classification"])


@pytest.mark.parametrize("heights", ["2,1", "1", "low,high", (1, np.nan)])
def test_heights_that_cannot_split_are_refused(heights):
    with pytest.raises(PointmillError, match="two rising heights"):
        Predictor("aerial", split_vegetation=heights)


def test_files_unlike_the_training_data_get_a_warning(aerial, town, shared, caplog):
    sweep = min((shared / "data/semantickitti").rglob("*.bin"))
    for cloud, said in [
        (town, None),
        (shared / "data/ahn/train/dike_water.laz", None),
        (sweep, "a scan from the ground"),
        (town.xyz / 10, "points per m²"),
    ]:
        caplog.clear()
        assert len(next(aerial(cloud)).labels)
        assert (said in caplog.text) if said else ("the model is for" not in caplog.text)


@pytest.mark.slow
def test_the_terrain_error_is_that_of_an_independent_script(shared, tmp_path):
    reference = shared / "data/aerial/val"
    evaluations = [
        pointmill.evaluate("aerial", reference, save=tmp_path),
        pointmill.evaluate("aerial", reference, save=tmp_path),
        pointmill.evaluate(tmp_path, reference),
    ]
    script, env = shared / "tools/score_ground.py", os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    lines = python(script, reference, tmp_path, check=True, env=env).stdout
    expected = [float(line.split()[-1]) for line in lines.splitlines()]
    for evaluation in evaluations:
        found = [error.rmse for error in (*evaluation.terrains.values(), evaluation.terrain)]
        assert found == pytest.approx(expected, rel=0.03, abs=0.002)


@pytest.mark.usefixtures("without_export")
def test_fine_tuning_starts_from_what_it_knows(small_survey, tmp_path, caplog):
    classes = {"Ground": 2, "plants": 5, "building": 6}
    pointmill.train(small_survey, out=tmp_path, init="aerial", classes=classes, steps=2)
    assert float(caplog.text.split("validation mIoU ")[-1].split()[0]) > 80
    assert "init: aerial" in (tmp_path / "config.yaml").read_text()


def test_scattered_noise_moves_no_class_and_is_no_ground(aerial, cases):
    truth = pointmill.read(cases / "truth.laz")
    codes, noisy = truth.fields["classification"], pointmill.read(cases / "scattered_noise_500.laz")
    found, clean = labels(aerial, noisy), labels(aerial, cases / "clean.laz")
    assert miou(found[: len(codes)], codes) > miou(clean, codes) - 3
    assert noisy.xyz[np.isin(found, [2, 9]), 2].min() > truth.xyz[:, 2].min() - 1
