"""`convert`: every point once, whatever the files, the area and the grid."""

import json
import subprocess

import laspy
import numpy as np
import pyproj
import pytest
import shapely

import pointmill
from pointmill import PointmillError
from pointmill.formats import write
from pointmill.formats.las import laz
from pointmill.formats.projection import parse_crs
from tests.clouds import random_las
from tests.gis import reprojected, write_layer
from tests.tiles import CORNER, assert_true_header, inside, table, write_tile

FIELDS = "classification", "intensity", "gps_time", "return_number", "withheld"


@pytest.fixture
def tiles(tmp_path):
    boxes = [0, 0, 130, 210], [130, 0, 260, 210]
    return [write_tile(tmp_path / f"in/{n}.laz", box, seed=n) for n, box in enumerate(boxes)]


def results(folder):
    return sorted(folder.glob("*.la?"))


def at(shape):
    return shapely.transform(shape, lambda xy: xy + CORNER)


@pytest.mark.parametrize("format", ["laz", "las", "copc"])
def test_a_grid_has_every_point_once_in_the_tile_of_its_name(tiles, tmp_path, format):
    report = pointmill.convert(tiles, out := tmp_path / "out", grid=100, format=format)
    np.testing.assert_array_equal(table(results(out), *FIELDS), table(tiles, *FIELDS))
    assert (report.outputs, len(report.outputs)) == (results(out), 9)
    for path in report.outputs:
        corner, las = np.array(path.name.split(".")[0].split("_"), int), laspy.read(path)
        assert (las.xyz[:, :2] // 100 * 100 == corner).all()
        assert las.header.parse_crs().to_epsg() == 32631
        assert_true_header(path)


def test_tiles_of_many_chunks_keep_their_points_when_memory_is_short(tmp_path, monkeypatch):
    files = [
        write_tile(tmp_path / f"{n}.laz", [90 * n, 0, 90 * n + 90, 150], 450_000, n) for n in (0, 1)
    ]
    monkeypatch.setattr("pointmill.collection.cutting.pieces._MOST_WAITING", 10**5)
    pointmill.convert(files, out := tmp_path / "out", grid=100)
    np.testing.assert_array_equal(table(results(out), "gps_time"), table(files, "gps_time"))


@pytest.mark.parametrize("point_format", [1, 3, 6, 8])
def test_chunks_that_lie_in_one_tile_are_copied_whatever_the_offsets(
    tmp_path, point_format, monkeypatch
):
    files, encoded, encode = [], [], laz.encode_chunks
    for n, z in enumerate([0, 0, 40]):
        box, offsets = [300 * n, 0, 300 * n + 199, 99], [500_000 + 77 * n, 5_700_000 - n, z]
        path = write_tile(
            tmp_path / f"{n}.laz", box, 160_000, n, point_format=point_format, offsets=offsets
        )
        las = laspy.read(path)
        if point_format >= 6:
            las.scanner_channel = las.intensity % 4
        las[np.argsort(las.X)].write(path)
        files.append(path)
    monkeypatch.setattr(
        laz, "encode_chunks", lambda *given: (encoded.extend(given[1]), encode(*given))[1]
    )
    pointmill.convert(files, out := tmp_path / "out", grid=100)
    np.testing.assert_array_equal(table(results(out), *FIELDS), table(files, *FIELDS))
    assert sum(map(len, encoded)) == 3 * 60_000 + 100_000 * (point_format < 6)
    for path in results(out):
        assert_true_header(path)


def test_points_that_buffered_tiles_share_are_written_once(tmp_path, caplog):
    las = laspy.read(whole := write_tile(tmp_path / "whole.laz", [0, 0, 200, 100]))
    las = las[np.r_[: len(las), :3]]  # those that one file has twice stay so
    las.write(whole)
    east = las.x - CORNER[0]
    las[east < 130].write(tmp_path / "a.laz")
    (other := las[east > 90]).change_scaling(offsets=[500_050, 5_700_000, 7])
    other.write(tmp_path / "b.laz")
    pointmill.convert([tmp_path / "a.laz", tmp_path / "b.laz"], out := tmp_path / "out", grid=50)
    np.testing.assert_array_equal(table(results(out), *FIELDS), table([whole], *FIELDS))
    assert f"{((east > 90) & (east < 130)).sum():,} points that several files have" in caplog.text


def test_files_of_other_formats_scales_and_fields_lose_nothing_in_one_tile(tmp_path):
    old = write_tile(tmp_path / "old.las", [0, 0, 50, 90], point_format=3, extra={"a": "u2"})
    layout = {"scales": [0.001] * 3, "offsets": [499_999.123, 5_700_000, 1], "extra": {"b": "f4"}}
    new = write_tile(tmp_path / "new.laz", [50, 0, 90, 90], seed=1, point_format=8, **layout)
    [tile] = pointmill.convert([old, new], tmp_path / "out", grid=100).outputs
    np.testing.assert_array_equal(table([tile], *FIELDS, "red"), table([old, new], *FIELDS, "red"))
    las = laspy.read(tile)
    for path, name in (old, "a"), (new, "b"), (new, "nir"):
        assert np.sum(las[name]) == np.sum(laspy.read(path)[name])


def test_wrong_bounds_in_a_header_lose_no_point(tiles, tmp_path):
    content = bytearray(tiles[0].read_bytes())
    content[179:227] = bytes(48)
    tiles[0].write_bytes(content)
    area = [*CORNER + 20, *CORNER + 180]
    pointmill.convert(tiles, out := tmp_path / "out", grid=100, area=area)
    np.testing.assert_array_equal(table(results(out)), inside(table(tiles), area))


def test_adjacent_areas_share_the_points_on_their_border_out(tmp_path):
    tile = write_tile(tmp_path / "a.laz", [0, 0, 20, 20], scales=[1, 1, 0.01])
    halves = (
        shapely.Polygon([(-1, -1), (21, 21), (21, -1)]),
        shapely.Polygon([(-1, -1), (21, 21), (-1, 21)]),
    )
    for n, half in enumerate(halves):
        area = write_layer(tmp_path / f"{n}.gpkg", "plot", [at(half)], "EPSG:32631")
        pointmill.convert(tile, tmp_path / f"out/{n}.laz", area=area)
    np.testing.assert_array_equal(
        table(results(tmp_path / "out"), "gps_time"), table([tile], "gps_time")
    )


@pytest.mark.parametrize(("name", "crs"), [("a.gpkg", 32631), ("a.shp", 2154), ("a.geojson", 4326)])
def test_an_area_is_the_same_in_any_format_and_crs(tiles, tmp_path, name, crs):
    shape = at(shapely.Point(130, 100).buffer(60.001) - shapely.Point(130, 100).buffer(20.001))
    area = write_layer(tmp_path / name, "plot", [reprojected(shape, 32631, crs)], f"EPSG:{crs}")
    pointmill.convert(tiles, out := tmp_path / "out", area=area)
    rows = table(tiles)
    np.testing.assert_array_equal(
        table(results(out)), rows[shapely.contains_xy(shape, *rows.T[:2])]
    )
    assert [path.name for path in results(out)] == ["0.laz", "1.laz"]


@pytest.mark.parametrize(
    "text", ["500010,5700010,500050,5700060", "500010 5700010; 500050 5700060"]
)
def test_a_box_is_typed_in_several_ways(cli, tiles, tmp_path, text):
    status, printed, _ = cli("convert", *tiles, "--out", tmp_path / "out", "--area", text, "--json")
    expected = inside(table(tiles), [*CORNER + 10, 500050, 5700060])
    assert (status, json.loads(printed)["points"]) == (0, len(expected))
    assert [path.name for path in results(tmp_path / "out")] == ["0.laz"]


def test_a_tile_index_names_the_tiles_and_what_it_lacks_is_said(tiles, tmp_path, caplog):
    shapes = [shapely.box(0, 0, 150, 100), shapely.Polygon([(0, 100), (300, 100), (0, 400)])]
    shapes += [shapely.box(9000, 0, 9100, 100)]
    index = write_layer(
        tmp_path / "i.gpkg",
        "sheets",
        [*map(at, shapes)],
        "EPSG:32631",
        NAME=["A1.laz", "B 2", "far"],
    )
    report = pointmill.convert(tiles, tmp_path / "out", grid=index)
    assert [path.name for path in report.outputs] == ["A1.laz", "B 2.laz"]
    rows = table(tiles)
    np.testing.assert_array_equal(table(report.outputs[:1]), inside(rows, at(shapes[0]).bounds))
    assert f"holds {len(rows) - len(table(report.outputs)):,} points" in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": ["../up", "b"]}, "will not do for a file"),
        ({"name": ["a", "A"]}, "one file's on many disks"),
        ({"sheet": ["a", "b"]}, "has no name.*sheet"),
    ],
)
def test_a_bad_tile_index_is_refused(tiles, tmp_path, fields, message):
    shapes = [at(shapely.box(0, 0, 99, 99)), at(shapely.box(99, 0, 199, 99))]
    index = write_layer(tmp_path / "i.gpkg", "sheets", shapes, "EPSG:32631", **fields)
    with pytest.raises(PointmillError, match=message):
        pointmill.convert(tiles, tmp_path / "out", grid=index)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"area": "0,0,10,10"}, "lies on none of the files, which span 500000,5700000,500260"),
        ({"area": "5,5,1,1"}, "is no box"),
        ({"area": "missing.gpkg"}, "missing.gpkg"),
        ({"grid": "1,000"}, "Cannot cut tiles"),
        ({"grid": 0}, "Cannot cut tiles"),
        ({"map_codes": "5=3,5=4"}, "Cannot map"),
        ({"map_codes": "5=300"}, "Cannot map"),
        ({"las_version": "2.0"}, "Cannot write LAS"),
        ({"las_version": 1.2, "format": "copc"}, "is not LAS 1.2"),
        ({"to_crs": "EPSG:4978"}, "cannot be put in"),
    ],
)
def test_a_wrong_option_is_refused_and_nothing_is_written(tiles, tmp_path, options, message):
    with pytest.raises(PointmillError, match=message):
        pointmill.convert(tiles, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_grid_of_too_many_tiles_is_refused_at_once(tmp_path):
    tile = write_tile(tmp_path / "a.laz", [0, 0, 900, 900], 30_000)
    with pytest.raises(PointmillError, match="the limit is 200,000"):
        pointmill.convert(tile, tmp_path / "out", grid=1)


def test_a_grid_in_feet_has_round_names(tmp_path):
    tile = write_tile(tmp_path / "a.laz", [0, 0, 900, 400], crs=2263)
    names = [path.stem for path in pointmill.convert(tile, tmp_path / "out", grid="500ft").outputs]
    assert names == ["500000_5700000", "500500_5700000"]


@pytest.mark.parametrize("point_format", range(11))
def test_every_byte_of_a_record_is_kept(tmp_path, point_format):
    las = random_las(path := tmp_path / "a.las", point_format, extra_bytes=True)
    if point_format >= 9:
        las.scanner_channel[:] = 0
        las.write(path)
    [copy] = pointmill.convert(path, tmp_path / "out", format="laz").outputs
    assert laspy.read(copy).points.array.tobytes() == las.points.array.tobytes()


def test_las_1_4_has_a_new_point_format_its_crs_as_wkt_and_room_for_codes(tmp_path):
    old = write_tile(tmp_path / "a.laz", [0, 0, 50, 50], point_format=3, extra={"a": "u2"})
    assert (
        "--las-version 1.4"
        in pointmill.convert(old, tmp_path / "no", map_codes="14=64").failed[0].error
    )
    codes = {2: 6, 6: 2, 14: 64}
    [new] = pointmill.convert(old, tmp_path / "out", las_version="1.4", map_codes=codes).outputs
    before, after = laspy.read(old), laspy.read(new)
    assert (str(after.header.version), after.point_format.id) == ("1.4", 7)
    assert after.header.global_encoding.wkt
    assert (after.header.parse_crs().to_epsg(), after.vlrs.get("GeoKeyDirectoryVlr")) == (32631, [])
    assert list(after.classification) == [
        codes.get(own, own) for own in np.array(before.classification)
    ]
    for name in "X", "red", "a", *FIELDS[1:]:
        np.testing.assert_array_equal(after[name], before[name])


def test_las_1_2_keeps_the_infrared_and_refuses_what_it_cannot_hold(tmp_path):
    las = laspy.read(new := write_tile(tmp_path / "a.laz", [0, 0, 50, 50], point_format=8))
    las.classification[0] = 64
    las.write(new)
    assert "reaches 64" in pointmill.convert(new, tmp_path / "no", las_version=1.2).failed[0].error
    [old] = pointmill.convert(new, tmp_path / "out", las_version=1.2, map_codes="64=1").outputs
    after = laspy.read(old)
    assert (str(after.header.version), after.point_format.id) == ("1.2", 3)
    assert after.header.parse_crs().to_epsg() == 32631
    np.testing.assert_array_equal(
        table([old], "nir", *FIELDS[1:]), table([new], "nir", *FIELDS[1:])
    )
    assert_true_header(old)


def test_other_formats_are_converted_and_cut(tiles, tmp_path):
    [ply] = pointmill.convert(tiles[0], tmp_path / "ply", format="ply").outputs
    [text] = pointmill.convert(ply, tmp_path / "a.csv").outputs
    [copc] = pointmill.convert(text, tmp_path / "copc", format="copc").outputs
    pointmill.convert(text, tmp_path / "grid", grid=100)
    for paths in [copc], results(tmp_path / "grid"):
        np.testing.assert_array_equal(table(paths, *FIELDS), table(tiles[:1], *FIELDS))
        assert laspy.read(paths[0]).header.parse_crs().to_epsg() == 32631


def test_a_rerun_writes_only_the_tiles_of_a_changed_file(tiles, tmp_path):
    pointmill.convert(tiles, out := tmp_path / "out", grid=100)
    before = {path: path.stat().st_mtime_ns for path in results(out)}
    assert {file.status for file in pointmill.convert(tiles, out, grid=100).files} == {"skipped"}
    las = laspy.read(tiles[1])
    las.intensity += 1
    las.write(tiles[1])
    pointmill.convert(tiles, out, grid=100)
    assert {p.name[:6] for p, time in before.items() if p.stat().st_mtime_ns == time} == {"500000"}
    np.testing.assert_array_equal(table(results(out), *FIELDS), table(tiles, *FIELDS))


def test_another_grid_in_the_same_folder_doubles_no_point(tiles, tmp_path):
    pointmill.convert(tiles, out := tmp_path / "out", grid=70)
    pointmill.convert(tiles, out, grid=200)
    np.testing.assert_array_equal(table(results(out)), table(tiles))


def test_a_tile_never_loses_the_points_of_a_file_that_is_left_out_or_fails(tiles, tmp_path):
    pointmill.convert(tiles, out := tmp_path / "out", grid=100)
    rows = table(tiles)
    with pytest.raises(PointmillError, match=r"has points of 1\.laz, which this command was not"):
        pointmill.convert(tiles[:1], out, grid=100)
    tiles[1].write_bytes(b"damaged")
    assert len(pointmill.convert(tiles, out, grid=100).failed) == 1
    np.testing.assert_array_equal(table(results(out)), rows)


def test_inputs_and_edited_tiles_are_not_replaced(tiles, tmp_path):
    with pytest.raises(PointmillError, match="would overwrite an input"):
        pointmill.convert(tiles, tiles[0].parent, overwrite=True)
    first = pointmill.convert(tiles, out := tmp_path / "out", grid=100).outputs[0]
    with pytest.raises(PointmillError, match="would overwrite an input"):
        pointmill.convert(out, out, grid=100, overwrite=True)
    first.write_bytes(b"mine")
    with pytest.raises(PointmillError, match="changed after"):
        pointmill.convert(tiles, out, grid=100)
    assert first.read_bytes() == b"mine"


def test_a_virtual_point_cloud_is_written_and_read(tiles, tmp_path):
    pointmill.convert(tiles, tmp_path / "all.vpc", grid=100)
    (tmp_path / "all/500200_5700200.laz").write_bytes(b"far from the area, and never opened")
    area = [*CORNER + 20, *CORNER + 120]
    report = pointmill.convert(tmp_path / "all.vpc", tmp_path / "out", area=area)
    assert (len(report.files), report.failed) == (4, [])
    np.testing.assert_array_equal(table(report.outputs), inside(table(tiles), area))


def test_points_are_reprojected_and_keep_their_heights_and_datum(tmp_path):
    tile = write_tile(tmp_path / "a.laz", [0, 0, 90, 90], crs="EPSG:25831+5709")
    [moved] = pointmill.convert(tile, tmp_path / "out", to_crs="EPSG:25832").outputs
    before, after = laspy.read(tile), laspy.read(moved)
    x, y = pyproj.Transformer.from_crs(25831, 25832, always_xy=True).transform(before.x, before.y)
    np.testing.assert_allclose(after.xyz, np.column_stack([x, y, before.z]), atol=6e-4, rtol=0)
    assert [own.to_epsg() for own in after.header.parse_crs().sub_crs_list] == [25832, 5709]
    assert_true_header(moved)


def test_another_height_datum_is_refused_without_its_grid(tmp_path):
    tile = write_tile(tmp_path / "a.laz", [0, 0, 90, 90], crs="EPSG:25831+5709")
    [failure] = pointmill.convert(tile, tmp_path / "out", to_crs="EPSG:25831+3855").failed
    assert "heights cannot be taken" in failure.error
    assert not results(tmp_path / "out")


def test_heights_take_the_unit_of_the_new_crs_and_that_is_said(tmp_path, caplog):
    tile = write_tile(
        tmp_path / "a.laz", [490_000, -5_500_000, 490_090, -5_499_910], crs="EPSG:2263+6360"
    )
    [moved] = pointmill.convert(tile, tmp_path / "out", to_crs=26918).outputs
    after = laspy.read(moved)
    np.testing.assert_allclose(after.z, np.array(laspy.read(tile).z) * 1200 / 3937, atol=6e-4)
    assert after.header.parse_crs().sub_crs_list[1].to_epsg() == 5703
    assert "from the US survey foot to the metre" in caplog.text


def test_ellipsoidal_heights_follow_a_change_of_datum_and_that_is_said(tmp_path, caplog):
    source = pyproj.CRS(32631).to_3d()
    tile = write_tile(tmp_path / "a.laz", [0, 0, 90, 90], crs=source)
    [moved] = pointmill.convert(tile, tmp_path / "out", to_crs=23031).outputs
    move = pyproj.Transformer.from_crs(source, pyproj.CRS(23031).to_3d(), always_xy=True)
    expected = np.column_stack(move.transform(*laspy.read(tile).xyz.T))
    np.testing.assert_allclose(laspy.read(moved).xyz, expected, atol=6e-4, rtol=0)
    assert "Heights change their datum" in caplog.text


def test_a_file_with_no_crs_or_another_fails_alone(tiles, tmp_path):
    bare = write_tile(tmp_path / "bare.laz", [0, 300, 90, 390], crs=None)
    odd = write_tile(tmp_path / "odd.laz", [0, 300, 90, 390], crs=32632)
    [failure] = pointmill.convert([*tiles, bare, odd], tmp_path / "a", to_crs=25831).failed
    assert (failure.input, "--crs" in failure.error) == (bare, True)
    [failure] = pointmill.convert([*tiles, odd], tmp_path / "b", grid=100).failed
    assert (failure.input, "Run them apart" in failure.error) == (odd, True)


@pytest.mark.parametrize("crs", [32631, 25832, 4326])
def test_a_box_may_be_in_the_new_crs_in_that_of_the_files_or_in_degrees(tiles, tmp_path, crs):
    box = reprojected(at(shapely.box(60, 60, 160, 160)), 32631, crs).envelope
    pointmill.convert(tiles, out := tmp_path / "out", area=box.bounds, to_crs=25832)
    expected = shapely.contains_xy(reprojected(box, crs, 32631), *table(tiles).T[:2]).sum()
    assert len(table(results(out))) == pytest.approx(expected, abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"las_version": 1.2}, {"format": "copc"}])
