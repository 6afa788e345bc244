"""Whole surfaces, which the model `aerial` can tell apart only by their wide context."""

import numpy as np
import pytest

import pointmill
from pointmill import PointCloud
from pointmill.datasets.simulated.photogrammetry import photogrammetric
from pointmill.datasets.simulated.scanner import scan
from pointmill.datasets.simulated.scenes import Style, random_scene
from pointmill.datasets.simulated.site import Scene
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import Plot, Terrain
from pointmill.formats import write
from tests.clouds import codes_in, labels, with_fields

YARD = [(100, 50, 140, 40), (100, 150, 140, 40), (50, 100, 40, 60), (150, 100, 40, 60)]


def scanned(size, plots, height, density=1):
    scene = Scene(Terrain(size), [Solid(Plot(*plot), height) for plot in plots])
    return scan(scene, density, np.random.default_rng(0))


def recall(aerial, cloud, *codes):
    truth = cloud.fields["classification"]
    found = labels(aerial, with_fields(cloud, classification=0 * truth))
    return [np.mean(found[truth == code] == code) for code in codes]


@pytest.mark.parametrize(
    ("size", "plots", "height", "density"),
    [
        (400, [(200, 200, 300, 300)], 9, 1),
        (200, [(20, 100, 260, 300)], 9, 3),
        (200, [(20, 20, 260, 260)], 6, 3),
        (200, YARD, 12, 3),
    ],
    ids=["300 m wide", "cut on three sides", "cut on two", "courtyard"],
)
def test_a_flat_roof_is_a_building_and_level_land_is_ground(aerial, size, plots, height, density):
    cloud = scanned(size, plots, height, density)
    assert min(recall(aerial, cloud, 2, 6)) > 0.98
    assert cloud.xyz[np.isin(labels(aerial, cloud.xyz), [2, 9]), 2].max() < 1


def test_a_wide_roof_has_no_seam_between_files_or_regions(aerial, tmp_path):
    cloud = scanned(400, [(200, 200, 300, 300)], 9)
    xyz = cloud.xyz + np.array([760, 760, 0])  # regions meet at 960 m
    quarter = (cloud.xyz[:, :2] // 200) @ [1, 2]
    for number in range(4):
        write(tmp_path / f"in/{number}.laz", PointCloud(xyz[quarter == number]))
    aerial.predict_files(tmp_path / "in", tmp_path / "out")
    for number in range(4):
        truth = cloud.fields["classification"][quarter == number]
        assert np.mean(codes_in(tmp_path / f"out/{number}.laz") == truth) > 0.99


@pytest.mark.parametrize(
    ("tile", "code"),
    [("lyttelton_ripapa", 9), ("auckland_victoriapark_viaduct", 17), ("corridors_12an2_20", 14)],
)
def test_water_bridges_and_wires_of_real_surveys(aerial, shared, tile, code):
    cloud = pointmill.read(shared / f"data/surveys/val/{tile}.laz")
    found, ground = recall(aerial, cloud, code, 2)
    assert (found > 0.75, ground > 0.85) == (True, True)


def test_houses_in_photogrammetry_are_not_ground(aerial):
    rng = np.random.default_rng(5)
    village = scan(random_scene(70, rng, Style(built={"houses": 40})), 12, rng)
    assert min(recall(aerial, photogrammetric(village, 20, rng), 2, 6)) > 0.85
