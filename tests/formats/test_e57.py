import struct

import numpy as np
import pye57
import pytest

import pointmill
from pointmill import PointmillError
from tests.clouds import save_with_classes

LOCAL = np.arange(15.0).reshape(5, 3)
AXES = dict(zip(["cartesianX", "cartesianY", "cartesianZ"], LOCAL.T.copy(), strict=True))


@pytest.fixture
def scans(tmp_path):
    with pye57.E57(str(path := tmp_path / "deux étages.E57"), "w") as file:
        file.write_scan_raw({**AXES, "cartesianInvalidState": np.array([0, 0, 2, 0, 0], "i1")})
        quarter_turn, shift = np.array([0.5**0.5, 0, 0, 0.5**0.5]), np.array([5e5, 6e6, 0.125])
        bright = {**AXES, "intensity": np.full(5, 0.5)}
        file.write_scan_raw(bright, rotation=quarter_turn, translation=shift)
    return path


def test_scans_come_in_one_frame_and_become_laz(scans, tmp_path, small_chunks, caplog):
    expected = np.vstack([LOCAL, LOCAL[:, [1, 0, 2]] * [-1, 1, 1] + [5e5, 6e6, 0.125]])
    expected[2] = np.nan
    cloud = pointmill.read(scans)
    np.testing.assert_allclose(cloud.xyz, expected, atol=1e-8, rtol=0)
    assert cloud.fields["intensity"].tolist() == [0] * 5 + [0.5] * 5
    assert cloud.fields["point_source_id"].tolist() == [1] * 5 + [2] * 5

    codes = save_with_classes(scans, tmp_path / "b.laz")["classification"]
    assert "no room for 1 points without coordinates" in caplog.text
    result = pointmill.read(tmp_path / "b.laz")
    np.testing.assert_array_equal(result.fields["classification"], np.delete(codes, 2))


def test_a_cut_or_a_changed_byte_is_refused(scans):
    whole = scans.read_bytes()
    for content in (whole[:-1024], whole[:30], whole[:200] + b"?" + whole[201:]):
        scans.write_bytes(content)
        with pytest.raises(PointmillError, match=r"cut short|damaged"):
            pointmill.read(scans)


@pytest.mark.parametrize(
    "xml",
    [b'<!DOCTYPE a SYSTEM "a.dtd"><a/>', b'<a xmlns:i="b" i:noNamespaceSchemaLocation="a.xsd"/>'],
)
def test_xml_that_would_make_the_library_fetch_something_is_refused(tmp_path, xml):
    head = struct.pack("<8sIIQQQQ", b"ASTM-E57", 1, 0, 1024, 48, len(xml), 1024)
    (tmp_path / "a.e57").write_bytes((head + xml).ljust(1024, b"\0"))
    with pytest.raises(PointmillError, match="outside document"):
        pointmill.read(tmp_path / "a.e57")


def test_real_scans_match_pye57(shared):
    path = shared / "data/formats/e57/pdal_A_moved_B.e57"
    with pye57.E57(str(path)) as file:
        theirs = [file.read_scan(index, ignore_missing_fields=True) for index in range(2)]
    xyz = np.vstack([np.column_stack([scan[axis] for axis in AXES]) for scan in theirs])
    np.testing.assert_allclose(pointmill.read(path).xyz, xyz, atol=1e-9)
