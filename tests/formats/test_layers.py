import numpy as np
import pyogrio
import pyproj
import pytest
import rasterio
import shapely

from pointmill import PointmillError
from pointmill.formats.layers import open_layer
from tests.gis import die_while_saving, held, query, write_layer
from tests.needs import posix_only
from tests.processes import python

SQUARE = shapely.box(500_000, 6_600_000, 500_010, 6_600_010)
COUNTY = "+proj=tmerc +lon_0=3.3 +lat_0=46 +x_0=1234 +ellps=GRS80 +type=crs"


def fixes_of(path):
    return open_layer(path, "fixes", {"class": int, "z_min": float})


def classes_in(path):
    return [feature.fields["class"] for feature in fixes_of(path).read()[0]]


def squares(*codes):
    return [(SQUARE, {"class": code}) for code in codes]


@pytest.fixture
def town(tmp_path):
    write_layer(path := tmp_path / "town.gpkg", "landuse", [SQUARE], **{"class": [9]})
    return write_layer(path, "roads", [SQUARE.exterior], kind="LineString", name=["High Street"])


@pytest.fixture
def saved(tmp_path):
    (layer := fixes_of(tmp_path / "fixes.gpkg")).create("EPSG:2154", [])
    layer.append(squares(2, 6))
    return layer.path


@pytest.mark.parametrize("crs", ["EPSG:2154", "EPSG:32631", COUNTY, None])
def test_among_several_layers_only_the_namesake_is_used_or_made(town, crs, caplog):
    def others():
        return [query(town, f"SELECT * FROM {name}") for name in ("landuse", "roads")]

    before, layer = others(), fixes_of(town)
    assert not layer.exists()
    for use in (layer.read, lambda: layer.append(squares(6)), lambda: layer.remove([1])):
        with pytest.raises(PointmillError, match="Its layers are: landuse, roads"):
            use()
    layer.create(crs and pyproj.CRS(crs).to_wkt(), [])
    assert "and not landuse" in caplog.text
    layer.append(squares(6))
    assert (classes_in(town), others()) == ([6], before)
    stated = layer.read()[1]
    assert pyproj.CRS(stated).equals(crs) if crs else stated is None
    assert query(town, "PRAGMA foreign_key_check") == []


def test_an_only_layer_may_have_any_name_and_a_style(tmp_path):
    path = write_layer(tmp_path / "a.gpkg", "my errors", [SQUARE], Class=[9])
    write_layer(path, "layer_styles", None, styleQML=["<qgis/>"], **{"class": [1]})
    fixes_of(path).append([(SQUARE, {"class": 6, "z_min": 1.5})])
    assert [own.fields for own in fixes_of(path).read()[0]] == [
        {"class": 9},
        {"class": 6, "zmin": 1.5},
    ]


@pytest.mark.parametrize("product", ["footprints", "crowns", "issues"])
def test_a_product_is_never_taken_for_corrections(tmp_path, product):
    path = write_layer(tmp_path / "a.gpkg", product, [SQUARE], **{"class": [9]})
    assert not fixes_of(path).exists()
    fixes_of(path).create("EPSG:2154", [])
    assert (classes_in(path), query(path, f"SELECT class FROM {product}")) == ([], [(9,)])


def test_the_layer_is_made_beside_a_raster(tmp_path):
    grid = {"width": 4, "height": 4, "transform": rasterio.Affine(1, 0, 0, 0, -1, 9)}
    path, pixels = tmp_path / "a.gpkg", np.full((1, 4, 4), 7, np.uint8)
    with rasterio.open(path, "w", count=1, dtype="uint8", crs="EPSG:2154", **grid) as raster:
        raster.write(pixels)
    fixes_of(path).create("EPSG:2154", [])
    fixes_of(path).append(squares(6))
    with rasterio.open(path) as raster:
        assert (classes_in(path), raster.read(1).tolist()) == ([6], pixels[0].tolist())


def test_a_namesake_without_the_field_is_not_passed_over(town):
    write_layer(town, "Fixes", [SQUARE], code=[6])
    with pytest.raises(PointmillError, match="its layer Fixes has no field class"):
        fixes_of(town).read()


