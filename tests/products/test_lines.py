import numpy as np
import pyogrio.raw
import pytest
import shapely
from scipy.spatial import KDTree

import pointmill
from benchmarks.corridors import corridor, dense, found_once, hanging
from pointmill import PointCloud
from pointmill.formats import write
from tests.site import ORIGIN, read_layer, write_cut


def shapes_of(path, layer):
    return shapely.from_wkb(pyogrio.raw.read(path, layer=layer)[2])


@pytest.mark.parametrize(("seed", "is_street"), [(0, False), (1, False), (2, True), (3, True)])
def test_each_conductor_of_each_span_comes_out_once(tmp_path, seed, is_street):
    truth = corridor(np.random.default_rng(seed), is_street, spans=3)
    write(tmp_path / "a.laz", truth.cloud)
    report = pointmill.lines(
        tmp_path / "a.laz", path := tmp_path / "l.gpkg", units="m", water="none"
    )
    assert found_once(truth.conductors, shapes_of(path, "conductors")).all()
    assert (report.figures["conductors"], report.figures["spans"]) == (len(truth.conductors), 3)
    towers = shapely.get_coordinates(shapes_of(path, "towers"))
    away, nearest = KDTree(truth.towers[:, :2]).query(towers)
    assert len(towers) == (2 if is_street else 4)  # a line's last pole is no meeting of spans
    assert away.max() < 1.5
    heights = np.diff(truth.towers[nearest, 2:])[:, 0]
    assert read_layer(path, "towers")[1]["height"] == pytest.approx(heights, abs=0.3)


WIRES = [
    (np.array([x, y, 25.0]), np.array([x + 150, y, 25.0])) for x in (10, 160) for y in (56, 64)
]
TREES = {"near": (85, 53, 17), "tall": (230, 80, 28), "safe": (120, 85, 22)}


@pytest.fixture(scope="module")
def parts():
    """Two spans. The model has called part of a tower and of a wire vegetation."""
    rng = np.random.default_rng(0)
    xy = rng.uniform((0, 20), (320, 100), (100_000, 2))
    z, codes = np.zeros(len(xy)), np.full(len(xy), 2)
    for x, y, height in TREES.values():
        hit = ((away := np.hypot(*(xy - (x, y)).T)) < 3.5) & (rng.random(len(xy)) < 0.8)
        z[hit], codes[hit] = height - 0.3 * away[hit] ** 2, 5
    z[is_roof := (np.abs(xy - (260, 64)) < 5).all(axis=1)], codes[is_roof] = 17, 6
    found = [(np.column_stack([xy, z]), codes)]
    for ends in WIRES:
        shares = rng.random(600)
        codes = np.where(np.abs(shares - 0.3) < 0.03, 5, 14)
        found.append((rng.normal(hanging(*ends, 5, shares), 0.03), codes))
    for x in (10, 160, 310):
        body = rng.uniform((x - 1, 59, 0), (x + 1, 61, 28), (300, 3))
        xyz = np.vstack([body, rng.uniform((x - 0.5, 56, 25), (x + 0.5, 64, 26), (100, 3))])
        found.append((xyz, np.where(rng.random(400) < 0.3, 5, 15)))
    xyz, codes = map(np.concatenate, zip(*found, strict=True))
    return xyz.round(3), codes.astype(np.uint8)


@pytest.mark.parametrize("pylon_code", [15, 5])
def test_what_is_too_near_is_found_and_no_tower_or_wire_is(site, parts, tmp_path, pylon_code):
    xyz, codes = parts[0], np.where(parts[1] == 15, np.uint8(pylon_code), parts[1])
    own = (xyz[:, 0] > 15) & (xyz[:, 0] < 305) | (pylon_code == 15)
    (tiles := tmp_path / "tiles").mkdir()
    write_cut(
        PointCloud(xyz[own] + [*ORIGIN, 0], {"classification": codes[own]}, site.crs), tiles, 2
    )
    pointmill.lines(tiles, path := tmp_path / "l.gpkg")
    wires = KDTree(np.concatenate([hanging(*ends, 5, np.linspace(0, 1, 9000)) for ends in WIRES]))
    shapes, fields = read_layer(path, "encroachments")
    assert fields["kind"].tolist() == ["building", "vegetation"]
    for shape, distance, place in zip(
        shapes, fields["distance"], [(260, 64), (85, 53)], strict=True
    ):
        assert shape.distance(shapely.Point(place)) < 1
        near = (np.hypot(*(xyz[:, :2] - place).T) < 8) & (xyz[:, 2] < 18)
        assert distance == pytest.approx(wires.query(xyz[near])[0].min(), abs=0.03)
    tops, fields = read_layer(path, "hazard_trees")
    assert shapely.get_coordinates(tops) == pytest.approx(np.array([TREES["tall"][:2]]), abs=0.5)
    assert fields["distance"][0] == pytest.approx(np.hypot(16, 20), abs=0.5)
    _, fields = read_layer(path, "conductors")
    assert fields["span"].tolist() == [1, 1, 2, 2]
    assert pylon_code == 5 or fields["sag"] == pytest.approx([5] * 4, abs=0.1)
    assert fields["rmse"] == pytest.approx([0.042] * 4, abs=0.01)


