"""An area or a grid gives just that part of the whole survey's results, for every product."""

import json

import laspy
import numpy as np
import pytest
import rasterio
import shapely
import yaml

import pointmill
from pointmill import PointmillError
from pointmill.formats import write
from tests.gis import reprojected, write_layer
from tests.site import BLOCK, HOUSE, ORIGIN, read_layer, read_raster
from tests.tiles import inside, table, write_ept
from tests.valley import ZONE, cone_volume, placed, valley
from tests.web import serving

SHAPE = shapely.Polygon([(5, 5), (110, 8), (100, 35), (45, 40), (30, 70), (8, 75)])
KINDS = "dtm", "dsm", "chm", "hillshade", "density"
EVERYTHING = [*KINDS, "points", "footprints", "trees", "contours", "buildings", "metrics", "qa"]


def at(shape):
    return shapely.transform(shape, lambda xy: xy + ORIGIN)


def cells(path):
    values, x, y = read_raster(path)
    known = ~np.isnan(values)
    return dict(
        zip(zip(x[known].round(3), y[known].round(3), strict=True), values[known], strict=True)
    )


@pytest.fixture(scope="module")
def plot(tmp_path_factory):
    return write_layer(
        tmp_path_factory.mktemp("plot") / "a.gpkg", "plot", [at(SHAPE)], "EPSG:32631"
    )


@pytest.fixture(scope="module")
def full(quarters, tmp_path_factory):
    pointmill.deliver(
        quarters, out := tmp_path_factory.mktemp("full"), model="none", product=EVERYTHING
    )
    return out


@pytest.fixture(scope="module")
def part(quarters, plot, tmp_path_factory):
    out, options = tmp_path_factory.mktemp("part"), {"area": plot, "grid": 50, "map_codes": "5=3"}
    report = pointmill.deliver(quarters, out, model="none", product=EVERYTHING, **options)
    assert report.failed == []
    return out, report.to_dict()


@pytest.mark.parametrize("kind", [*KINDS, "metrics"])
def test_rasters_have_the_cells_of_the_area_once_on_the_grid(full, part, kind):
    expected = {
        xy: z for xy, z in cells(full / f"{kind}.vrt").items() if shapely.contains_xy(SHAPE, *xy)
    }
    found = cells(part[0] / f"{kind}.vrt")
    assert all(SHAPE.boundary.distance(shapely.Point(xy)) < 1e-6 for xy in found.keys() - expected)
    assert {xy: found.get(xy) for xy in expected} == expected
    tiles = sorted((part[0] / kind).glob("*.tif"))
    assert sum(len(cells(path)) for path in tiles) == len(found)
    for path in tiles if kind in KINDS else ():
        with rasterio.open(path) as file:
            assert (f"{file.bounds.left:.0f}_{file.bounds.bottom:.0f}", file.shape) == (
                path.stem,
                (50, 50),
            )


def test_the_points_are_those_of_the_area_with_the_clients_codes(full, part):
    rows = table(full.glob("points/*.laz"), "classification")
    found = table(tiles := sorted(part[0].glob("points/*.laz")), "classification")
    rows[rows[:, 3] == 5, 3] = 3
    is_clear = [
        shapely.distance(at(SHAPE).boundary, shapely.points(own[:, :2])) > 1e-6
        for own in (rows, found)
    ]
    np.testing.assert_array_equal(
        found[is_clear[1]], rows[shapely.contains_xy(at(SHAPE), *rows.T[:2]) & is_clear[0]]
    )
    assert [path.stem for path in tiles] == sorted(path.stem for path in part[0].glob("dtm/*.tif"))
    listed = json.loads((part[0] / "index.vpc").read_text())["features"]
    assert sum(item["properties"]["pc:count"] for item in listed) == len(found)
    manifest = json.loads((part[0] / "manifest.json").read_text())
    assert {f"points/{path.name}" for path in tiles} <= {own["path"] for own in manifest["files"]}


def test_objects_are_whole_and_belong_to_the_area_by_their_middle(full, part):
    out, figures = part
    shapes, fields = read_layer(out / "footprints.gpkg")
    assert (figures["buildings"], figures["solids"], figures["trees"]) == (1, 1, 2)
    assert SHAPE.intersects(BLOCK)
    assert shapes[0].equals(min(read_layer(full / "footprints.gpkg")[0], key=HOUSE.distance))
    assert fields["tile"].tolist() == ["500200_5700100"]
    crowns, every = (read_layer(own / "trees.gpkg", "crowns")[0] for own in (out, full))
    assert all(any(own.equals(other) for other in every) for own in crowns)


def test_contours_end_at_the_edge_of_the_area(full, part):
    lines, whole = (read_layer(own / "contours.gpkg")[0] for own in (part[0], full))
    assert shapely.covers(SHAPE.buffer(1e-6), lines).all()
    assert shapely.length(lines).sum() == pytest.approx(shapely.length(whole & SHAPE).sum())