def test_pdal_reads_every_point_of_the_tiles(pdal, tmp_path, options):
    files = [
        write_tile(tmp_path / f"{n}.laz", [60 * n, 0, 60 * n + 60, 150], 150_000, n) for n in (0, 1)
    ]
    outputs = pointmill.convert(files, tmp_path / "out", grid=100, **options).outputs
    merged = tmp_path / "merged.las"
    subprocess.run([pdal, "merge", *outputs, merged], check=True, capture_output=True)
    np.testing.assert_array_equal(table([merged], *FIELDS), table(files, *FIELDS))
    assert laspy.read(merged).header.parse_crs().to_epsg() == 32631


def test_another_grid_takes_the_place_of_the_old_one_in_any_format(tiles, tmp_path, caplog):
    pointmill.convert(tiles, out := tmp_path / "out", grid=100)
    pointmill.convert(tiles, out, grid=100, format="las")
    assert len(results(out)) == 18
    assert pointmill.convert(tiles, out, grid=70, format="las").outputs == results(out)
    pointmill.convert(tiles[:1], out, grid=150)
    assert "They overlap the new results" in caplog.text


def test_heights_over_the_ground_take_the_new_unit_too(tmp_path, caplog):
    xyz, heights = np.array([[5e5, 5e6, 9.0]] * 2), np.float32([0, 3.048])
    cloud = pointmill.PointCloud(xyz, {"height_above_ground": heights}, parse_crs("EPSG:32631"))
    write(path := tmp_path / "a.laz", cloud)
    pointmill.convert(path, tmp_path / "b.laz", to_crs="EPSG:2227")
    assert list(laspy.read(tmp_path / "b.laz").height_above_ground) == pytest.approx([0, 10], 1e-4)
    assert "far outside the area that NAD83 / California" in caplog.text
