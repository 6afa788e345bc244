import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pointmill.config.experiment import Training
from pointmill.datasets.folder import Part
from pointmill.datasets.simulator import simulate
from pointmill.formats import open_cloud, write
from pointmill.loaders import cache, supply
from pointmill.loaders.crops import Crops, validation_windows
from pointmill.tasks.segmentation.spec import SegmentationSpec
from pointmill.tasks.segmentation.survey import Survey, fields_to_read

SPEC = SegmentationSpec(
    classes={"ground": [2], "vegetation": [5], "building": [6]},
    density=8,
    voxel_size=0.625,
    levels=4,
    neighbours=9,
    context_cell=2.5,
)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture
def tile(tmp_path, monkeypatch):
    monkeypatch.setenv("POINTMILL_CACHE", str(tmp_path / "cache"))
    write(tmp_path / "a.laz", simulate(100, 4))
    return tmp_path / "a.laz"


def prepare(part, pool, spec=SPEC):
    return cache.prepare(part, spec, (), pool, 2, lambda _: None)


def entries():
    return len(list(cache.cache_folder().iterdir()))


def test_training_sees_what_prediction_sees(tile, pool):
    survey = Survey(SPEC, 200, margin=0)
    sum(survey.load(open_cloud(tile).chunks(fields_to_read(SPEC), 1), (), pool, 1))
    direct, cached = survey.patch((0, 0))[0], prepare(Part(open_cloud(tile)), pool).read((0, 0), 11)

    def table(patch):
        rows = np.column_stack([patch.xyz - patch.xyz.min(axis=0), patch.fields.T, patch.heights.T])
        return np.column_stack([rows, patch.codes])[np.lexsort(patch.xyz.T)]

    np.testing.assert_allclose(table(cached), table(direct), rtol=1e-3, atol=1e-3)


def test_a_file_is_prepared_once_for_each_content_and_setting(tile, pool, monkeypatch):
    prepare(Part(open_cloud(tile)), pool)
    with monkeypatch.context() as patch:
        patch.setattr(Survey, "load", None)
        prepare(
            Part(open_cloud(tile), stop=0.5), pool, SPEC.model_copy(update={"classes": {"a": [1]}})
        )
    assert entries() == 1
    prepare(Part(open_cloud(tile)), pool, SPEC.model_copy(update={"voxel_size": 1.0}))
    write(tile, other := simulate(50, 4, seed=1))
    assert prepare(Part(open_cloud(tile)), pool).code_points.sum() == len(other)
    assert entries() == 3


def test_entries_unused_for_a_month_are_removed(tile, pool):
    prepare(Part(open_cloud(tile)), pool)
    cache.prune_cache()
    assert entries() == 1
    os.utime(next(cache.cache_folder().iterdir()), (0, 0))
    cache.prune_cache()
    assert entries() == 0


def test_the_strips_of_a_split_share_out_every_point(tile, pool):
    whole, west, east = (
        prepare(Part(open_cloud(tile), *ends), pool) for ends in [(), (0, 0.85), (0.85, 1)]
    )
    np.testing.assert_array_equal(west.code_points + east.code_points, whole.code_points)
    assert west.tallies()["x"].max() < east.tallies()["x"].min()
    assert len(west.read((0, 0), 11).xyz) == west.code_points.sum()
    scored = np.concatenate([w.codes for w in validation_windows([east], SPEC, 10**9, pool)])
    np.testing.assert_array_equal(np.bincount(scored, minlength=256), east.code_points)


def test_a_batch_depends_on_the_seed_and_the_step_alone(tile, pool):
    files = [prepare(Part(open_cloud(tile)), pool)]

    def points(seed, step):
        return Crops(files, SPEC, Training(seed=seed), pool).batch(step).inputs["points"].tobytes()

    assert points(0, 5) == points(0, 5)
    assert len({points(0, 5), points(0, 6), points(1, 5)}) == 3


def test_files_join_in_the_background_and_a_bad_one_is_passed_over(tile, pool, monkeypatch, caplog):
    write(gone := tile.with_name("gone.laz"), simulate(10))
    parts = [Part(open_cloud(tile)), Part(open_cloud(gone)), Part(open_cloud(tile), stop=0.5)]
    gone.unlink()
    files, last_done = supply.Supply(parts, SPEC, ()), threading.Event()
    files.prepare_until(bool, pool, 1, lambda _: None)
    assert len(files.ready) == 1

    def watched(*arguments):
        prepared = cache.prepare(*arguments)
        last_done.set()
        return prepared

    monkeypatch.setattr(supply, "prepare", watched)
    files.prepare_rest_in_background()
    assert last_done.wait(60)
    files.close()
    assert len(files.ready) == 2
    assert "gone.laz" in caplog.text
