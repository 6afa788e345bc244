import numpy as np
import pyproj
import pytest
import rasterio
import shapely
from scipy import ndimage
from scipy.interpolate import LinearNDInterpolator

import pointmill
from pointmill import PointCloud, PointmillError
from pointmill.crs import SURVEY_FOOT, Crs
from pointmill.formats import write
from tests.clouds import with_fields
from tests.site import BLOCK, ORIGIN, TREES, ground_at, read_raster, write_cut

ALL = "dtm", "dsm", "chm", "hillshade", "density"


@pytest.fixture(scope="module")
def rasters(whole, tmp_path_factory):
    pointmill.raster(whole, folder := tmp_path_factory.mktemp("rasters"), product=ALL)
    return folder


def test_the_terrain_is_scipys_even_under_a_wide_roof(rasters, site):
    values, x, y = read_raster(rasters / "dtm/site.tif")
    xyz = site.xyz[site.fields["classification"] == 2]
    expected = LinearNDInterpolator(xyz[:, :2] - ORIGIN, xyz[:, 2])(x, y)
    assert np.isclose(values, expected, rtol=0, atol=0.002, equal_nan=True).mean() > 0.999


def test_water_is_terrain_and_bridges_noise_and_withheld_points_are_not(site, tmp_path):
    x, cloud = site.xyz[:, 0] - ORIGIN[0], site[np.arange(len(site))]
    codes = np.where(
        (x < 10) & (site.fields["classification"] == 2), 9, site.fields["classification"]
    )
    deck, withheld = (x > 20) & (x < 26), (x > 30) & (x < 33)
    cloud.xyz[deck | withheld, 2] += 8
    fields = {"classification": np.where(deck, 17, codes), "withheld": withheld}
    write(tmp_path / "a.laz", with_fields(cloud, **fields))
    pointmill.raster(tmp_path / "a.laz", tmp_path, water="none")
    values, x, y = read_raster(tmp_path / "dtm.vrt")
    assert np.abs(values - ground_at(x, y))[1:-1, 1:35].max() < 0.6


def test_a_file_is_a_cloud_optimised_geotiff_on_an_aligned_grid(whole, tmp_path):
    pointmill.raster(whole, tmp_path, resolution=0.2)
    for name in ("dtm/site.tif", "dtm.vrt"):
        with rasterio.open(tmp_path / name) as file:
            assert (file.crs.to_epsg(), file.nodata, file.units) == (32631, -9999, ("metre",))
            assert file.res == (0.2, 0.2)
            assert np.allclose(np.divide(file.bounds, 0.2), np.rint(np.divide(file.bounds, 0.2)), 0)
    with rasterio.open(tmp_path / "dtm/site.tif") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert file.overviews(1)


def test_the_other_products_show_what_is_there(rasters, site):
    (dsm, x, y), (chm, *_), (shade, *_), (density, *_) = (
        read_raster(rasters / f"{n}.vrt") for n in ALL[1:]
    )
    roof = shapely.contains_xy(BLOCK.buffer(-1), x, y)
    assert (dsm[roof] == 125).all()
    assert np.nanmax(dsm) == 125
    assert not chm[roof].any()
    crown = np.hypot(x - TREES[1, 0], y - TREES[1, 1]) < 2.5
    assert chm[crown].max() == pytest.approx(20, abs=0.8)
    assert (ndimage.median_filter(np.nan_to_num(chm), 3) - chm)[crown].max() <= 1
    assert np.nansum(density) == len(site) - (site.fields["classification"] == 18).sum()
    facing_north = np.cos(y / 9) < -0.8
    assert np.nanmean(shade[facing_north]) > np.nanmean(shade[np.cos(y / 9) > 0.8]) + 15


@pytest.mark.parametrize("buffer", [0, 50])
def test_there_are_no_seams_between_files_even_if_they_overlap(rasters, site, tmp_path, buffer):
    pointmill.raster(write_cut(site, tmp_path / "in", buffer), tmp_path / "out", product=ALL)
    for name in ALL:
        cut, one = (
            read_raster(folder / f"{name}.vrt")[0] for folder in (tmp_path / "out", rasters)
        )
        np.testing.assert_allclose(cut, one, atol=1 if name == "hillshade" else 1e-4)


def test_a_regular_grid_has_one_triangulation_however_it_is_cut(tmp_path):
    xy = np.mgrid[0.5:120, 0.5:120].reshape(2, -1).T + ORIGIN
    z = np.random.default_rng(0).random(len(xy)).round(2)
    cloud = PointCloud(np.column_stack([xy, z]), {"classification": np.full(len(z), 2)})
    write(tmp_path / "grid.laz", cloud)
    found = []
    for given in (tmp_path / "grid.laz", write_cut(cloud, tmp_path / "cut")):
        pointmill.raster(given, out := tmp_path / f"{given.stem}-out", resolution=0.4)
        found.append(read_raster(out / "dtm.vrt")[0])
    np.testing.assert_allclose(*found, atol=1e-4)
    pointmill.raster(tmp_path / "grid.laz", tmp_path)
    np.testing.assert_allclose(read_raster(tmp_path / "dtm.vrt")[0][::-1].T.ravel(), z, atol=2e-3)


@pytest.mark.parametrize(("resolution", "pixel"), [(1, 1 / SURVEY_FOOT.metres), ("3 ft", 3)])
def test_a_file_in_feet_gives_feet(site, tmp_path, resolution, pixel):
    feet = (site.xyz - [*ORIGIN, 0]) / SURVEY_FOOT.metres
    write(tmp_path / "a.laz", PointCloud(feet, site.fields, Crs(wkt=pyproj.CRS(2263).to_wkt())))
    pointmill.raster(tmp_path / "a.laz", tmp_path, product="dsm", resolution=resolution)
    with rasterio.open(tmp_path / "dsm/a.tif") as file:
        assert (file.crs.to_epsg(), file.units) == (2263, ("US survey foot",))
        assert file.res[0] == pytest.approx(pixel)
        assert file.read(1).max() == pytest.approx(125 / SURVEY_FOOT.metres, abs=0.01)


@pytest.mark.parametrize("options", [{"product": "dem"}, {"resolution": 0}, {"resolution": "big"}])
def test_a_wrong_option_is_refused_before_any_work(whole, tmp_path, options):
    with pytest.raises(PointmillError, match=r"Choose from dtm|Give metres"):
        pointmill.raster(whole, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_coarse_canopy_does_not_take_the_slope_for_height(site, tmp_path):
    steep = site.xyz + np.outer(site.xyz[:, 0] - ORIGIN[0], [0, 0, 0.6])
    write(tmp_path / "a.laz", PointCloud(steep, site.fields))
    pointmill.raster(tmp_path / "a.laz", tmp_path, product="chm", resolution=10)
    chm, x, y = read_raster(tmp_path / "chm.vrt")
    assert chm[(x == 65) & (y == 15)] == pytest.approx(14, abs=0.8)
    assert chm[(x == 105) & (y == 55)] == 0
    for cell in (250, 1000):
        pointmill.raster(tmp_path / "a.laz", tmp_path / str(cell), product="chm", resolution=cell)
        assert np.nanmax(read_raster(tmp_path / f"{cell}/chm.vrt")[0]) == pytest.approx(20, abs=0.8)
