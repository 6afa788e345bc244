import json

import numpy as np
import pyproj
import pytest
import shapely

import pointmill
from pointmill import PointmillError
from pointmill.collection.frame import Frame
from pointmill.formats import write
from pointmill.products.qa.checkpoints import read_checkpoints
from tests.browser import open_page
from tests.clouds import with_fields
from tests.site import CUT, HOLE, ORIGIN, ground_at, read_layer, write_cut

PLACES = np.array([[10.25, 10.5], [CUT[0], 30.125], [110.75, 70.5]])
POINTS = np.column_stack([PLACES + ORIGIN, ground_at(*PLACES.T) - [0.1, 0.1, 0.4]])
FAULTS = {"spike": (CUT[0], 100), "pit": (30, 30), "unsure": (100, CUT[1])}


def table(row, header=None):
    rows = [row.format(n=n, x=x, y=y, z=z, ft=z / 0.3048) for n, (x, y, z) in enumerate(POINTS, 1)]
    return "\n".join(filter(None, [header, *rows])) + "\n"


@pytest.fixture(scope="module")
def faulty(site, tmp_path_factory):
    cloud = site[np.arange(len(site))]
    away = {k: np.hypot(*(cloud.xyz[:, :2] - ORIGIN - xy).T) for k, xy in FAULTS.items()}
    cloud.xyz[away["spike"].argmin(), 2] += 2
    cloud.xyz[away["pit"].argmin(), 2] -= 3
    confidence = np.where(away["unsure"] < 6, 0.5, 0.95).astype(np.float32)
    return write_cut(with_fields(cloud, class_confidence=confidence), tmp_path_factory.mktemp("qa"))


def test_planted_faults_are_found_once_and_the_page_shows_them(faulty, site, cli, tmp_path):
    text = table("<b>P{n}</b>,{x},{y},{z:.4f}", "Name,X,Y,Z") + "far,1,2,3\n"
    (points := tmp_path / "points.csv").write_text(text)
    options = "--checkpoints", points, "--issues", tmp_path / "a.gpkg", "--json"
    status, printed, _ = cli("qa", faulty, "--report", tmp_path / "a.html", *options)
    figures = json.loads(printed)
    assert (status, figures["points"]) == (0, len(site))
    assert figures["density"] == pytest.approx(90_000 / 120**2, rel=0.02)
    accuracy = [figures["checkpoints"][key] for key in ("count", "mean", "rmse")]
    assert accuracy == pytest.approx([3, 0.2, np.sqrt(0.06)], abs=0.03)
    assert "under 1 checkpoint: far" in figures["warnings"][-1]

    shapes, fields = read_layer(tmp_path / "a.gpkg")
    is_fault = np.isnan(fields["score"])
    shapes, fields = shapes[is_fault], {name: own[is_fault] for name, own in fields.items()}
    assert fields["kind"].tolist() == ["checkpoint", "void", "pit", "spike", "unsure"]
    true = [*map(shapely.Point, [PLACES[2], *FAULTS.values()])]
    assert shapely.contains(shapes, [true[0], HOLE.centroid, true[2], true[1], true[3]]).all()
    np.testing.assert_allclose(fields["size"], [0.4, HOLE.area, 3, 2, np.pi * 36], rtol=0.25)
    with open_page() as page:
        page.goto((tmp_path / "a.html").as_uri())
        assert page.get_by_role("cell", name="<b>P1</b>").is_visible()
        assert "under 1 checkpoint: far" in page.locator("#warnings").inner_text()
        assert "on 3 of 4 checkpoints" in page.locator(".headlines").inner_text()
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 400)") == [True] * 4


def test_a_clean_survey_has_no_faults(whole, tmp_path):
    figures = pointmill.qa(whole, tmp_path / "a.html").figures
    assert [figures[key] for key in ("spikes", "pits", "voids", "unsure")] == [0, 0, 1, None]
    assert "checkpoints" not in figures


def test_a_void_beside_water_is_no_issue(site, tmp_path):
    shore = shapely.contains_xy(HOLE.buffer(2), *(site.xyz[:, :2] - ORIGIN).T)
    codes = np.where(shore, 9, site.fields["classification"])
    write(tmp_path / "a.laz", with_fields(site, classification=codes))
    report = pointmill.qa(tmp_path / "a.laz", tmp_path / "a.html", issues=tmp_path / "a.gpkg")
    assert report.figures["voids"] == 0
    assert "void" not in read_layer(tmp_path / "a.gpkg")[1]["kind"]


def read(tmp_path, text, box=(ORIGIN, ORIGIN + 120)):
    (path := tmp_path / "points.txt").write_text(text)
    return read_checkpoints(path, None, Frame(), [np.array(box)])


@pytest.mark.parametrize(
    "text",
    [
        table("{n},{y},{x},{z:.4f},nail", "Point,Northing,Easting,Elevation,Description"),
        table("{n},{y},{x},{z:.4f},nail in road"),
        table("{n} {x} {y} {z:.4f}"),
        table("{x}\t{y}\t{z:.4f}"),
        table("{n};{y};{x};{z:.4f}", "Control survey\n\nNr;X;Y;H").replace(".", ","),
        table("{n};{x};{y};{z:.4f}", "Punkt;Rechtswert;Hochwert;Höhe"),
        table("{n},{x},{y},{ft:.4f}", "id,E,N,Z (ft)"),
        table("{n},{x},{y},{z:.4f}", "id,x,y,z") + "4,500110,5700110,\n",
    ],
    ids=["named", "PNEZD", "PENZ", "bare", "geodetic", "German", "feet", "no height"],
)
def test_checkpoints_as_surveyors_save_them(tmp_path, text):
    points = read(tmp_path, text)
    np.testing.assert_allclose(points.xyz, POINTS, rtol=0, atol=1e-3)
    assert points.names == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\n1000.5,2000.5,3\n", "none of its checkpoints lies in the survey"),
        ("a,10.5,20.5,3.5\nb,30.5,40.5,3.5\n", "east or with north first"),
        ("lon,lat,z\n3.5,51.5,3\n", "in degrees"),
    ],
)
def test_checkpoints_that_may_be_misread_are_refused(tmp_path, text, message):
    with pytest.raises(PointmillError, match=message):
        read(tmp_path, text, [[0, 0], [100, 100]])