def test_the_check_is_of_the_delivered_tiles_and_the_area(quarters, plot, tmp_path):
    (spec := tmp_path / "spec.yaml").write_text(
        "forbidden_codes: [5, 18]\nlas_version: 1.2\nclasses: 0"
    )
    options = {"model": "none", "product": "points,qa", "spec": spec, "area": plot, "grid": 50}
    for more, status in ({}, "fail"), ({"las_version": 1.2, "map_codes": {5: 3, 18: 7}}, "pass"):
        report = pointmill.deliver(quarters, tmp_path / "out", **options, **more).to_dict()
        checks = {own["name"]: own["status"] for own in report["checks"]}
        assert (checks["headers"], checks["classes"], checks["coverage"]) == (
            status,
            status,
            "pass",
        )
        assert report["voids"] == 0  # the site's hole lies outside


def test_a_delivery_is_repeated_from_its_job_with_nothing_to_do(part):
    job = yaml.safe_load((part[0] / "job.yaml").read_text())
    assert (job["grid"], job["map_codes"]) == (50, "5=3")
    assert {file.status for file in pointmill.deliver(job=part[0] / "job.yaml").files} == {
        "skipped"
    }


def test_a_tile_index_cuts_rasters_along_its_polygons(quarters, full, tmp_path):
    shapes = [SHAPE, shapely.box(-9, -9, 130, 130) - SHAPE]
    index = write_layer(
        tmp_path / "i.gpkg", "i", [*map(at, shapes)], "EPSG:32631", name=["in", "rest"]
    )
    pointmill.raster(quarters, tmp_path, grid=index)
    own, rest = (cells(tmp_path / f"dtm/{name}.tif") for name in ("in", "rest"))
    assert (own | rest, own.keys() & rest) == (cells(full / "dtm.vrt"), set())
    assert cells(tmp_path / "dtm.vrt") == own | rest


def test_a_grid_in_place_of_the_files_tiles_leaves_the_folder_whole(quarters, tmp_path):
    options = {"model": "none", "product": "points,dtm"}
    pointmill.deliver(quarters, tmp_path, **options)
    pointmill.deliver(quarters, tmp_path, grid=1000, **options)
    assert [path.stem for path in tmp_path.glob("[dp]*/[!.]*")] == ["500000_5700000"] * 2
    with pytest.raises(PointmillError, match="Give all the files of the survey"):
        pointmill.deliver(quarters / "0.laz", tmp_path, grid=1000, **options)


def test_water_is_cut_at_its_level_and_zones_outside_are_left_out(tmp_path):
    write(after := tmp_path / "after.laz", valley(1, heap=4))
    write(before := tmp_path / "before.laz", valley())
    pointmill.water(after, tmp_path / "all.gpkg")
    area = placed(shapely.box(60, 50, 100, 100) | shapely.Point(ZONE.centroid).buffer(40))
    plot = write_layer(tmp_path / "plot.gpkg", "a", list(shapely.get_parts(area)), "EPSG:32631")
    pointmill.water(after, tmp_path / "part.gpkg", area=plot)
    pieces, whole = (read_layer(tmp_path / f"{name}.gpkg")[0] for name in ("part", "all"))
    within = shapely.transform(area, lambda xy: xy - ORIGIN)
    assert shapely.area(pieces).sum() == pytest.approx(shapely.area(whole & within).sum())
    zones = write_layer(
        tmp_path / "z.gpkg", "z", [placed(ZONE), placed(shapely.box(5, 150, 9, 160))], "EPSG:32631"
    )
    figures = pointmill.volume(after, tmp_path / "v.gpkg", zones=zones, area=plot).to_dict()
    assert len(figures["volumes"]) == 1
    half = placed(shapely.box(ZONE.centroid.x, -50, 400, 400)).bounds
    figures = pointmill.change(before, after, tmp_path / "c", area=half).to_dict()
    assert figures["fill"] == pytest.approx(cone_volume(4) / 2, rel=0.06)


def test_a_register_is_judged_only_inside_the_area(quarters, plot, tmp_path):
    shapes = [
        at(own) for own in (BLOCK, HOUSE, shapely.box(20, 20, 30, 30), shapely.box(900, 0, 910, 9))
    ]
    register = write_layer(tmp_path / "r.gpkg", "r", shapes, "EPSG:32631", key=[1, 2, 3, 4])
    pointmill.footprints(quarters, out := tmp_path / "f.gpkg", register=register, area=plot)
    fields = read_layer(out, "register")[1]
    assert dict(zip(fields["key"], fields["status"], strict=True)) == {
        2: "unchanged",
        3: "demolished",
    }
    assert read_layer(out, "footprints")[1]["register"].tolist() == [2]