def test_a_file_that_is_held_in_wal_mode_keeps_everyones_edits(town):
    with held(town, "PRAGMA journal_mode = WAL; CREATE TABLE notes AS SELECT 'theirs';"):
        fixes_of(town).create("EPSG:2154", [])
        fixes_of(town).append(squares(2, 6))
        fixes_of(town).remove([1])
        assert classes_in(town) == [6]
        assert town.with_name("town.gpkg-wal").exists()
    assert (classes_in(town), query(town, "SELECT * FROM notes")) == ([6], [("theirs",)])
    assert query(town, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("kind", ["Polygon", "MultiPolygon", "Polygon Z"])
def test_gdal_finds_a_new_polygon_through_the_spatial_index(tmp_path, kind):
    far = shapely.box(0, 0, 1, 1)
    path = write_layer(tmp_path / "a.gpkg", "a", [far], kind=kind, **{"class": [9]})
    fixes_of(path).append(squares(6))
    _, _, (found,), _ = pyogrio.raw.read(path, bbox=(500_009, 6_600_009, 500_020, 6_600_020))
    found, about = shapely.from_wkb(found), pyogrio.read_info(path)
    assert found.geom_type + " Z" * found.has_z == kind
    assert found.equals(SQUARE)
    assert (about["features"], about["total_bounds"]) == (2, (0, 0, 500_010, 6_600_010))


def test_what_a_killed_writer_left_is_rolled_back(saved):
    die_while_saving(saved)
    assert classes_in(saved) == [2, 6]


def test_the_journal_of_a_deleted_file_is_not_played_into_a_new_one(saved):
    die_while_saving(saved)
    saved.unlink()
    fixes_of(saved).create(None, [])
    assert (classes_in(saved), query(saved, "PRAGMA integrity_check")) == ([], [("ok",)])


def test_an_edit_of_several_features_is_all_or_nothing(saved):
    refusal = "BEGIN SELECT RAISE(ABORT, 'no'); END"
    query(saved, f"CREATE TRIGGER a BEFORE INSERT ON fixes WHEN NEW.class = 4 {refusal}")
    query(saved, f"CREATE TRIGGER b BEFORE DELETE ON fixes WHEN OLD.class = 6 {refusal}")
    with pytest.raises(PointmillError, match="cannot be changed"):
        fixes_of(saved).append(squares(3, 4))
    with pytest.raises(PointmillError, match="cannot be changed"):
        fixes_of(saved).remove([1, 2])
    assert classes_in(saved) == [2, 6]


def test_a_height_is_not_cut_to_fit_a_field_of_whole_numbers(tmp_path):
    path = write_layer(tmp_path / "a.gpkg", "a", [SQUARE], z_min=[1], **{"class": [9]})
    with pytest.raises(PointmillError, match="z_min holds whole numbers"):
        fixes_of(path).append([(SQUARE, {"class": 6, "z_min": 1.9})])


_WITHOUT_ROOM = """
import resource, sys, pyogrio, shapely
from pathlib import Path
from pointmill import PointmillError
from pointmill.formats.layers import open_layer
for path in map(Path, sys.argv[1:]):
    layer = open_layer(path, "fixes", {"class": int})
    room = path.stat().st_size if path.exists() else 50
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        if layer.exists():
            layer.append([(shapely.Point(0, 0).buffer(1, 100), {"class": 3})] * 9)
        else:
            layer.create("EPSG:2154", [])
    except PointmillError as error:
        print(error)
"""


@posix_only
def test_a_disk_that_fills_is_reported_and_leaves_the_files_as_they_were(tmp_path, saved, town):
    fixes_of(text := tmp_path / "a.geojson").create(None, [])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    paths = saved, town, text, tmp_path / "new.gpkg", tmp_path / "new.geojson"
    ended = python("-c", _WITHOUT_ROOM, *paths)
    assert ended.stdout.count("Free some space") == len(paths), ended
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "folder",
    ["done! #2", "été 100%", *(pytest.param(n, marks=posix_only) for n in ("2?", 'a "b": c'))],
)
@pytest.mark.parametrize("name", ["a.gpkg", "a.shp"])
def test_a_path_is_never_parsed(tmp_path, folder, name):
    (plain := tmp_path / "plain").mkdir()
    write_layer(plain / name, "a", [SQUARE], **{"class": [9]})
    assert classes_in(plain.rename(tmp_path / folder) / name) == [9]


@pytest.mark.parametrize("name", ["a.gpkg", "a.shp"])
def test_a_file_of_another_format_is_not_followed(tmp_path, name):
    other = write_layer(tmp_path / "other.gpkg", "fixes", [SQUARE], **{"class": [9]})
    link = f'<OGRVRTLayer name="fixes"><SrcDataSource>{other}</SrcDataSource></OGRVRTLayer>'
    (tmp_path / name).write_text(f"<OGRVRTDataSource>{link}</OGRVRTDataSource>")
    with pytest.raises(PointmillError, match=r"it is no (GeoPackage|shapefile)"):
        classes_in(tmp_path / name)


def test_a_shapefile_needs_its_parts_in_any_letter_case_and_is_only_read(tmp_path):
    write_layer(tmp_path / "A.shp", "A", [SQUARE], CLASS=[9])
    for part in list(tmp_path.iterdir()):
        part.rename(part.with_suffix(part.suffix.upper()))
    path = tmp_path / "A.SHP"
    assert classes_in(path) == [9]
    with pytest.raises(PointmillError, match="does not edit shapefiles"):
        fixes_of(path).append(squares(6))
    (tmp_path / "A.DBF").unlink()
    with pytest.raises(PointmillError, match=r"A\.dbf is missing"):
        classes_in(path)
