"""Every format of a layer, as GDAL reads it back."""

import csv

import numpy as np
import pyogrio.raw
import pytest
import shapely

import pointmill
from pointmill import PointmillError
from tests import valley as v
from tests.gis import reprojected, write_layer

LAYERS = "water", "contours", "footprints", "volume"


def read_back(path):
    about, _, shapes, values = pyogrio.raw.read(path)
    return shapely.from_wkb(shapes), dict(zip(about["fields"], values, strict=True)), about["crs"]


@pytest.fixture(scope="module")
def deliver(wet, tmp_path_factory):
    out = tmp_path_factory.mktemp("formats")
    zones = write_layer(out / "z.gpkg", "z", [v.placed(v.ZONE)], "EPSG:32631", name=["=1+1 żółw"])

    def deliver(suffix):
        options = {"model": "none", "zones": zones, "layer_format": suffix}
        pointmill.deliver(wet, out / "out", product=[*LAYERS, "trees"], **options)
        return out / "out"

    deliver("gpkg")
    return deliver


@pytest.mark.parametrize("suffix", ["shp", "geojson"])
def test_a_gis_format_has_the_same_features(deliver, suffix):
    out = deliver(suffix)
    for name in LAYERS:
        shapes, fields, crs = read_back(out / f"{name}.{suffix}")
        expected, others, _ = read_back(out / f"{name}.gpkg")
        assert shapely.has_z(shapes).tolist() == shapely.has_z(expected).tolist()
        shapes = reprojected(shapes, crs, 32631)
        assert shapely.hausdorff_distance(shapes, expected).max() < 0.02
        assert {key: fields[key].tolist() for key in others} == {
            key: own.tolist() for key, own in others.items()
        }
    assert not len(read_back(out / f"trees_crowns.{suffix}")[0])


def test_a_drawing_has_3d_lines_on_named_layers(deliver):
    out = deliver("dxf")
    (lines, fields, _), (expected, others, _) = map(
        read_back, sorted(out.glob("contours.[dg][xp]*"))
    )
    xyz = (shapely.get_coordinates(own, include_z=True) for own in (lines, expected))
    np.testing.assert_allclose(*xyz, atol=1e-3, rtol=0)
    np.testing.assert_array_equal(fields["Layer"] == "contours_index", others["index"])
    rings = read_back(out / "water.dxf")[0]
    assert shapely.is_closed(rings).tolist() == [True] * 3  # one is the island's
    z = shapely.get_coordinates(read_back(out / "footprints.dxf")[0], include_z=True)[:, 2]
    assert set(z) == set(read_back(out / "footprints.gpkg")[1]["ground_z"])


def test_a_table_keeps_text_as_text(deliver):
    with (deliver("csv") / "volume.csv").open(encoding="utf-8") as stream:
        [row] = csv.DictReader(stream)
    assert row["name"] == "'=1+1 żółw"
    assert v.placed(v.ZONE).contains(shapely.Point(float(row["x"]), float(row["y"])))


def test_no_part_of_a_users_shapefile_is_replaced(wet, tmp_path):
    (mine := tmp_path / "a.dbf").write_text("mine")
    with pytest.raises(PointmillError, match="--overwrite"):
        pointmill.water(wet, tmp_path / "a.shp")
    assert mine.read_text() == "mine"
