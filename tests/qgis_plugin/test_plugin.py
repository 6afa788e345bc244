"""The plug-in, installed from its zip into a real QGIS."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
import yaml

import pointmill
from benchmarks.corridors import corridor
from pointmill.datasets.simulated import simulate
from pointmill.formats import open_cloud, write
from pointmill.formats.fixes import Fix, add_fix, create_fixes
from tests.clouds import moved, write_fixes
from tests.gis import write_layer
from tests.processes import python
from tests.valley import ZONE, placed, valley

pytestmark = pytest.mark.qgis

ROOT = Path(__file__).parents[2]
SQUARE = shapely.box(500_010, 6_600_010, 500_020, 6_600_020)


class Qgis:
    def __init__(self, home):
        self.home, self.plugins = home, home / "profiles/default/python/plugins"
        python(ROOT / "qgis-plugin/build.py", home / "plugin.zip").check_returncode()
        shutil.unpack_archive(home / "plugin.zip", self.plugins)
        self.call("qgis_process", "plugins", "enable", "pointmill_qgis").check_returncode()

    def call(self, *arguments, given=None, command=None):
        environment = os.environ | {
            "QT_QPA_PLATFORM": "offscreen",
            "QGIS_CUSTOM_CONFIG_PATH": str(self.home),
            "POINTMILL_COMMAND": str(command or Path(sys.executable).with_name("pointmill")),
        }
        activated = "micromamba", "run", "--prefix", os.environ["QGIS_PREFIX"], *arguments
        return subprocess.run(
            activated, input=given, env=environment, capture_output=True, text=True
        )

    def process(self, tool, command=None, **values):
        given = json.dumps({"inputs": values}, default=str)
        return self.call(
            "qgis_process", "run", f"pointmill:{tool}", "-", given=given, command=command
        )

    def desktop(self, tool, values, **extra):
        texts = (
            json.dumps(own, default=str) for own in (values, extra | {"plugins": self.plugins})
        )
        ended = self.call("python", Path(__file__).with_name("in_qgis.py"), tool, *texts)
        assert ended.stdout, ended.stderr
        return json.loads(ended.stdout)


@pytest.fixture(scope="module")
def qgis(tmp_path_factory):
    return Qgis(tmp_path_factory.mktemp("qgis"))


@pytest.fixture
def tile(tmp_path):
    write(path := tmp_path / "é $(x) tiles/a b.laz", moved(simulate(90, 6, 1), 500_000, 6_600_000))
    return path


def codes_in_square(path):
    cloud = pointmill.read(path)
    return cloud.fields["classification"][shapely.contains_xy(SQUARE, *cloud.xyz[:, :2].T)]


def test_a_delivery_is_made_and_loads_as_layers(qgis, tile, tmp_path):
    fixes = write_fixes(tmp_path / "fixes.geojson", (SQUARE, {"class": 64}))
    (table := tmp_path / "heights.csv").write_text("id,x,y,z\nA,500030,6600030,0\n", "utf-8")
    out = tmp_path / "out"
    values = {"INPUT": [tile], "FIXES": fixes, "CHECKPOINTS": table, "RESOLUTION": 2}
    seen = qgis.desktop("deliver", values | {"OUTPUT": out})
    vectors = ["footprints", "issues", "trees: crowns", "trees: tops"]
    expected = sorted(["points", "dtm", "dsm", "chm", "hillshade", *vectors])
    assert seen["layers"] == expected, seen["log"]
    assert seen["results"] == {"OUTPUT": str(out), "REPORT": str(out / "check.html")}
    assert np.unique(codes_in_square(out / "points/a b.laz")).tolist() == [64]
    job = yaml.safe_load((out / "job.yaml").read_bytes())
    assert (float(job["resolution"]), job["checkpoints"]) == (2, str(table))


def test_a_job_file_gives_what_is_left_empty(qgis, tile, tmp_path):
    settings = {"inputs": str(tile), "model": "none", "product": ["dsm"], "resolution": 3}
    (job := tmp_path / "job.yaml").write_text(yaml.safe_dump(settings), "utf-8")
    ended = qgis.process("deliver", JOB=job, OUTPUT=(out := tmp_path / "out"))
    assert ended.returncode == 0, ended.stderr
    saved = yaml.safe_load((out / "job.yaml").read_bytes())
    assert (saved["model"], saved["product"], saved["resolution"]) == ("none", ["dsm"], 3)
    empty = {"RESOLUTION": None, "FORMAT": None}
    seen = qgis.desktop("deliver", empty | {"JOB": job, "PRODUCTS": ["density"], "OUTPUT": out})
    assert seen["layers"] == ["density"], seen["log"]
    assert "Choose point clouds" in qgis.process("deliver", OUTPUT=out).stderr
    both = qgis.process("deliver", JOB=job, MODEL=tmp_path, OWN_CLASSES=True, OUTPUT=out)
    assert "not both" in both.stderr


@pytest.mark.parametrize("crs", ["EPSG:2154", None])
@pytest.mark.parametrize("format", ["laz", "copc"])
def test_the_index_opens_as_one_point_cloud(qgis, tile, tmp_path, format, crs):
    write(other := tile.with_name("c.laz"), moved(simulate(30, 6, 2), 500_090, 6_600_020))
    values = {"FOLDER": tile.parent, "PRODUCTS": ["points"], "OWN_CLASSES": True, "FORMAT": format}
    values |= {"OPTIONS": f"--crs {crs}" if crs else "", "OUTPUT": tmp_path / "out"}
    seen = qgis.desktop("deliver", values)
    assert seen["layers"] == ["points"], seen["log"]
    xy = np.vstack([pointmill.read(path).xyz[:, :2] for path in (tile, other)])
    extent = pytest.approx([*xy.min(0), *xy.max(0)], abs=0.001)
    expected = {"count": len(xy), "extent": extent, "crs": crs, "has_classes": True}
    assert seen["clouds"]["points"] == expected
    names = {path.name for path in tmp_path.glob("out/points/*.laz")}
    assert names == {name + ".copc" * (format == "copc") + ".laz" for name in ("a b", "c")}


def test_qgis_process_learns_and_classifies(qgis, tile, tmp_path):
    fixes = write_fixes(tmp_path / "fixes.geojson", (SQUARE, {"class": 64}))
    run, out = tmp_path / "run", tmp_path / "out"
    learnt = qgis.process("learn", FOLDER=tile.parent, FIXES=fixes, MINUTES=0.2, OUTPUT=run)
    assert learnt.returncode == 0, learnt.stderr
    ended = qgis.process("classify", INPUT=[tile], MODEL=run, FIXES=fixes, OUTPUT=out)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout)["results"] == {"OUTPUT": str(out)}
    assert np.unique(codes_in_square(out / "a b.copc.laz")).tolist() == [64]
    assert list(tile.parent.iterdir()) == [tile]


@pytest.mark.parametrize(
    ("tool", "out", "values", "layers"),
    [
        ("terrain", "out", {"PRODUCTS": ["dtm", "chm"]}, ["chm", "dtm"]),
        ("footprints", "out.gpkg", {}, ["Footprints"]),
        ("trees", "out.gpkg", {}, ["Tree crowns", "Tree tops"]),
        ("contours", "out.gpkg", {"INTERVAL": 0.1}, ["Contours"]),
        ("check", "out.html", {}, ["Doubtful places"]),
        ("check", "out.html", {"SPEC": "usgs-ql1"}, ["Doubtful places"]),  # which it fails
    ],
)
def test_each_product_is_made_and_loads_as_layers(qgis, tile, tmp_path, tool, out, values, layers):
    ended = qgis.process(tool, INPUT=[tile], OUTPUT=tmp_path / out, **values)
    assert ended.returncode == 0, ended.stderr
    assert (tmp_path / out).exists()
    assert not out.endswith("gpkg") or pyogrio.read_info(tmp_path / out, 0)["features"]
    seen = qgis.desktop(tool, values | {"INPUT": [tile], "OUTPUT": "TEMPORARY_OUTPUT"})
    assert seen["layers"] == layers, seen["log"]


def test_water_volumes_and_change_take_and_load_layers(qgis, tmp_path):
    write(before := tmp_path / "before.laz", valley(1))
    write(after := tmp_path / "after.laz", valley(2, heap=3))
    zones = write_layer(tmp_path / "z.gpkg", "pile", [placed(ZONE)], "EPSG:32631", name=["sand"])
    seen = qgis.desktop("water", {"INPUT": [after], "OUTPUT": (water := tmp_path / "w.shp")})
    assert {"kind", "level"} <= set(seen["fields"]["Water"]), seen["log"]
    seen = qgis.desktop(
        "contours", {"INPUT": [after], "WATER": water, "OUTPUT": tmp_path / "c.dxf"}
    )
    assert seen["layers"] == ["Contours"], seen["log"]
    seen = qgis.desktop("volume", {"INPUT": [after], "ZONES": zones, "OUTPUT": tmp_path / "v.gpkg"})
    assert {"name", "volume"} <= set(seen["fields"]["Volumes"]), seen["log"]
    values = {"INPUT": [after], "BEFORE": before, "ZONES": zones, "OUTPUT": tmp_path / "out"}
    seen = qgis.desktop("change", values)
    assert seen["layers"] == ["changes", "changes: zones", "difference"], seen["log"]


def test_the_tools_of_each_trade_take_and_load_layers(qgis, tile, tmp_path):
    given = write_layer(tmp_path / "z.gpkg", "z", [SQUARE], name=["a"])
    seen = qgis.desktop("metrics", {"INPUT": [tile], "ZONES": given, "OUTPUT": tmp_path / "m"})
    assert seen["layers"] == ["Metrics", "Stands"], seen["log"]
    values = {"INPUT": [tile], "REGISTER": given, "OUTPUT": tmp_path / "f.shp"}
    assert {"name", "status"} <= set(qgis.desktop("footprints", values)["fields"]["Register"])
    ended = qgis.process("buildings", **values | {"OUTPUT": (city := tmp_path / "b.city.json")})
    assert ended.returncode == 0, ended.stderr
    assert json.loads(city.read_bytes())["CityObjects"]
    write(line := tmp_path / "line.laz", corridor(np.random.default_rng(0), True).cloud)
    seen = qgis.desktop("lines", {"INPUT": [line], "OUTPUT": tmp_path / "l.gpkg"})
    assert seen["layers"] == ["Conductors", "Encroachments", "Hazard trees", "Towers"], seen["log"]


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".shp"])
def test_a_tool_loads_its_own_layers(qgis, tile, tmp_path, suffix):
    trees = qgis.desktop("trees", {"INPUT": [tile], "OUTPUT": tmp_path / f"all{suffix}"})
    assert trees["layers"] == ["Tree crowns", "Tree tops"], trees["log"]
    values = {"INPUT": [tile], "OUTPUT": tmp_path / f"all{suffix}", "OVERWRITE": True}
    seen = qgis.desktop("footprints", values)
    assert seen["layers"] == ["Footprints"], seen["log"]
    assert "crown_area" in set(trees["fields"]["Tree tops"]) - set(seen["fields"]["Footprints"])


def test_the_command_can_be_chosen_and_options_keep_their_backslashes(qgis, tile, tmp_path):
    values = {"INPUT": [tile], "OUTPUT": tmp_path / "out", "OPTIONS": r'--nope "C:\ON\a b" D:\c'}
    seen = qgis.desktop("terrain", values)
    assert seen["can_choose_command"]
    assert r"""--nope "C:\ON\a b" D:\c""" in seen["log"]
    seen = qgis.desktop("terrain", values | {"OPTIONS": "O'Neil"})
    assert "a quote that is not closed" in seen["log"]


def test_unsaved_corrections_apply_in_the_order_of_their_drawing(qgis, tile, tmp_path):
    create_fixes(fixes := tmp_path / "fixes.gpkg", open_cloud(tile), [tile])
    add_fix(fixes, Fix(SQUARE, 64))
    values = {"INPUT": [tile], "FIXES": fixes, "OUTPUT": tmp_path / "out"}
    seen = qgis.desktop("classify", values, unsaved=[(SQUARE.wkt, 65), (SQUARE.wkt, 66)])
    assert seen["layers"] == ["a b.copc.laz"], seen["log"]
    assert np.unique(codes_in_square(tmp_path / "out/a b.copc.laz")).tolist() == [66]


def test_it_shows_progress_and_can_be_cancelled(qgis, mosaic, tmp_path):
    values = {"FOLDER": mosaic(tmp_path / "in/a.laz", 64).parent, "OUTPUT": tmp_path / "out"}
    seen = qgis.desktop("classify", values, cancel=True)
    assert (seen["done"], seen["layers"]) == (False, [])
    assert 0 <= seen["steps"][0] < 100
    assert not [path for path in tmp_path.glob("out/*") if path.is_file()]


def test_failures_give_their_cause(qgis, tile, tmp_path):
    (out := tmp_path / "mine.gpkg").write_text("mine")
    refused = qgis.process("trees", INPUT=[tile], OUTPUT=out)
    assert (refused.returncode, out.read_text()) == (1, "mine")
    assert "--overwrite" in refused.stderr
    lost = qgis.process("trees", tmp_path / "nowhere", INPUT=[tile], OUTPUT=out)
    assert "was not found. Install pointmill" in lost.stderr


def test_a_delivery_is_cut_to_a_grid_in_another_crs(qgis, tile, tmp_path):
    values = {
        "INPUT": [tile],
        "PRODUCTS": ["points", "dsm"],
        "GRID": 10_000,
        "TO_CRS": "EPSG:32631",
    }
    seen = qgis.desktop("deliver", values | {"OUTPUT": tmp_path / "out"})
    assert seen["layers"] == ["dsm", "points"], seen["log"]
    [points] = (tmp_path / "out").glob("points/*0000_*0000.laz")
    assert "UTM zone 31N" in pointmill.read(points).crs.name
