import csv
import json

import numpy as np
import pytest
import shapely

import pointmill
from benchmarks import terrain
from pointmill import PointCloud, PointmillError
from pointmill.formats import write
from tests import valley as v
from tests.gis import write_layer
from tests.site import read_layer, read_raster

UTM, SHIFT, PIT = "EPSG:32631", [0.6, -0.9, 0.15], np.array([95.0, 150.0])


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    cloud = v.valley(1, heap=3, relief=lambda x, y: v.land(x, y) - v.cone(x, y, 2, PIT))
    cloud.xyz[:] += SHIFT
    write(path := tmp_path_factory.mktemp("later") / "later.laz", cloud)
    return path


@pytest.fixture
def zones(tmp_path):
    shapes = [v.placed(own) for own in (v.ZONE, shapely.Point(PIT).buffer(15), v.ISLAND)]
    return write_layer(tmp_path / "z.gpkg", "z", shapes, UTM, name=["=heap", "pit", "isle"])


def test_the_shift_is_taken_out_and_only_real_change_is_marked(cli, wet, later, zones, tmp_path):
    status, printed, _ = cli("change", wet, later, "--out", tmp_path, "--zones", zones, "--json")
    figures, fill, cut = json.loads(printed), v.cone_volume(3), v.cone_volume(2)
    assert status == 0
    assert figures["shift"] == pytest.approx(SHIFT, abs=0.02)
    assert 0.02 < figures["detection_limit"] < 0.08
    assert [figures["fill"], figures["cut"]] == pytest.approx([fill, cut], rel=0.02)
    by_zone = [own[name] for own in figures["zones"] for name in ("fill", "cut")]
    assert by_zone == pytest.approx([fill, 0, 0, cut, 0, 0], rel=0.02)
    shapes, fields = read_layer(tmp_path / "changes.gpkg", "changes")
    assert fields["kind"].tolist() == ["fill", "cut"]
    assert v.ZONE.buffer(2).contains(shapes[0])
    change, x, y = read_raster(tmp_path / "difference.vrt")
    assert np.nanmax(change) == pytest.approx(3, abs=0.25)
    assert np.isnan(change[shapely.contains_xy(v.LAKE.buffer(-3), x, y)]).all()
    with (tmp_path / "zones.csv").open(encoding="utf-8") as stream:
        assert [row["name"] for row in csv.DictReader(stream)] == ["'=heap", "pit", "isle"]


def test_two_scans_of_the_same_ground_show_no_change(wet, tmp_path):
    write(tmp_path / "again.laz", v.valley(2, returns=0))
    figures = pointmill.change(wet, tmp_path / "again.laz", tmp_path / "out").figures
    assert (figures["changes"], figures["cut"], figures["fill"]) == (0, 0, 0)


def test_a_known_shift_or_stable_ground_overrules_what_most_of_the_site_says(wet, tmp_path):
    write(
        raised := tmp_path / "b.laz", v.valley(1, relief=lambda x, y: v.land(x, y) + 0.4 * (y > 40))
    )
    stable = write_layer(tmp_path / "s.gpkg", "s", [v.placed(shapely.box(0, 0, 260, 36))], UTM)
    for options in ({"stable": stable}, {"shift": "none"}):
        figures = pointmill.change(wet, raised, tmp_path / "out", **options).figures
        assert figures["shift"] == pytest.approx([0, 0, 0], abs=0.03)
        assert (figures["cut"], figures["fill"] > 10_000) == (0, True)


def test_level_ground_gives_no_shift_in_plan(tmp_path, caplog):
    for seed, name in enumerate("ab"):
        xyz = np.random.default_rng(seed).uniform(0, [80, 80, 0.05], (30_000, 3)) + seed * 0.2
        write(tmp_path / f"{name}.laz", PointCloud(xyz, {"classification": np.full(len(xyz), 2)}))
    figures = pointmill.change(tmp_path / "a.laz", tmp_path / "b.laz", tmp_path / "out").figures
    assert figures["shift"] == pytest.approx([0, 0, 0.2], abs=0.005)
    assert "too even" in caplog.text


def test_dates_that_cannot_be_compared_are_refused(wet, tmp_path):
    cloud = v.valley()
    cloud.xyz[:, 0] += 5000
    write(tmp_path / "far.laz", cloud)
    with pytest.raises(PointmillError, match="too little ground in common"):
        pointmill.change(wet, tmp_path / "far.laz", tmp_path / "out")
    (tmp_path / "bad.laz").write_text("no cloud")
    with pytest.raises(PointmillError, match=r"bad\.laz, of the earlier date"):
        pointmill.change([wet, tmp_path / "bad.laz"], wet, tmp_path / "out")
    with pytest.raises(PointmillError, match="needs --before"):
        pointmill.deliver(wet, tmp_path / "out", product="change", model="none")


def test_a_delivery_has_the_change_and_its_job_repeats_it(wet, later, tmp_path):
    first = pointmill.deliver(later, tmp_path, product="change", model="none", before=wet)
    assert first.figures["changes"] == 2
    assert pointmill.deliver(job=tmp_path / "job.yaml").figures == first.figures


def test_a_real_hillside_split_into_two_dates(shared, tmp_path):
    plan, height, fill, cut, rest = terrain.change_scores(terrain.HILLS[0], tmp_path / "dates")
    assert (plan < 3, height < 1, abs(fill) < 2, abs(cut) < 2, rest < 0.2) == (True,) * 5


def test_a_small_overlap_that_has_mostly_changed_shows_no_shift(shared, tmp_path):
    cloud = pointmill.read(shared / "data/aerial/val/0931_6449_house.laz")
    x, y, _ = cloud.xyz.T
    write(tmp_path / "a.laz", cloud[x < 931145])
    cloud.xyz[(abs(x - 931140) < 8) & (abs(y - 6449670) < 8), 2] += 2
    write(tmp_path / "b.laz", cloud)
    figures = pointmill.change(tmp_path / "a.laz", tmp_path / "b.laz", tmp_path / "out").figures
    assert figures["shift"] == pytest.approx([0, 0, 0], abs=0.05)