def test_feet_and_a_wider_clearance(parts, tmp_path):
    write(tmp_path / "a.laz", PointCloud(parts[0] / 0.3048, {"classification": parts[1]}))
    pointmill.lines(tmp_path / "a.laz", path := tmp_path / "l.gpkg", units="ft", clearance=20.5)
    _, fields = read_layer(path, "encroachments")
    assert fields["distance"][fields["kind"] == "ground"].min() == pytest.approx(
        20 / 0.3048, abs=0.2
    )
    lowest = dense(shapes_of(path, "conductors")[0])[:, 2].min()
    assert lowest == pytest.approx(20 / 0.3048, abs=0.2)


@pytest.mark.parametrize("suffix", ["gpkg", "shp", "dxf", "csv", "geojson"])
def test_a_survey_with_no_wires_says_so(whole, tmp_path, suffix):
    report = pointmill.lines(whole, tmp_path / f"l.{suffix}")
    assert "no wires" in report.warnings[0]
    assert all(path.exists() for path in report.outputs)


def crown(x, y, height, code, rng):
    away, angle = 3.5 * np.sqrt(rng.random(400)), rng.uniform(0, 2 * np.pi, 400)
    xyz = np.column_stack(
        [x + away * np.cos(angle), y + away * np.sin(angle), height - 0.4 * away**2]
    )
    return xyz, np.full(400, code, np.uint8)


def test_trees_by_a_pylon_or_without_a_class_count_and_a_line_that_stops_is_told(parts, tmp_path):
    rng, (xyz, codes) = np.random.default_rng(0), parts
    is_lost = (codes != 2) & (xyz[:, 0] > 165) & (xyz[:, 2] > 19)  # the second span, and its tower
    trees = crown(157, 68, 23, 5, rng), crown(40, 66, 20, 1, rng)
    xyz, codes = map(np.concatenate, zip((xyz[~is_lost], codes[~is_lost]), *trees, strict=True))
    write(tmp_path / "a.laz", PointCloud(xyz, {"classification": codes}))
    report = pointmill.lines(tmp_path / "a.laz", path := tmp_path / "l.gpkg", units="m")
    _, fields = read_layer(path, "encroachments")
    found = sorted(zip(fields["near_x"], fields["kind"], strict=True))
    assert [kind for _, kind in found] == ["other", "vegetation", "vegetation"]
    assert [x for x, _ in found] == pytest.approx([40, 85, 157], abs=2)
    assert report.figures["stops"] == [pytest.approx([160, 60], abs=2)]
    assert "Wires stop inside the survey at 1 place" in report.warnings[0]


def test_a_bundle_is_one_span_of_several_wires(tmp_path):
    rng, offsets = np.random.default_rng(0), [(0, y, z) for y in (0, 0.4) for z in (0, 0.4)]
    ends = [np.add(own, offset) for own in WIRES[::2] for offset in offsets]
    wires = [rng.normal(hanging(*own, 5, rng.random(300)), 0.04) for own in ends]
    xyz = np.vstack([rng.uniform((10, 40, 0), (310, 70, 0), (9000, 3)), *wires])
    codes = np.where(xyz[:, 2] > 0, 14, 2).astype(np.uint8)
    write(tmp_path / "a.laz", PointCloud(xyz.round(3), {"classification": codes}))
    pointmill.lines(tmp_path / "a.laz", path := tmp_path / "l.gpkg", units="m")
    truth = [hanging(*own, 5, np.linspace(0, 1, 2000)) for own in ends]
    assert found_once(truth, shapes_of(path, "conductors")).all()
    assert read_layer(path, "conductors")[1]["bundle"].tolist() == [1] * 4 + [2] * 4
    assert len(shapes_of(path, "towers")) == 1
