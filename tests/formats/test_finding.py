import pytest

from pointmill import PointmillError
from pointmill.formats.finding import find_clouds


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "inner").mkdir()
    for name in ["b.LAZ", "a.las", "tile [1].laz", "._a.las", "notes.pdf", "inner/c.laz"]:
        (tmp_path / name).touch()
    return tmp_path


def names(*inputs):
    return [path.name for path in find_clouds(inputs)]


def test_a_folder_gives_its_visible_clouds_in_any_letter_case(folder):
    assert names(folder) == ["a.las", "b.LAZ", "tile [1].laz"]


def test_globs_expand_but_a_real_name_with_brackets_does_not(folder):
    assert names(folder / "**/*.laz") == ["c.laz", "tile [1].laz"]
    assert names(folder / "tile [1].laz") == ["tile [1].laz"]


def test_a_file_named_twice_counts_once(folder):
    assert names(folder / "a.las", folder / "inner/../a.las") == ["a.las"]


def test_a_folder_of_folders_names_those_to_use(tmp_path):
    (tmp_path / "test").mkdir()
    (tmp_path / "test/a.laz").touch()
    with pytest.raises(PointmillError, match=r"Name a folder inside it: .*test"):
        find_clouds([tmp_path])


def test_a_glob_without_matches_is_an_error(folder):
    with pytest.raises(PointmillError, match="Check the pattern"):
        find_clouds([folder / "z*.laz"])


def test_a_readme_is_passed_over_but_a_faulty_table_is_not(tmp_path, caplog):
    (tmp_path / "README.txt").write_text("Flown on 3 May 2024.\n")
    (tmp_path / "a.txt").write_text("x y z\n1 2 three\n")
    assert names(tmp_path) == ["a.txt"]
    assert "README.txt" in caplog.text