@pytest.mark.parametrize("crs", [3857, 4326])
def test_a_survey_without_true_lengths_is_delivered_in_its_utm_zone(
    whole, full, tmp_path, crs, caplog
):
    [moved] = pointmill.convert(whole, tmp_path / "in", to_crs=crs).outputs
    area = reprojected(at(shapely.box(10, 10, 110, 40)), 32631, crs).bounds
    pointmill.deliver(
        moved, out := tmp_path / "out", model="none", product="points,dtm,footprints", area=area
    )
    assert "so the results are in WGS 84 / UTM zone 31N" in caplog.text
    assert laspy.read(out / "points/site.laz").header.parse_crs().to_epsg() == 32631
    found, expected = cells(out / "dtm.vrt"), cells(full / "dtm.vrt")
    assert len(found) == pytest.approx(3000, rel=0.02)
    assert np.quantile([abs(z - expected[xy]) for xy, z in found.items()], 0.99) < 0.03
    [house] = read_layer(out / "footprints.gpkg")[0]
    assert house.hausdorff_distance(HOUSE) < 0.5
    with pytest.raises(PointmillError, match="need true lengths"):
        pointmill.raster(whole, tmp_path / "no", to_crs=crs)


def test_predict_gives_an_area_and_a_grid_the_classes_of_a_whole_run(aerial, quarters, tmp_path):
    aerial.predict_files(quarters, tmp_path / "all")
    expected = inside(
        table(tmp_path.glob("all/*.laz"), "classification"),
        area := [*ORIGIN + 10, *ORIGIN + np.array([55, 90])],
    )
    report = aerial.predict_files(quarters, tmp_path / "part", area=area, grid=40)
    np.testing.assert_array_equal(table(report.outputs, "classification"), expected)
    assert (report.to_dict()["points"], len(report.files)) == (len(expected), 2)
    again = aerial.predict_files(quarters, tmp_path / "part", area=area, grid=40)
    assert {file.status for file in again.files} == {"skipped"}


@pytest.mark.parametrize("name", ["site.laz", "site.copc.laz", "site/ept.json"])
def test_predict_gives_an_address_the_classes_of_the_local_file(cli, aerial, whole, tmp_path, name):
    pointmill.convert(whole, tmp_path / "site.copc.laz")
    write_ept(tmp_path / "site", pointmill.convert(whole, tmp_path).outputs[0], depth=1)
    aerial.predict_files(whole, tmp_path / "local")
    with serving(tmp_path) as site:
        assert (
            cli(
                "predict",
                "aerial",
                f"{site.url}/{name}",
                "--out",
                tmp_path / "out",
                "--engine=onnxruntime",
            )[0]
            == 0
        )
    found, expected = (
        table([tmp_path / own / "site.laz"], "classification") for own in ("out", "local")
    )
    assert (found == expected).all(axis=1).mean() > 0.995


@pytest.mark.parametrize(("product", "grid"), [("metrics", 25), ("metrics", 7), ("chm", 100)])
def test_a_grid_has_just_the_cells_of_a_run_without_one(quarters, full, tmp_path, product, grid):
    pointmill.deliver(quarters, tmp_path, model="none", product=product, grid=grid)
    assert cells(tmp_path / f"{product}.vrt") == cells(full / f"{product}.vrt")
    for tile in (tmp_path / product).glob("*.tif"):
        with rasterio.open(tile) as raster:
            assert raster.read(masked=True).count()


def test_predict_leaves_each_point_once_when_a_grid_comes_or_goes(aerial, quarters, tmp_path):
    for options in ({}, {"grid": 50}, {}):
        aerial.predict_files(quarters, tmp_path, **options)
        found = sum(laspy.read(path).header.point_count for path in tmp_path.glob("*.laz"))
        assert found == len(table(sorted(quarters.glob("*.laz"))))


def test_points_that_an_area_replaces_leave_the_folder_of_points(quarters, plot, tmp_path):
    pointmill.deliver(quarters, tmp_path, model="none", product="points", grid=40)
    pointmill.deliver(quarters, tmp_path, model="none", product="points", area=plot)
    assert list((tmp_path / ".pointmill/removed/points").glob("*.laz"))
    assert {path.parent.name for path in (tmp_path / "points").rglob("*.laz")} == {"points"}


def test_a_zone_that_reaches_beyond_the_points_read_is_refused(quarters, plot, tmp_path):
    zones = write_layer(tmp_path / "z.gpkg", "z", [at(shapely.box(9, 9, 400, 20))], "EPSG:32631")
    with pytest.raises(PointmillError, match="Widen --area"):
        pointmill.metrics(quarters, tmp_path / "out", zones=zones, area=plot)
