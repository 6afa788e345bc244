import laspy
import numpy as np
import pyogrio.raw
import pytest
import shapely

import pointmill
from benchmarks import terrain
from benchmarks.orders import cleared
from pointmill import PointCloud, PointmillError, read
from pointmill.formats import write
from tests import valley as v
from tests.clouds import write_fixes
from tests.gis import write_layer
from tests.site import ORIGIN, read_layer, read_raster, write_cut

UTM = "EPSG:32631"


def delivered(cloud, folder, **options):
    write(folder / "a.laz", cloud)
    return made(folder / "a.laz", folder / "out", **options)


def made(source, out, **options):
    assert not pointmill.deliver(source, out, product="dtm,water", model="none", **options).failed
    return *read_layer(out / "water.gpkg"), read_raster(out / "dtm.vrt")


def iou(first, second):
    return (first & second).area / (first | second).area


def inside(shape, dtm):
    return dtm[0][shapely.contains_xy(shape, *dtm[1:])]


@pytest.mark.parametrize("returns", [0, 0.1, 1])
def test_a_lake_is_level_and_a_river_falls_under_its_bridge(returns, tmp_path):
    (lake, river), fields, dtm = delivered(v.valley(returns=returns), tmp_path)
    assert fields["kind"].tolist() == ["lake", "river"]  # and no shadow, dark roof or gap
    assert min(iou(lake, v.LAKE), iou(river, v.RIVER)) > 0.92
    assert np.ptp(inside(v.LAKE.buffer(-1.5), dtm)) == 0
    assert inside(v.LAKE.buffer(-1.5), dtm)[0] == pytest.approx(fields["level"][0], abs=1e-3)
    assert fields["level"][0] == pytest.approx(v.LEVEL, abs=0.05)
    assert inside(v.ISLAND, dtm).max() > v.LEVEL + 1.3
    z, _, y = (own[3:-3, 132:148] for own in dtm)
    assert np.abs(z - v.river_level(y)).max() < 0.15
    assert np.ptp(z, axis=1).max() < 0.03
    assert np.diff(z, axis=0).max() <= 1e-3


def test_the_bodies_do_not_depend_on_the_files(wet, tmp_path):
    cut = write_cut(read(wet), tmp_path / "cut")
    (ours, _, dtm), (theirs, _, other) = made(wet, tmp_path / "a"), made(cut, tmp_path / "b")
    assert shapely.to_wkt(ours).tolist() == shapely.to_wkt(theirs).tolist()
    np.testing.assert_array_equal(dtm[0], other[0])


def test_a_dry_site_has_none_and_none_flattens_none(whole, wet, tmp_path):
    assert pointmill.water(whole, tmp_path / "w.gpkg").figures == {"lakes": 0, "rivers": 0}
    write(tmp_path / "a.laz", v.valley(returns=0))
    pointmill.raster(tmp_path / "a.laz", tmp_path, water="none")
    assert np.ptp(inside(v.LAKE.buffer(-1.5), read_raster(tmp_path / "dtm.vrt"))) > 0.05
    with pytest.raises(PointmillError, match="finds no water"):
        pointmill.water(wet, tmp_path / "w.gpkg", water="none")


@pytest.mark.parametrize("is_lake", [True, False])
def test_a_notch_in_the_survey_is_water_only_if_it_has_a_shore(is_lake, tmp_path):
    x, y = np.random.default_rng(0).uniform(0, 300, (2, 270_000))
    away = np.hypot(x - 150, y) - 120
    z = 0.15 * away if is_lake else 0.05 * x + 0.1 * y
    xyz = np.column_stack([x + ORIGIN[0], y + ORIGIN[1], z])[away > 0]
    cloud = PointCloud(xyz, {"classification": np.full(len(xyz), 2, np.uint8)})
    shapes, _, dtm = delivered(cloud, tmp_path)
    assert len(shapes) == is_lake
    middle = inside(shapely.box(110, 5, 190, 30), dtm)
    assert (np.abs(middle) < 0.1).all() if is_lake else np.isnan(middle).all()


