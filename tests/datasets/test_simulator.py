import numpy as np
import pytest

from pointmill.datasets.census import take_census
from pointmill.datasets.scenes import random_scene
from pointmill.datasets.simulator import scan, simulate
from pointmill.formats.memory import MemoryReader
from pointmill.formats.source import Hints, Source
from tests.clouds import with_points


def test_a_seed_gives_one_survey():
    np.testing.assert_array_equal(simulate(30, seed=1).xyz, simulate(30, seed=1).xyz)
    assert not np.array_equal(simulate(30, seed=1).xyz[:9], simulate(30, seed=2).xyz[:9])


def test_labels_agree_with_the_scene():
    rng = np.random.default_rng(0)
    scene = random_scene(120, rng)
    cloud = scan(scene, 8, rng)
    codes, (x, y, z) = cloud.fields["classification"], cloud.xyz.T
    height = z - scene.terrain.height(x, y)
    assert set(codes) == {1, 2, 5, 6, 7, 18}
    assert np.abs(height[codes == 2]).max() < 0.15
    assert np.median(height[codes == 6]) > 2.5
    assert height[codes == 5].min() > 0.1
    assert height[codes == 7].max() < 0


def test_only_vegetation_lets_a_pulse_through():
    fields = simulate(60).fields
    early = fields["return_number"] < fields["number_of_returns"]
    assert early.any()
    assert set(fields["classification"][early]) <= {5, 7, 18}


@pytest.mark.parametrize(("size", "density"), [(300, 0.2), (60, 80)])
def test_a_census_finds_the_density_despite_strays(size, density):
    cloud = with_points(simulate(size, density), [[1e5, 0, 0], [np.nan, 0, 0]])
    census = take_census(Source(MemoryReader(cloud), Hints()), 1, lambda _: None)
    assert census.density == pytest.approx(density, rel=0.35)
    assert census.bounds[1, 0] == 1e5
    assert census.codes.sum() == len(cloud)
