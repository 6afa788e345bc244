import numpy as np
import pytest
import rasterio
import shapely
import yaml
from scipy.interpolate import LinearNDInterpolator

import pointmill
from pointmill import PointCloud, PointmillError
from pointmill.formats import write
from tests.gis import reprojected, write_layer
from tests.site import ORIGIN, read_layer, write_cut

UTM = "EPSG:32631"


@pytest.fixture(scope="module")
def forest(site):
    """Two returns of a pulse in places, over a block's border, with a roof and some noise."""
    rng = np.random.default_rng(0)
    xyz = np.column_stack([rng.uniform(0, (200, 110), (60_000, 2)), np.zeros(60_000)])
    codes = np.where(rng.random(60_000) < 0.4, 2, 5).astype(np.uint8)
    heights = (codes == 5) * rng.uniform(0, 1, 60_000) * (5 + xyz[:, 0] / 6)
    codes[is_roof := (np.abs(xyz[:, :2] - 30) < 5).all(axis=1)], heights[is_roof] = 6, 7
    codes[:30], heights[:30] = 18, 60
    xyz = (xyz + np.r_[ORIGIN, 0] + np.outer(100 + 0.2 * xyz[:, 0] + heights, [0, 0, 1])).round(3)
    number = rng.integers(1, 3, 60_000, np.uint8)
    fields = {"classification": codes, "return_number": number, "number_of_returns": number * 0 + 2}
    return PointCloud(xyz, fields, site.crs)


@pytest.fixture(scope="module")
def tiles(forest, tmp_path_factory):
    return write_cut(forest, tmp_path_factory.mktemp("forest"), buffer=3)


def expected(forest, shape, cutoff=-np.inf):
    codes, xy = forest.fields["classification"], forest.xyz[:, :2] - ORIGIN
    own = shapely.contains_xy(shape, *np.add(xy, [1e-5, -1e-5]).T) & (codes != 18)
    ground = LinearNDInterpolator(xy[codes == 2], forest.xyz[codes == 2, 2])(xy[own])
    every = (forest.xyz[own, 2] - ground) * (codes[own] != 6)
    first, heights = every[forest.fields["return_number"][own] == 1], every[every > cutoff]
    return {
        **{f"p{n}": np.percentile(heights, n) for n in (5, 50, 75, 95, 99)},
        **{"max": heights.max(), "mean": heights.mean(), "sd": heights.std(ddof=1)},
        **{"cover": np.mean(first > 2), "d_0_2": np.mean(every <= 2), "count": len(every)},
        **{"d_5_10": np.mean((every > 5) & (every <= 10)), "first": len(first), "partial": 0},
    }


def bands_at(path, x, y):
    with rasterio.open(path) as file:
        return dict(
            zip(file.descriptions, next(file.sample([np.add(ORIGIN, (x, y))])), strict=True)
        )


def test_cells_and_stands_have_the_metrics_that_numpy_gives(forest, tiles, tmp_path):
    ring = shapely.Point(140, 55).buffer(45) - shapely.box(130, 50, 150, 60)
    shapes = [ring, shapely.box(180, 20, 260, 60), shapely.box(400, 0, 420, 20)]
    placed = [reprojected(shapely.transform(s, lambda xy: xy + ORIGIN), UTM, 4326) for s in shapes]
    stands = write_layer(tmp_path / "s.gpkg", "s", placed, "EPSG:4326", Cover=["=oak", "b", "c"])
    report = pointmill.metrics(tiles, tmp_path, zones=stands)
    for x, y in [(20, 20), (140, 40), (160, 80)]:
        found, true = (
            bands_at(tmp_path / "metrics.vrt", x + 1, y + 1),
            shapely.box(x, y, x + 20, y + 20),
        )
        assert {name: found[name] for name in expected(forest, true)} == pytest.approx(
            expected(forest, true), abs=0.002
        )
    edge = bands_at(tmp_path / "metrics.vrt", 50, 105)
    assert (edge["partial"], edge["surveyed"]) == (1, pytest.approx(0.5, abs=0.03))
    assert bands_at(tmp_path / "metrics.vrt", 1, 1)["partial"] == 0
    _, fields = read_layer(tmp_path / "metrics.gpkg")
    true = expected(forest, ring)
    assert {name: fields[name][0] for name in true} == pytest.approx(true, abs=0.002)
    assert fields["surveyed"] == pytest.approx([1, 0.25, 0], abs=0.01)
    assert (fields["partial"].tolist(), fields["zone_Cover"][0]) == ([0, 1, 1], "=oak")
    assert np.isnan(fields["p95"][2])
    assert "no points lie in polygon 3" in report.warnings[0]


def test_a_cutoff_and_feet(forest, tmp_path):
    write(tmp_path / "a.laz", PointCloud(forest.xyz / [1, 1, 0.3048], forest.fields))
    pointmill.metrics(tmp_path / "a.laz", tmp_path, units="m,ft", height_cutoff=2, resolution=25)
    found = bands_at(tmp_path / "metrics.vrt", 101, 51)
    true = expected(forest, shapely.box(100, 50, 125, 75), cutoff=2)
    assert found["p50"] * 0.3048 == pytest.approx(true["p50"], abs=0.02)
    assert found["cover"] == pytest.approx(true["cover"], abs=0.002)


def test_a_delivery_keeps_the_cells_of_metrics_apart_from_those_of_rasters(tiles, tmp_path):
    def cells():
        with (
            rasterio.open(tmp_path / "dtm.vrt") as dtm,
            rasterio.open(tmp_path / "metrics.vrt") as own,
        ):
            return dtm.res[0], own.res[0]

    pointmill.deliver(tiles, tmp_path, model="none", product="dtm,metrics", resolution=2)
    assert cells() == (2, 20)
    job = yaml.safe_load((tmp_path / "job.yaml").read_bytes())
    (tmp_path / "own.yaml").write_text(
        yaml.safe_dump(job | {"metrics": {"resolution": 10}}), "utf-8"
    )
    pointmill.deliver(job=tmp_path / "own.yaml", resolution=4)
    assert cells() == (4, 10)
    pointmill.deliver(job=tmp_path / "own.yaml", metrics_resolution=25)
    assert cells() == (2, 25)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"resolution": 500}, "--zones"), ({"layers": "5,2"}, "rising"), ({"layers": "a"}, "rising")],
)
def test_bad_options_are_refused(tiles, tmp_path, options, message):
    with pytest.raises(PointmillError, match=message):
        pointmill.metrics(tiles, tmp_path, **options)


def test_stands_that_all_lie_elsewhere_are_refused(tiles, tmp_path):
    stands = write_layer(tmp_path / "s.gpkg", "s", [shapely.box(1e5, 1e5, 2e5, 2e5)], UTM)
    with pytest.raises(PointmillError, match="no polygon lies on the survey"):
        pointmill.metrics(tiles, tmp_path, zones=stands)


def test_a_lone_tree_counts_and_a_far_stray_does_not(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, (80, 80, 0.05), (6400, 3))
    xyz[:2], codes = [(10, 10, 25), (70, 70, 400)], np.where(np.arange(6400) < 2, 5, 2)
    write(tmp_path / "a.laz", PointCloud(xyz + np.r_[ORIGIN, 0], {"classification": codes}))
    pointmill.metrics(tmp_path / "a.laz", tmp_path, units="m")
    tops = [bands_at(tmp_path / "metrics.vrt", own, own)["max"] for own in (10, 70)]
    assert tops == pytest.approx([25, 0], abs=0.1)
