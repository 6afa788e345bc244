"""A command replaces only its own layers of a GeoPackage, also one that is open elsewhere."""

import shutil
import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely

import pointmill
from pointmill import PointmillError
from pointmill.formats.layers.features import Features
from pointmill.formats.layers.writing import LayerOutput
from tests.needs import posix_only
from tests.processes import started

HOLDER = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None)
for statement in sys.stdin:
    print(database.execute(statement).fetchall(), flush=True)
"""


def counts(path):
    layers = pyogrio.list_layers(path)[:, 0]
    return {name: len(pyogrio.raw.read(path, layer=name)[2]) for name in layers}


def users_own(path, layer="roads"):
    shapes = shapely.to_wkb([shapely.box(0, 0, 1, 1)] * 5)
    options = {"geometry_type": "Polygon", "crs": "EPSG:2154", "layer": layer}
    pyogrio.raw.write(path, shapes, [np.arange(5)], ["class"], **options)
    return path


def squares(count):
    shapes = np.array([shapely.box(n, 0, n + 1, 1) for n in range(count)])
    return Features("footprints", "Polygon", shapes, {"id": np.arange(count)})


def claim(path, overwrite=False, sources=()):
    return LayerOutput.claim(path, ["footprints"], overwrite=overwrite, sources=sources)


@contextmanager
def held_open(path):
    """Another program that has the file open, and runs each statement that it is given."""
    with started("-c", HOLDER, path, stdin=-1) as process:

        def run(statement):
            print(statement, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield run


def test_all_products_share_one_file_and_each_replaces_its_own(whole, tmp_path):
    out = tmp_path / "a.gpkg"
    pointmill.footprints(whole, out)
    pointmill.trees(whole, out)
    issues = 1 + pointmill.qa(whole, tmp_path / "a.html", issues=out).figures["doubts"]
    assert counts(out) == {"footprints": 2, "tops": 4, "crowns": 4, "issues": issues}
    pointmill.footprints(whole, out, min_area=200)
    pointmill.trees(whole, out, min_height=10)
    assert counts(out) == {"footprints": 1, "tops": 3, "crowns": 3, "issues": issues}
    assert len(pyogrio.raw.read(out, layer="tops", bbox=(500_155, 0, 500_165, 1e7))[2]) == 1


@pytest.mark.parametrize("theirs", ["roads", "Footprints"])
def test_a_users_own_file_needs_overwrite_and_keeps_its_other_layers(tmp_path, theirs):
    before = users_own(users_own(out := tmp_path / "a.gpkg", "parks"), theirs).read_bytes()
    with pytest.raises(PointmillError, match=r"--overwrite.*other layers stay"):
        claim(out)
    assert out.read_bytes() == before
    claim(out, overwrite=True).write([squares(2)], None)
    claim(out).write([squares(3)], None)
    assert counts(out) == {"parks": 5, "footprints": 3} | (
        {"roads": 5} if theirs == "roads" else {}
    )


def test_an_added_layer_is_no_obstacle_but_an_edited_one_is(tmp_path):
    claim(out := tmp_path / "a.gpkg").write([squares(2)], None)
    claim(users_own(out)).write([squares(3)], None)
    with closing(sqlite3.connect(out)) as database, database:
        database.execute("DELETE FROM footprints WHERE id = 0")
    with pytest.raises(PointmillError, match="its layer footprints is not as pointmill wrote it"):
        claim(out)
    assert counts(out) == {"footprints": 2, "roads": 5}


def test_a_file_with_only_the_checksum_of_its_whole_is_ours(tmp_path):
    claim(out := tmp_path / "a.gpkg").write([squares(2)], None)
    shutil.rmtree(tmp_path / ".pointmill/a.gpkg.layers")
    claim(out).write([squares(3)], None)
    assert counts(out) == {"footprints": 3}


def test_a_program_that_has_it_open_in_wal_mode_sees_the_new_rows(tmp_path):
    claim(out := tmp_path / "a.gpkg").write([squares(2)], None)
    with held_open(out) as run:
        run("PRAGMA journal_mode = WAL")
        run("CREATE TABLE notes AS SELECT 'mine' AS text")
        run("DELETE FROM footprints WHERE id = 0")
        with pytest.raises(PointmillError, match="not as pointmill wrote it"):
            claim(out)
        claim(out, overwrite=True).write([squares(7)], None)
        assert run("SELECT count(*) FROM footprints") == "[(7,)]"
        assert run("SELECT * FROM notes") == "[('mine',)]"
    with closing(sqlite3.connect(out)) as database:  # after a kill, which leaves the -wal
        assert database.execute("SELECT count(*) FROM footprints").fetchall() == [(7,)]
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_the_journal_of_a_deleted_file_does_not_come_back(tmp_path):
    claim(out := tmp_path / "a.gpkg").write([squares(2)], None)
    with held_open(out) as run:
        run("PRAGMA journal_mode = WAL")
        run("DELETE FROM footprints WHERE id = 0")
    out.unlink()
    claim(out).write([squares(7)], None)
    assert counts(out) == {"footprints": 7}


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
@pytest.mark.parametrize(
    ("statement", "cause"),
    [("DELETE FROM roads WHERE class = 0", "changed it meanwhile"), ("BEGIN IMMEDIATE", "locked")],
)
def test_what_another_program_does_meanwhile_is_not_lost(
    tmp_path, monkeypatch, mode, statement, cause
):
    monkeypatch.setattr("pointmill.formats.layers.database._LOCK_WAIT", 0.05)
    claim(out := tmp_path / "a.gpkg").write([squares(2)], None)
    with held_open(users_own(out)) as run:
        run(f"PRAGMA journal_mode = {mode}")

        def batches():
            yield squares(7)
            run(statement)

        with pytest.raises(PointmillError, match=cause):
            claim(out).write(batches(), None)
    assert counts(out) == {"footprints": 2, "roads": 5 if cause == "locked" else 4}
    claim(out).write([squares(7)], None)


@pytest.mark.parametrize("damage", ["cut", "no GeoPackage"])
def test_a_database_that_cannot_take_layers_is_left_alone(tmp_path, damage):
    if damage == "cut":
        (out := tmp_path / "a.gpkg").write_bytes(users_own(tmp_path / "b.gpkg").read_bytes()[:9000])
    else:
        with closing(sqlite3.connect(out := tmp_path / "a.gpkg")) as database:
            database.execute("CREATE TABLE mine (text)")
    before = out.read_bytes()
    with pytest.raises(PointmillError, match=r"a\.gpkg"):
        claim(out, overwrite=True).write([squares(2)], None)
    assert out.read_bytes() == before


@posix_only
def test_new_layers_are_no_more_open_than_their_inputs(tmp_path):
    (private := tmp_path / "a.laz").touch(0o600)
    claim(out := users_own(tmp_path / "a.gpkg"), True, [private]).write([squares(2)], None)
    assert out.stat().st_mode & 0o077 == 0


def after_sql(path, script):
    claim(path).write([squares(2)], "EPSG:2154")
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def test_a_view_of_a_layers_name_is_never_replaced(tmp_path):
    out = after_sql(tmp_path / "a.gpkg", "CREATE VIEW issues AS SELECT 'mine' AS note")
    with pytest.raises(PointmillError, match=r"its view issues.*Rename it"):
        LayerOutput.claim(out, ["issues"], overwrite=True, sources=())


def test_a_plain_table_of_a_layers_name_needs_overwrite(whole, tmp_path):
    out = after_sql(tmp_path / "a.gpkg", "CREATE TABLE Crowns AS SELECT 'mine' AS note")
    before = out.read_bytes()
    with pytest.raises(PointmillError, match=r"its table crowns.*--overwrite"):
        pointmill.trees(whole, out)
    assert out.read_bytes() == before
    pointmill.trees(whole, out, overwrite=True)
    assert counts(out) == {"footprints": 2, "tops": 4, "crowns": 4}


def test_a_raster_of_a_layers_name_is_named_before_the_work(tmp_path):
    place = {"crs": "EPSG:2154", "transform": rasterio.Affine(1, 0, 5, 0, -1, 5)}
    out = tmp_path / "footprints.gpkg"
    with rasterio.open(out, "w", "GPKG", 2, 2, 1, dtype="uint8", **place) as file:
        file.write(np.ones((1, 2, 2), np.uint8))
    with pytest.raises(PointmillError, match="its raster footprints"):
        claim(out, overwrite=True)


def test_another_layer_may_have_ours_as_its_title(whole, tmp_path):
    out = after_sql(tmp_path / "a.gpkg", "UPDATE gpkg_contents SET identifier = 'crowns'")
    pointmill.trees(whole, out)
    assert counts(out) == {"footprints": 2, "tops": 4, "crowns": 4}
