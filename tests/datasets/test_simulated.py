import numpy as np
import pytest

from pointmill import PointmillError
from pointmill.config.tree import Tree
from pointmill.datasets import DATASET_REGISTRY
from pointmill.datasets.file_stats import collect_stats
from pointmill.datasets.simulated import simulate
from pointmill.datasets.simulated.photogrammetry import photogrammetric
from pointmill.datasets.simulated.scanner import scan
from pointmill.datasets.simulated.scenes import random_scene
from pointmill.datasets.simulated.site import Scene
from pointmill.datasets.simulated.site import Tree as Plant
from pointmill.datasets.simulated.solids import Solid, wire
from pointmill.datasets.simulated.strays import with_strays
from pointmill.datasets.simulated.terrain import Landform, Plot, Terrain
from pointmill.datasets.simulated.transplant import transplant
from pointmill.formats.memory import MemoryReader
from pointmill.formats.source import ReadOptions, Source
from tests.clouds import with_points


def test_a_seed_gives_one_survey():
    np.testing.assert_array_equal(simulate(30, seed=1).xyz, simulate(30, seed=1).xyz)
    assert not np.array_equal(simulate(30, seed=1).xyz[:9], simulate(30, seed=2).xyz[:9])


def test_labels_agree_with_the_scene():
    rng = np.random.default_rng(0)
    scene = random_scene(120, rng)
    cloud = with_strays(scan(scene, 8, rng), 1e-4, rng)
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
    census = collect_stats(Source(MemoryReader(cloud), ReadOptions()), 1, lambda _: None)
    assert census.density == pytest.approx(density, rel=0.35)
    assert census.bounds[1, 0] == 1e5
    assert census.codes.sum() == len(cloud)


def points_of(name, split="train", index=0, **entry):
    dataset = DATASET_REGISTRY.get(name)(Tree.of({"dataset": {"name": name, **entry}}), split)
    source = dataset[index].file
    return source.reader.identity(), next(source.chunks(source.fields, 1))


def test_scenes_of_every_style_repeat_and_validation_has_its_own():
    scenes = [points_of("Simulated", index=index) for index in range(3)]
    np.testing.assert_array_equal(points_of("Simulated")[1].xyz, scenes[0][1].xyz)
    assert points_of("Simulated", "val")[0] not in dict(scenes)
    assert all(np.isfinite(cloud.xyz).all() for _, cloud in scenes)


def test_varied_copies_are_thinner_and_noisy(small_survey):
    options = {"copies": 3, "density": [0.5, 0.5], "relief": 1}
    _, cloud = points_of("Varied", index=5, path=small_survey, options=options)
    assert len(cloud) == pytest.approx(0.5 * 60 * 60, rel=0.15)
    assert {7, 18} < set(cloud.fields["classification"])


def test_a_transplanted_roof_stays_level():
    rng = np.random.default_rng(0)
    cloud = scan(Scene(Terrain(80), [Solid(Plot(40, 40, 20, 20), 6)]), 4, rng)
    z, codes = transplant(cloud, Landform(0.6), rng).xyz[:, 2], cloud.fields["classification"]
    assert np.ptp(z[codes == 2]) > 10
    assert z[cloud.xyz[:, 2] > 5.95].std() < 0.1


@pytest.mark.parametrize(
    ("style", "codes"), [("waterside", {9, 17}), ("town", {6}), ("industrial", {6}), ("plain", {2})]
)
def test_each_style_has_what_it_is_for(style, codes):
    options = {"style": style, "density": [1, 1], "size": 120}
    clouds = [points_of("Simulated", index=index, options=options)[1] for index in range(4)]
    assert codes <= set(np.concatenate([cloud.fields["classification"] for cloud in clouds]))
    assert all((cloud.fields["classification"] == 2).any() for cloud in clouds)


def test_a_wire_sags_and_lets_the_pulse_go_on():
    rng = np.random.default_rng(0)
    scene = Scene(Terrain(100), list(wire(Plot(50, 50, 80, 0.3), (20, 20), 5, rng)))
    cloud = scan(scene, 10, rng)
    hit = cloud[cloud.fields["classification"] == 14]
    x, _, z = hit.xyz.T
    assert np.abs(z - 15 - 5 * ((x - 50) / 40) ** 2).max() < 0.8
    assert np.mean(hit.fields["number_of_returns"] == 2) > 0.5


def test_photogrammetry_has_one_surface_and_no_ground_under_a_crown():
    rng = np.random.default_rng(0)
    scene = Scene(Terrain(40), [Solid(Plot(10, 20, 10, 10), 6)], [Plant(30, 20, 6, 15, False, 0.9)])
    lidar = scan(scene, 25, rng)
    cloud = photogrammetric(lidar, 30, rng)
    for points, under in ((lidar, True), (cloud, False)):
        crown = np.hypot(*(points.xyz[:, :2] - [30, 20]).T) < 2.5
        assert (points.fields["classification"][crown] == 2).any() == under
    codes = cloud.fields["classification"]
    assert np.median(cloud.xyz[codes == 6, 2]) == pytest.approx(6, abs=0.5)
    assert np.percentile(np.abs(cloud.xyz[codes == 2, 2]), 99) < 1.5
    assert cloud.fields["number_of_returns"].max() <= 1


def test_varied_picks_files_and_stretches_them(small_survey):
    options = {"files": ["b*"], "stretch": [2, 2], "strays": 0}
    _, cloud = points_of("Varied", path=small_survey, options=options)
    assert np.ptp(cloud.xyz[:, 0]) == pytest.approx(120, abs=1)
    with pytest.raises(IndexError):
        points_of("Varied", index=1, path=small_survey, options=options)
    with pytest.raises(PointmillError, match="no file is named z"):
        points_of("Varied", path=small_survey, options={"files": ["z*"]})