def test_the_clients_polygons_replace_ours(wet, tmp_path):
    pond = shapely.box(170, 60, 190, 80)
    shapes, level = [v.placed(v.LAKE), v.placed(pond)], [np.nan, 95.5]
    given = write_layer(tmp_path / "theirs.shp", "theirs", shapes, UTM, level=level)
    shapes, fields, dtm = made(wet, tmp_path / "out", water=given)
    assert sorted(fields["level"]) == pytest.approx([95.5, v.LEVEL], abs=0.03)
    assert (inside(pond, dtm) == 95.5).all()
    assert not shapely.intersects(shapes, v.RIVER).any()


@pytest.mark.parametrize("suffix", [".gpkg", ".shp", ".geojson"])
def test_our_own_layer_gives_the_same_terrain_again(wet, tmp_path, suffix):
    pointmill.water(wet, given := tmp_path / f"found{suffix}")
    (*_, ours), (*_, theirs) = made(wet, tmp_path / "a"), made(wet, tmp_path / "b", water=given)
    assert np.nanquantile(np.abs(ours[0] - theirs[0]), 0.999) < 0.01


def test_bad_polygons_are_named(wet, tmp_path, caplog):
    text = write_layer(tmp_path / "a.gpkg", "a", [v.placed(v.LAKE)], UTM, level=["high"])
    with pytest.raises(PointmillError, match="polygon 1 has the level 'high'"):
        pointmill.raster(wet, tmp_path / "out", water=text)
    line = write_layer(
        tmp_path / "b.gpkg", "b", [shapely.LineString([(0, 0), (9, 9)])], UTM, "LineString"
    )
    with pytest.raises(PointmillError, match="is a LineString"):
        pointmill.raster(wet, tmp_path / "out", water=line)
    far = write_layer(tmp_path / "c.gpkg", "c", [v.LAKE], UTM, level=[1.0])
    assert "no polygon lies on the survey" in pointmill.raster(wet, tmp_path, water=far).warnings[0]


def test_a_survey_in_feet_gives_feet(tmp_path):
    cloud = v.valley()
    write(tmp_path / "a.laz", PointCloud(cloud.xyz / 0.3048, cloud.fields))
    pointmill.water(tmp_path / "a.laz", out := tmp_path / "w.gpkg", units="ft")
    _, _, shapes, (_, _, level, area) = pyogrio.raw.read(out)
    z = shapely.get_coordinates(shapely.from_wkb(shapes[0]), include_z=True)[:, 2]
    assert [level[0], *z] == pytest.approx([v.LEVEL / 0.3048] * (len(z) + 1), abs=0.1)
    assert area[0] == pytest.approx(v.LAKE.area / 0.3048**2, rel=0.05)


def test_heights_on_a_bridge_are_over_the_water(tmp_path):
    write(source := tmp_path / "a.laz", v.valley(returns=0))
    bridge = write_fixes(tmp_path / "f.geojson", (v.placed(v.BRIDGE), {"class": 17}))
    river = write_layer(tmp_path / "w.gpkg", "w", [v.placed(v.RIVER)], UTM, level=[90.0])
    for water, level in (("auto", v.river_level(101)), (river, 90)):
        next(pointmill.Predictor("aerial", height=True, fixes=bridge, water=water)(source)).save(
            out := tmp_path / "b.laz"
        )
        cloud = read(out)
        on = shapely.contains_xy(v.placed(v.BRIDGE & v.RIVER.buffer(-3)), *cloud.xyz[:, :2].T)
        assert cloud.fields["height_above_ground"][on] == pytest.approx(101 - level, abs=0.2)


def test_a_delivery_makes_water_of_the_points_on_it_also_after_a_change_elsewhere(tmp_path):
    cloud = v.valley(returns=1)
    cloud.fields["classification"][:] = 0
    raw, yard = write_cut(cloud, tmp_path / "raw"), v.placed(shapely.box(170, 60, 200, 80))
    z = float(v.land(np.array(185), np.array(70)))
    given = write_layer(tmp_path / "w.gpkg", "w", [yard], UTM, level=[z])
    kept = write_fixes(
        tmp_path / "f.geojson", (v.placed(shapely.box(0, 76, 250, 80)), {"class": 2})
    )

    def flooded(**options):
        pointmill.deliver(raw, out := tmp_path / "out", product="points", **options)
        own = read(out / "points/3.laz")
        on = shapely.contains_xy(yard, *own.xyz[:, :2].T)
        return own.xyz[on] - [*ORIGIN, z], own.fields["classification"][on] == 9

    assert not flooded()[1].any()
    xyz, is_water = flooded(water=given, fixes=kept)
    is_clear = (np.abs(np.abs(xyz[:, 2]) - 0.3) > 0.01) & (xyz[:, 1] != 76)
    expected = (np.abs(xyz[:, 2]) < 0.3) & (xyz[:, 1] < 76)
    assert expected.sum() > 100
    np.testing.assert_array_equal(is_water[is_clear], expected[is_clear])
    assert not flooded()[1].any()


