import numpy as np
import pytest
import shapely

from pointmill import PointCloud, PointmillError
from pointmill.config.classes import Classes
from pointmill.formats import write
from pointmill.formats.fixes import Fixes
from pointmill.formats.source import ReadOptions
from pointmill.viewer.editing import Editor, GoneError
from pointmill.viewer.overlays import read_doubts
from pointmill.viewer.selecting import Prism
from pointmill.viewer.survey import ViewedFiles
from tests.clouds import write_fixes
from tests.gis import die_while_saving, query, reprojected, write_layer, write_old_las

ORIGIN = np.array([500_000, 6_600_000, 100])
XYZ = np.mgrid[:10, :10, :1].reshape(3, -1).T + ORIGIN + 0.0
CODES = np.resize(np.uint8([2, 5]), 100)
WEST = shapely.box(*(ORIGIN[:2] - 0.5), *(ORIGIN[:2] + np.array([4.5, 9.5])))
EAST = shapely.transform(WEST, lambda xy: xy + np.array([20, 0]))
ALL = np.ones((256, 256), bool)


@pytest.fixture
def survey(tmp_path):
    """A tile of point format 6, and one of format 1 to its east."""
    write(tmp_path / "a.laz", PointCloud(XYZ, {"classification": CODES}))
    write_old_las(tmp_path / "old.las", XYZ + np.array([20, 0, 0]), CODES)
    (
        own := ViewedFiles(
            [tmp_path / "a.laz", tmp_path / "old.las"], ReadOptions.of(crs="EPSG:2154")
        )
    ).read()
    yield own
    own.store.close()


def opened(survey, path):
    (editor := Editor(survey, path, Classes((), ()))).begin()
    return editor


def draw(editor, survey, shape, code, from_codes=None):
    return editor.add(
        [Prism(rings=[survey.local(shape).exterior.coords[:-1]])], code, from_codes, ALL
    )


def test_a_code_is_refused_only_for_the_file_that_cannot_hold_it(survey, tmp_path):
    editor = opened(survey, tmp_path / "a.gpkg")
    with pytest.raises(PointmillError, match=r"code 32 is not saved.*old\.las.*up to 31"):
        draw(editor, survey, EAST, 32)
    assert [draw(editor, survey, *own)[1] for own in ((WEST, 64), (EAST, 31))] == [50, 50]
    assert editor.reload().fixes.codes == [31, 64]


@pytest.mark.parametrize(
    ("name", "crs"),
    [
        ("a.geojson", "OGC:CRS84"),
        ("a.geojson", "EPSG:2154"),
        ("a.gpkg", "EPSG:4326"),
        ("a.gpkg", "EPSG:32631"),
    ],
)
def test_an_outline_is_saved_in_the_crs_of_its_file(survey, tmp_path, name, crs):
    theirs, ours = (reprojected(shape, "EPSG:2154", crs) for shape in (EAST, WEST))
    if name == "a.gpkg":
        path = write_layer(tmp_path / name, "a", [theirs], crs, **{"class": [9]})
    else:
        path = write_fixes(tmp_path / name, (theirs, {"class": 9}))
    editor = opened(survey, path)
    keys, _ = draw(editor, survey, WEST, 6, [2, 5])
    assert editor.reload().pairs[0, [6, 9]].tolist() == [50, 50]
    assert Fixes.read(path).polygons[-1].shape.hausdorff_distance(ours) < 1e-4 * ours.length
    editor.remove(keys)
    assert editor.reload().pairs[0, [6, 9]].tolist() == [0, 50]


def test_an_undo_takes_back_all_of_an_outline_or_nothing(survey, tmp_path):
    editor = opened(survey, path := tmp_path / "a.gpkg")
    keys, _ = draw(editor, survey, WEST, 6, [2, 5])
    query(path, "DELETE FROM fixes WHERE from_class = 2")
    with pytest.raises(GoneError):
        editor.remove(keys)
    assert query(path, "SELECT from_class FROM fixes") == [(5,)]


def test_an_outline_that_crosses_itself_can_be_undone(survey, tmp_path):
    bow = shapely.Polygon(np.array(WEST.exterior.coords)[[0, 2, 1, 3]])
    for name in ("a.gpkg", "a.geojson"):
        editor = opened(survey, tmp_path / name)
        editor.remove(draw(editor, survey, bow, 6, [2, 5])[0])
        assert editor.reload().fixes.polygons == ()


def test_the_viewer_opens_after_a_kill_and_leaves_other_layers_alone(survey, tmp_path):
    for name in ("landuse", "roads"):
        path = write_layer(tmp_path / "town.gpkg", name, [EAST], **{"class": [9]})
    draw(opened(survey, path), survey, WEST, 6)
    die_while_saving(path)
    assert opened(survey, path).current().pairs[0, [6, 9]].tolist() == [50, 0]
    assert query(path, "SELECT class FROM landuse") == [(9,)]


def test_doubts_in_wgs_84_are_put_on_the_cloud(survey, tmp_path):
    shape = reprojected(WEST, "EPSG:2154", "OGC:CRS84")
    (doubt,) = read_doubts(write_fixes(tmp_path / "a.geojson", (shape, {"kind": "pit"})), survey)
    np.testing.assert_allclose(doubt["rings"][0], survey.local(WEST).exterior.coords, atol=0.002)


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson"])
def test_a_removed_correction_comes_back_to_its_place(survey, tmp_path, name):
    editor = opened(survey, tmp_path / name)
    keys, _ = draw(editor, survey, WEST, 1, [5, 2])
    draw(editor, survey, WEST, 5, [1])
    before = editor.reload().fixes
    editor.remove(keys)
    assert editor.restore(keys) == keys
    assert editor.reload().fixes == before
    assert [*map(len, editor.current().fixes.edits())] == [2, 1]
