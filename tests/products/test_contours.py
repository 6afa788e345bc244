import numpy as np
import pytest
import shapely
from scipy import ndimage

import pointmill
from pointmill import PointCloud, PointmillError, read
from pointmill.formats import write
from tests import valley as v
from tests.site import ORIGIN, read_layer, read_raster, write_cut


@pytest.fixture(scope="module")
def drawn(wet, tmp_path_factory):
    out = tmp_path_factory.mktemp("contours")
    pointmill.deliver(wet, out, product="dtm,contours", model="none")
    return out


def hill(path, scale=1.0):
    """A cone with its top on the corner of four blocks."""
    x, y = np.random.default_rng(0).uniform(-60, 60, (2, 60_000))
    xyz = np.column_stack([x + 500_224, y + 5_700_096, 20.2 - 0.2 * np.hypot(x, y)])
    write(path, PointCloud(xyz / scale, {"classification": np.full(len(x), 2, np.uint8)}))
    return path


def test_they_follow_the_terrain_and_never_cross_or_enter_water(drawn):
    lines, fields = read_layer(drawn / "contours.gpkg")
    z, x, y = read_raster(drawn / "dtm.vrt")
    xy, line = shapely.get_coordinates(lines, return_index=True)
    under = ndimage.map_coordinates(z, [y[0, 0] - xy[:, 1], xy[:, 0] - x[0, 0]], order=1)
    assert np.nanmax(np.abs(under - fields["elevation"][line])) < 0.125
    first, second = shapely.STRtree(lines).query(lines, "intersects")
    assert (first == second).all()
    assert shapely.is_simple(lines).all()
    assert not shapely.intersects(lines, (v.LAKE | v.RIVER).buffer(-1.5)).any()
    assert shapely.length(lines).min() >= 10
    np.testing.assert_array_equal(fields["index"], fields["elevation"] % 2.5 == 0)


def test_they_do_not_depend_on_the_files(drawn, wet, tmp_path):
    pointmill.contours(write_cut(read(wet), tmp_path / "cut"), tmp_path / "contours.gpkg")
    ours, theirs = (read_layer(own / "contours.gpkg")[0] for own in (drawn, tmp_path))
    assert shapely.to_wkt(ours).tolist() == shapely.to_wkt(theirs).tolist()


def test_a_ring_is_whole_and_smooth_across_blocks(tmp_path):
    pointmill.contours(hill(tmp_path / "a.laz"), out := tmp_path / "c.gpkg", interval=2)
    lines, fields = read_layer(out)
    rings = lines[fields["elevation"] >= 10]
    assert shapely.is_closed(rings).tolist() == [True] * 5
    radii = 5 * (20.2 - np.arange(10, 20, 2))
    assert shapely.length(rings) / (2 * np.pi) == pytest.approx(radii, abs=1.2)
    away = np.hypot(*(shapely.get_coordinates(rings[0]) + ORIGIN - [500_224, 5_700_096]).T)
    assert np.ptp(away) < 0.1


def test_an_interval_in_feet_gives_round_heights(tmp_path):
    source = hill(tmp_path / "a.laz", 0.3048)
    pointmill.contours(source, out := tmp_path / "c.gpkg", interval="2ft", units="ft")
    assert set(read_layer(out)[1]["elevation"]) >= set(range(30, 62, 2))
    assert not (read_layer(out)[1]["elevation"] % 2).any()
    with pytest.raises(PointmillError, match="contours every"):
        pointmill.contours(source, out, interval=0)
