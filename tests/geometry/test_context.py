from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pointmill.geometry.context import context_reach, wide_context
from pointmill.geometry.raster import BLOCK, Raster, rasterize
from pointmill.segmentation.context_maps import ContextMaps
from pointmill.segmentation.spec import SegmentationSpec


def raster_of(xyz, brightness=None, cell=2.5, chunks=1):
    brightness = np.ones(len(xyz)) if brightness is None else brightness
    raster = Raster(cell)
    for part in np.array_split(np.arange(len(xyz)), chunks):
        own = brightness[part].astype(np.uint16)
        raster.merge(rasterize(xyz[part], own, own == 2, cell))
    return raster


def sampled(raster, xyz, windows):
    """The heights over each window, and the mean brightness."""
    grid = {"context_cell": raster.cell, "context_windows": windows, "step_reach": 0}
    spec = SegmentationSpec(classes={"ground": [2]}, density=1, voxel_size=1, **grid)
    maps, blocks = ContextMaps(spec, raster), xyz[:, :2] // (BLOCK * raster.cell)
    with ThreadPoolExecutor(1) as pool:
        list(maps.compute(set(map(tuple, blocks.astype(int).tolist())), pool, 1))
    context = maps.sample(xyz)
    return context.heights, context.brightness


def flat(size, count=60_000):
    return np.random.default_rng(0).uniform(-size / 2, size / 2, (count, 3)) * [1, 1, 0]


def test_raster_matches_brute_force_however_it_is_chunked():
    rng = np.random.default_rng(0)
    xyz, brightness = rng.uniform(-50, 50, (3000, 3)), rng.integers(0, 4, 3000)
    window = raster_of(xyz, brightness, chunks=7).window(np.array([-20, -20]), np.array([19, 19]))
    for place in rng.integers(40, size=(200, 2)):
        own, cell = (xyz[:, :2] // 2.5 + 20 == place).all(axis=1), window[*place]
        ends = [sorted([*z, *[np.inf] * 3])[:3] for z in (xyz[own, 2], -xyz[own, 2])]
        np.testing.assert_array_equal(cell["extremes"], np.float32(ends))
        lit = brightness[own]
        assert cell.item()[1:] == (lit.sum(), (lit > 0).sum(), own.sum(), (lit == 2).sum())


def test_floor_and_top_pass_over_strays_in_most_cells():
    ground, rng = flat(100), np.random.default_rng(1)
    strays = rng.uniform([-50, -50, -200], [50, 50, 200], (1500, 3))
    raster = raster_of(np.vstack([ground, strays[np.abs(strays[:, 2]) > 3]]))
    corners = np.array([-20, -20]), np.array([19, 19])
    plain, robust = (wide_context(raster, *corners, (33,), skip_strays=on) for on in (False, True))
    assert (plain.floor == 0).mean() < 0.7
    assert min((robust.floor == 0).mean(), (robust.top == 0).mean()) > 0.97
    assert (robust.surfaces == 0).all()


def test_heights_and_brightness_match_brute_force():
    rng, side, radius = np.random.default_rng(0), 14, 2
    lows, values = rng.uniform(0, 0.9, (side, side)), rng.integers(1, 99, (side, side))
    cells = np.argwhere(lows > -1)
    xyz = np.column_stack([cells + 0.5, lows.ravel()])
    heights, brightness = sampled(raster_of(xyz, values.ravel(), 1.0), xyz, (5,))

    near = np.abs(cells[:, None] - cells).max(axis=2) <= radius
    eroded = np.where(near, lows.ravel(), np.inf).min(axis=1)
    opened = np.where(near, eroded, -np.inf).max(axis=1)
    np.testing.assert_allclose(heights[0], lows.ravel() - opened, atol=1e-5)
    np.testing.assert_allclose(brightness, near @ values.ravel() / near.sum(axis=1), rtol=1e-5)


def test_a_roof_stands_out_in_windows_wider_than_itself():
    xyz = flat(300)
    xyz[np.abs(xyz[:, :2]).max(axis=1) < 60, 2] = 8
    heights, _ = sampled(raster_of(xyz), np.array([[0.0, 0, 8]]), (83, 200))
    assert heights.ravel() == pytest.approx([0, 8])


def test_an_even_slope_has_no_height():
    xyz = flat(300)
    xyz[:, 2] = 0.5 * xyz[:, 0]
    heights, _ = sampled(raster_of(xyz), xyz[np.abs(xyz[:, 0]) < 20], (13, 83))
    assert np.abs(heights).max() < 1.5


def test_points_far_underground_do_not_sink_the_surface():
    ground, pits = flat(200), flat(200, count=8) - [0, 0, 200]
    heights, _ = sampled(raster_of(np.vstack([ground, pits])), ground, (13, 200))
    assert np.abs(heights).max() < 0.01


def test_a_clump_of_low_echoes_lies_under_the_surface_but_a_sinkhole_does_not():
    ground, clump = flat(200), flat(12, count=60) - [0, 0, 20]
    heights, _ = sampled(raster_of(np.vstack([ground, clump])), clump, (33, 200))
    assert heights == pytest.approx(-20)

    hill = np.vstack([ground, clump]) @ np.array([[1, 0, 0.6], [0, 1, 0], [0, 0, 1]])
    assert raster_of(hill).in_clumps(hill[-60:]).all()

    ground[:, 2] = np.minimum(1.5 * np.hypot(*ground.T[:2]) - 20, 0)
    heights, _ = sampled(raster_of(ground), ground[ground[:, 2] < -10], (33, 200))
    assert heights.min() > -1


def test_nothing_beyond_the_stated_reach_matters():
    xyz = flat(400)
    xyz[:, 2] = np.random.default_rng(1).uniform(0, 9, len(xyz)) - 0.2 * np.abs(xyz[:, 0])
    query = np.array([[1.0, 2.0, 3.0]])
    near = xyz[np.abs(xyz - query)[:, :2].max(axis=1) <= context_reach(2.5, (33,))]
    whole, part = (sampled(raster_of(points), query, (33,)) for points in (xyz, near))
    np.testing.assert_array_equal(whole[0], part[0])
