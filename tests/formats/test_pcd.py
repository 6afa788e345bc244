import os

import numpy as np
import pypcd4
import pytest

import pointmill
from pointmill import PointCloud, PointmillError
from pointmill.formats import open_cloud, write
from tests.clouds import assert_same, save_with_classes

ENCODINGS = ["ascii", "binary", "binary_compressed"]
POINTS = np.column_stack([np.arange(24).reshape(8, 3) / 4, np.arange(8) + 0x010200])
POINTS[2, :3] = np.nan
COLOURS = {"red": [1] * 8, "green": [2] * 8, "blue": np.arange(8)}


def organised(path, encoding):
    cloud = pypcd4.PointCloud.from_points(POINTS, ["x", "y", "z", "rgb"], ["f4"] * 3 + ["u4"])
    cloud.save(path, pypcd4.Encoding(encoding))
    content = path.read_bytes().replace(b"WIDTH 8\nHEIGHT 1", b"WIDTH 4\nHEIGHT 2")
    path.write_bytes(content.replace(b"VIEWPOINT 0.0", b"VIEWPOINT 7.0"))
    return path


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_grid_viewpoint_and_encoding_are_kept(tmp_path, small_chunks, encoding):
    path = organised(tmp_path / "a.pcd", encoding)
    assert_same(pointmill.read(path), POINTS[:, :3], COLOURS)
    for name in ("added.pcd", "replaced.pcd"):
        results = save_with_classes(path, path := tmp_path / name, confidence=True)
        theirs = pypcd4.PointCloud.from_path(path)
        np.testing.assert_array_equal(theirs.numpy(), np.column_stack([POINTS, *results.values()]))
        header = theirs.metadata
        assert (header.width, header.height, header.viewpoint[0]) == (4, 2, 7)
        assert header.data.value == encoding


def test_padding_and_fields_of_several_values(tmp_path):
    head = "VERSION .7\nFIELDS x y z _ h _\nSIZE 8 8 8 1 2 1\nTYPE F F F U I U\nCOUNT 1 1 1 3 2 1\n"
    row = "500000.123456789\t2\t3\t0 0 0\t-4 5\t0\r\n"
    (tmp_path / "a.pcd").write_text(f"{head}WIDTH 1\nDATA ascii\n{row}")
    results = save_with_classes(tmp_path / "a.pcd", tmp_path / "b.pcd")
    fields = {"h": [[-4, 5]], **results}
    assert_same(pointmill.read(tmp_path / "b.pcd"), [[500000.123456789, 2, 3]], fields)


def test_a_new_file_has_its_colours_where_pcl_looks(tmp_path):
    colours = {name: np.array(values, np.uint8) for name, values in COLOURS.items()}
    write(tmp_path / "a.pcd", PointCloud(POINTS[:, :3], colours))
    np.testing.assert_array_equal(pypcd4.PointCloud.from_path(tmp_path / "a.pcd").numpy(), POINTS)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_cut_is_refused(tmp_path, encoding):
    whole = organised(path := tmp_path / "a.pcd", encoding).read_bytes()
    last_number = 6 if encoding == "ascii" else 0  # a cut inside it cannot be seen
    for length in reversed(range(1, len(whole) - last_number)):
        os.truncate(path, length)
        with pytest.raises(PointmillError, match=r"a\.pcd"):
            pointmill.read(path)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_header_with_the_wrong_count_is_refused(tmp_path, encoding):
    whole = organised(path := tmp_path / "a.pcd", encoding).read_bytes()
    path.write_bytes(whole.replace(b"POINTS 8", b"POINTS 6").replace(b"WIDTH 4", b"WIDTH 3"))
    with pytest.raises(PointmillError, match=r"holds more|disagree"):
        pointmill.read(path)
    many = b"000000000"
    path.write_bytes(whole.replace(b"NTS 8", b"NTS 8" + many).replace(b"TH 4", b"TH 4" + many))
    with pytest.raises(PointmillError, match=r"cut short|disagree"):
        open_cloud(path)


def test_compression_needs_the_extra(tmp_path, monkeypatch):
    path = organised(tmp_path / "a.pcd", "binary_compressed")
    monkeypatch.setattr("pointmill.extras.find_spec", lambda name: None)
    with pytest.raises(PointmillError, match=r"a\.pcd.*needs lzf.*\[formats\]"):
        open_cloud(path)