def test_the_files_own_classes_are_never_changed(wet, tmp_path):
    given = write_layer(tmp_path / "w.gpkg", "w", [v.placed(v.ISLAND)], UTM, level=[v.LEVEL + 0.5])
    pointmill.deliver(wet, tmp_path / "out", product="points,dtm", model="none", water=given)
    ours, theirs = (laspy.read(own) for own in (tmp_path / "out/points/valley.laz", wet))
    np.testing.assert_array_equal(ours.classification, theirs.classification)


@pytest.mark.slow
def test_amsterdam_has_flat_canals_no_dams_and_no_specks(shared, tmp_path):
    cleared(terrain.AMSTERDAM, tmp_path / "raw")
    pointmill.deliver(tmp_path / "raw", out := tmp_path / "out", product="dtm,contours")
    level, dams, bridges = terrain.canal_scores(terrain.Grid(out / "dtm.vrt"))
    assert (level > 99, dams, bridges) == (True, 0, 6)
    near, short, _ = terrain.contour_scores(out)
    assert (near > 99.9, short) == (True, 0)


@pytest.mark.parametrize("has_points", [True, False])
def test_ponds_on_the_two_sides_of_a_hedge_keep_their_levels(has_points, tmp_path):
    x, y = np.random.default_rng(0).uniform(0, [160, 100], (64_000, 2)).T
    ashore = np.maximum(np.abs(x - 80) - 60, np.abs(y - 50) - 30).clip(0)
    codes = np.select([(np.abs(x - 80) < 4) & (ashore < 2), ashore == 0], [5, 9], 2).astype("u1")
    z = np.where(x < 80, 100, 97) + 0.15 * ashore + 4 * (codes == 5)
    cloud = PointCloud(
        np.column_stack([x + ORIGIN[0], y + ORIGIN[1], z]), {"classification": codes}
    )
    _, fields, _ = delivered(cloud[has_points | (codes != 9)], tmp_path)
    assert fields["level"] == pytest.approx([100, 97], abs=0.05)


def basin(is_wet, level, is_flown=lambda x, y: x >= 0):
    """Water with points, in land that rises from it by 1 in 10."""
    x, y = np.random.default_rng(0).uniform(0, 300, (2, 400_000))
    away = shapely.distance(is_wet, shapely.points(x, y))
    xyz = np.column_stack([x + ORIGIN[0], y + ORIGIN[1], level(x) + 0.1 * away])
    return PointCloud(xyz, {"classification": np.where(away, 2, 9).astype(np.uint8)})[
        is_flown(x, y)
    ]


def test_the_pools_on_the_two_sides_of_a_weir_keep_their_levels(tmp_path):
    cloud = basin(shapely.Point(150, 150).buffer(70), lambda x: np.where(x < 140, 102.0, 100.0))
    _, fields, (z, x, y) = delivered(cloud, tmp_path)
    assert fields["level"] == pytest.approx([102, 100], abs=0.02)
    x, y = x - ORIGIN[0], y - ORIGIN[1]
    is_open = (np.hypot(x - 150, y - 150) < 66) & (np.abs(x - 140) > 5)
    np.testing.assert_allclose(z[is_open], np.where(x < 140, 102, 100)[is_open], atol=0.03)


def test_a_missing_tile_that_touches_a_lake_is_not_flooded(tmp_path):
    lake, tile = shapely.Point(100, 150).buffer(60), shapely.box(150, 100, 250, 200)
    cloud = basin(lake, lambda x: 100.0, lambda x, y: ~shapely.contains_xy(tile, x, y))
    bodies, _, _ = delivered(cloud, tmp_path)
    found = shapely.union_all(bodies)
    assert (found & lake).area > 0.9 * lake.area
    assert (found - lake).area < 0.2 * tile.area