def test_the_report_never_replaces_the_checkpoints(whole, tmp_path):
    (points := tmp_path / "points.csv").write_text(text := table("{x},{y},{z:.4f}"))
    with pytest.raises(PointmillError, match="would overwrite an input"):
        pointmill.qa(whole, points, checkpoints=points, overwrite=True)
    assert points.read_text() == text


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Point,Easting,Northing,Ellipsoid Height,Ortho Height", "{n},{x},{y},147.5,{z:.4f}"),
        ("Point,Easting,Northing,Rod Ht,Ground Elev", "{n},{x},{y},2.0,{z:.4f}"),
        ("Point,Easting,Northing,Height,Ortho Height (m)", "{n},{x},{y},147.5,{z:.4f}"),
        ("Point,Easting,Northing,Height,Elevation", "{n},{x},{y},147.5,{z:.4f}"),
        ("Name,Code,North,East,AntennaHeight,OrthoHt", "{n},CP,{y},{x},1.8,{z:.4f}"),
        ("Pt,E,N,Ell. Ht,Geoid Height,Elev RMS,RL", "{n},{x},{y},147.5,46.2,0.01,{z:.4f}"),
        ("Point,E,N,Pole,Ground Elev (ft)", "{n},{x},{y},6.5,{ft:.4f}"),
        ("Punkt;Rechts;Hoch;Antennenhöhe;Höhe", "{n};{x};{y};2.0;{z:.4f}"),
        ("Point,E,N,Survey Z,DEM Elevation", "{n},{x},{y},{z:.4f},147.5"),
        ("Point,E,N,Z (lidar),Surface Elev,Known Z", "{n},{x},{y},147.5,147.5,{z:.4f}"),
        ("Point,E,N,Ellipsoid Height,Ortho Height\n,m,m,m,ft", "{n},{x},{y},147.5,{ft:.4f}"),
        ("Point,E,N,Ellipsoid Height,Elev_ft", "{n},{x},{y},147.5,{ft:.4f}"),
        ("Point,E,N,Z,ElevFt", "{n},{x},{y},{z:.4f},{ft:.4f}"),
        ("Point\tE\tN\tEllipsoid Height\tOrtho Height", "{n}\t{x}\t{y}\t147.5\t{z:.4f}"),
        ("Point, E, N, Ellipsoid Height, Ortho Height", "{n}, {x}, {y}, 147.5, {z:.4f}"),
    ],
)
def test_the_height_is_not_that_of_the_rod_or_the_ellipsoid(tmp_path, header, row):
    points = read(tmp_path, table(row, header))
    np.testing.assert_allclose(points.xyz, POINTS, rtol=0, atol=1e-3)
    assert points.names == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("heights", "system", "is_taken"),
    [
        ("Ortho Height,Ellipsoid Height", pyproj.CRS(32631).to_3d(), True),
        ("Code,Ellipsoid Height", pyproj.CRS(32631), True),
        ("Code,Ellipsoid Height", pyproj.CRS("EPSG:32631+5709"), False),
        ("Rod Ht,Code", pyproj.CRS(32631), False),
        ("Height 2023,Height 2024", pyproj.CRS(32631), False),
        ("Z,Survey Z", pyproj.CRS(32631), False),
        ("Elevation,RL", pyproj.CRS(32631), False),
    ],
    ids=range(7),
)
def test_the_height_suits_the_surveys_datum_or_is_refused(tmp_path, heights, system, is_taken):
    (path := tmp_path / "a.csv").write_text(table("{n},{x},{y},7.5,{z:.4f}", f"id,E,N,{heights}"))
    arguments = path, None, Frame(wkt=system.to_wkt()), [np.array([ORIGIN, ORIGIN + 120])]
    if is_taken:
        np.testing.assert_allclose(read_checkpoints(*arguments).xyz, POINTS, rtol=0, atol=1e-3)
    else:
        with pytest.raises(PointmillError, match="--checkpoint-columns"):
            read_checkpoints(*arguments)


@pytest.mark.parametrize("header", ["", "id,E,N,h,H", "id,E,N,Z,NAVD88", "id,E,N,HR,NAP"])
def test_heights_far_off_beside_a_column_that_fits_are_refused(whole, tmp_path, header):
    (path := tmp_path / "a.csv").write_text(table("{n},{x},{y},147.5,{z:.4f}", header))
    with pytest.raises(PointmillError, match="--checkpoint-columns"):
        pointmill.qa(whole, tmp_path / "a.html", checkpoints=path)
    named = {"checkpoints": path, "checkpoint_columns": "id,x,y,z,other"}
    assert pointmill.qa(whole, tmp_path / "a.html", **named).figures["checkpoints"]["rmse"] > 30


def test_every_table_of_one_survey_gives_the_same_errors(cases, tmp_path):
    folder = cases / "products/checkpoints"
    errors = [
        pointmill.qa(folder / "tile.laz", tmp_path / "a.html", checkpoints=table)
        for table in sorted(folder.glob("*.csv"))
    ]
    rmse = [report.figures["checkpoints"]["rmse"] for report in errors]
    assert rmse == pytest.approx([rmse[0]] * 7, abs=0.001)
    assert rmse[0] < 0.1
