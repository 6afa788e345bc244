import numpy as np
import pytest

import pointmill
from benchmarks.hard_scenes import CODES, scenes_of
from pointmill import PointmillError
from pointmill.config.experiment import experiment_of
from pointmill.datasets.entries import dataset_entries, open_dataset
from pointmill.datasets.simulated import hard, simulate
from pointmill.datasets.simulated.hard.planting import planted
from pointmill.geometry.tin import Tin


def test_every_kind_is_scored():
    assert set(CODES) == set(hard.KINDS)


@pytest.mark.parametrize("kind", hard.KINDS)
def test_a_scene_has_its_kind_and_repeats(kind):
    cloud, again = next(scenes_of(kind)), next(scenes_of(kind))
    np.testing.assert_array_equal(cloud.xyz, again.xyz)
    assert np.isfinite(cloud.xyz).all()
    assert (cloud.fields["classification"] == CODES[kind]).sum() > 30
    assert (cloud.fields["return_number"] <= cloud.fields["number_of_returns"]).all()


def test_planting_hides_the_ground_under_a_crop_and_moves_nothing_else(shared):
    real = pointmill.read(shared / "data/aerial/train/0484_6632_farm.laz")[::8]
    cloud = planted(real, hard.builders(["crops"]), np.random.default_rng(1))
    is_new = ~np.isin(*((own.xyz * 100).round() @ [1, 1e3 * np.pi, 0.1] for own in (cloud, real)))
    assert set(cloud.fields["classification"][is_new]) == {5}
    ground = real.xyz[real.fields["classification"] == 2]
    heights = cloud.xyz[is_new, 2] - Tin(ground).heights(cloud.xyz[is_new])[0]
    assert 0.8 < np.median(heights) < 3.6
    lost = len(ground) - (cloud.fields["classification"] == 2).sum()
    assert lost > 0.5 * is_new.sum() > 500
    brightness = cloud.fields["intensity"]
    assert 0.2 < np.median(brightness[is_new]) / np.median(brightness[~is_new]) < 5


def test_a_closed_canopy_loses_what_is_under_it_and_no_roof():
    cloud = simulate(80, 12)
    closed = hard.altered(cloud, ["closed_canopy"], np.random.default_rng(0))
    before, after = (np.bincount(own.fields["classification"]) for own in (cloud, closed))
    assert after[2] < before[2]
    assert 0.2 * before[5] < after[5] < 0.9 * before[5]
    assert after[6] > 0.9 * before[6]


def test_samples_take_turns_and_an_unknown_kind_is_named():
    def dataset(kinds):
        options = {"hard": kinds, "size": 50, "density": [8, 8], "style": "plain", "strays": 0}
        experiment = experiment_of({"data": {"train": [{"name": "Simulated", "options": options}]}})
        return open_dataset(experiment, dataset_entries(experiment.data, "train")[0], "train")

    scenes = dataset(["pylons+low_echoes", "cloud_layer"])
    chunks = (next(scenes[n].file.chunks(["classification"], 1)) for n in range(2))
    found = [{*chunk.fields["classification"]} & {7, 15, 18} for chunk in chunks]
    assert found == [{7, 15}, {18}]
    with pytest.raises(PointmillError, match="no kind hedge; use hedges"):
        dataset("hedge")
