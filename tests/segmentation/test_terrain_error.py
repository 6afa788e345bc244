from contextlib import closing

import numpy as np
import pytest

from pointmill.segmentation.terrain_error import TerrainComparison


def error_of(xyz, reference, predicted):
    with closing(TerrainComparison([2], [2])) as comparison:
        comparison.add(xyz, np.asarray(reference), np.asarray(predicted))
        return comparison.error(1)


def test_ground_that_was_missed_far_from_any_found_still_counts():
    xy = np.random.default_rng(0).uniform(0, [1000, 50], (20_000, 2))
    xyz = np.column_stack([xy, 0.3 * np.maximum(xy[:, 0] - 300, 0)])
    error = error_of(xyz, np.full(len(xy), 2), np.where(xy[:, 0] < 300, 2, 1))
    assert error.rmse == pytest.approx(210 * (0.7 / 3) ** 0.5, rel=0.02)


def test_a_layer_of_grass_taken_for_the_ground():
    xy = np.random.default_rng(0).uniform(-100, 100, (20_000, 2))
    ground = np.column_stack([xy, xy @ [0.3, 0.1]])
    xyz, layers = np.vstack([ground, np.add(ground, [0, 0, 0.4])]), np.repeat([2, 3], len(xy))
    error = error_of(xyz, layers, layers[::-1])
    assert (error.rmse, error.p95) == pytest.approx((0.4, 0.4), rel=0.01)
    assert error_of(xyz, layers, layers).rmse == 0
    assert error_of(xyz, layers, 0 * layers) is None
    assert error_of(xyz, np.repeat([2, 9], len(xy)), np.full(len(xyz), 2)).p95 == 0


def test_lone_points_high_above_the_ground_count():
    xyz = np.pad(np.random.default_rng(0).uniform(0, 60, (8000, 2)), [(0, 0), (0, 1)])
    xyz[:9, 2] = 25
    assert error_of(xyz, np.where(xyz[:, 2], 5, 2), np.full(len(xyz), 2)).rmse > 0.3
