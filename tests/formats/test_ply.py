import os
import struct

import numpy as np
import pytest

import pointmill
from pointmill import PointmillError
from pointmill.formats import open_cloud
from pointmill.outputs import Output
from tests.clouds import assert_same, save_with_classes

ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
XYZ = [[500_000.123456789 + i, 6_600_000.5, -i] for i in range(5)]
FACES = [[0, 1, 2], [1, 2, 3, 4]]
FACE_HEAD = "element face 2\nproperty list uchar int vertex_indices\n"


def row(form, layout, *values):
    if form == "ascii":
        return " ".join(map(str, values)).encode() + b"\n"
    return struct.pack(ORDERS[form] + layout, *values)


def faces(form):
    return b"".join(row(form, f"B{len(face)}i", len(face), *face) for face in FACES)


def mesh(form, faces_first=False, views=False, codes=None):
    """Written from the format's description. Lists come last once there are classes."""
    listed = "property list uchar short views\n" * views
    head = "element vertex 5\nproperty double x\nproperty double y\nproperty double z\n"
    body = b""
    if codes is None:
        head += listed + "property uint16 label\n"
    else:
        head += "property uint16 label\nproperty uchar scalar_classification\n" + listed
    for i, xyz in enumerate(XYZ):
        layout, values = (f"B{i}h", [i, *range(i)]) if views else ("", [])
        if codes is None:
            body += row(form, f"3d{layout}H", *xyz, *values, 300 + i)
        else:
            body += row(form, f"3dHB{layout}", *xyz, 300 + i, codes[i], *values)
    head = FACE_HEAD + head if faces_first else head + FACE_HEAD
    body = faces(form) + body if faces_first else body + faces(form)
    return f"ply\nformat {form} 1.0\ncomment by hand\n{head}end_header\n".encode() + body


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("faces_first", [False, True])
@pytest.mark.parametrize("form", ORDERS)
def test_a_mesh_gains_a_class_and_nothing_else(tmp_path, small_chunks, form, faces_first, views):
    (path := tmp_path / "a.PLY").write_bytes(mesh(form, faces_first, views))
    assert_same(pointmill.read(path), XYZ, {"label": np.arange(300, 305)})
    for name in ("added.ply", "replaced.ply"):
        codes = save_with_classes(path, path := tmp_path / name)["classification"]
        assert path.read_bytes() == mesh(form, faces_first, views, codes)
        path.write_bytes(mesh(form, faces_first, views, [9] * 5))


@pytest.mark.parametrize("form", ORDERS)
def test_a_cut_anywhere_is_refused(tmp_path, form):
    whole = mesh(form, views=True)
    (path := tmp_path / "a.ply").write_bytes(whole)
    for length in reversed(range(1, len(whole) - 1)):
        os.truncate(path, length)
        with pytest.raises(PointmillError, match=r"a\.ply"):
            pointmill.read(path)


@pytest.mark.parametrize("form", ORDERS)
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"vertex 5", b"vertex 90000000000", "cut short"),
        (b"vertex 5", b"vertex 900000000000", "the limit is"),
        (b"face 2", b"face 90000000000", "cut short"),
        (b"comment", b"comment " + b"x" * 2**20, "header is longer"),
        (b"property uint16 label\n", b"property char a\n" * 10_000, "10,003 values"),
        (b"double z", b"double w", "no x, y and z"),
        (b"double z", b"real z", "line 7 of its header"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_false_header_is_refused_at_opening(tmp_path, form, old, new, message):
    (tmp_path / "a.ply").write_bytes(mesh(form).replace(old, new))
    with pytest.raises(PointmillError, match=message):
        open_cloud(tmp_path / "a.ply")


@pytest.mark.parametrize("form", ORDERS)
def test_points_that_the_header_does_not_count_are_refused(tmp_path, form):
    (tmp_path / "a.ply").write_bytes(mesh(form, True).replace(b"vertex 5", b"vertex 4"))
    with pytest.raises(PointmillError, match="holds more"):
        pointmill.read(tmp_path / "a.ply")


def test_a_class_field_too_narrow_for_the_codes(tmp_path):
    content = mesh("ascii", codes=[1] * 5).replace(b"uchar scalar_classification", b"char class")
    (tmp_path / "a.ply").write_bytes(content)
    with pytest.raises(PointmillError, match="too narrow for the model's code 200"):
        open_cloud(tmp_path / "a.ply").check_output(Output.claim(tmp_path / "b.ply"), [2, 200])
