import numpy as np
import pytest

import pointmill
from pointmill.geometry.raster import rasterize
from pointmill.geometry.speckle import find_speckle


def speckle_of(xyz):
    blocks = rasterize(xyz, np.zeros(len(xyz), np.uint16), np.zeros(len(xyz), bool), 2.5)
    return find_speckle(xyz, blocks, 2.5)


@pytest.mark.parametrize("share", [0.03, 0.15, 0.6])
def test_noise_all_through_the_air_is_found_and_the_ground_is_spared(shared, share):
    cloud = pointmill.read(shared / "data/aerial/val/0931_6449_house.laz")
    low, high = cloud.xyz.min(axis=0) - [0, 0, 40], cloud.xyz.max(axis=0) + np.array([0, 0, 40])
    noise = np.random.default_rng(0).uniform(low, high, (int(share * len(cloud)), 3))
    real, false = np.split(speckle_of(np.vstack([cloud.xyz, noise])), [len(cloud)])
    assert false[noise[:, 2] < low[2] + 39].mean() > 0.99
    assert real[cloud.fields["classification"] == 2].mean() < 0.02


@pytest.mark.parametrize("step", [1, 8, 60])
@pytest.mark.parametrize("tile", ["steep/coromandel", "aerial/val/0917_6241_forest"])
def test_a_forest_has_none_however_sparse(shared, tile, step):
    assert speckle_of(pointmill.read(shared / f"data/{tile}.laz").xyz[::step].copy()) is None
