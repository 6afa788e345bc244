import csv
import re
import struct
from itertools import pairwise

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList

import pointmill
from pointmill import PointCloud, PointmillError
from pointmill.formats import open_cloud, write
from pointmill.outputs import Output
from tests.clouds import random_las, random_update


def rewrite(source, target, threads=2, highest=31):
    """Write random classes, and check with laspy that nothing else in the points changed."""
    rng = np.random.default_rng(0)
    reading = open_cloud(source).reading(["intensity"], threads)
    classes = [rng.integers(0, highest + 1, len(chunk), np.uint8) for chunk in reading.chunks]
    reading.write(Output.unrecorded(target), ({"classification": codes} for codes in classes))
    before, after = laspy.read(source), laspy.read(target)
    before.classification = np.concatenate(classes)
    assert after.points.array.tobytes() == before.points.array.tobytes()
    assert after.header.are_points_compressed == (target.suffix == ".laz")
    return before, after


def overwrite(path, offset, layout, value):
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, offset, value)
    path.write_bytes(content)


def records(vlrs):
    return [
        (v.user_id, v.record_id, v.record_data_bytes()) for v in vlrs or [] if v.user_id != "copc"
    ]


@pytest.mark.parametrize("suffixes", [(".las", ".las"), (".laz", ".laz"), (".laz", ".las")])
@pytest.mark.parametrize("point_format", range(11))
def test_only_the_class_changes(tmp_path, point_format, suffixes):
    source, target = (tmp_path / f"{i}{suffix}" for i, suffix in enumerate(suffixes))
    las = random_las(source, point_format, extra_bytes=point_format % 2)
    if point_format >= 9 and suffixes[0] != suffixes[1]:
        with pytest.raises(PointmillError, match="several scanner channels"):
            rewrite(source, target)
        las.scanner_channel[:] = 0
        las.write(source)
    before, after = rewrite(source, target, highest=31 if point_format < 6 else 255)
    assert records(after.vlrs) == records(before.vlrs)


@pytest.mark.parametrize(
    ("point_format", "suffixes", "threads"),
    [
        (1, (".las", ".laz"), 1),
        (1, (".laz", ".laz"), 2),
        (7, (".las", ".laz"), 2),
        (7, (".laz", ".laz"), 1),
        (7, (".laz", ".laz"), 2),
    ],
)
def test_files_of_many_chunks(tmp_path, monkeypatch, point_format, suffixes, threads):
    monkeypatch.setattr("pointmill.formats.protocol.CHUNK_POINTS", 70_000)
    source, target = (tmp_path / f"{i}{suffix}" for i, suffix in enumerate(suffixes))
    random_las(source, point_format, count=150_001)
    rewrite(source, target, threads)


def test_one_class_for_every_point(tmp_path):
    """LAZ leaves out a layer that never changes."""
    random_las(tmp_path / "a.laz", 6)
    rewrite(tmp_path / "a.laz", tmp_path / "flat.laz", highest=0)
    rewrite(tmp_path / "flat.laz", tmp_path / "b.laz")


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_crs_in_an_extended_record_survives(tmp_path, suffix):
    source, target = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    las = random_las(source, 6, extra_bytes=True)
    crs = WktCoordinateSystemVlr(pyproj.CRS.from_epsg(2154).to_wkt())
    las.evlrs = VLRList([crs, laspy.VLR("survey", 7, record_data=b"notes")])
    las.write(source)
    before, after = rewrite(source, target)
    assert records(after.evlrs) == records(before.evlrs)
    assert after.header.parse_crs().to_epsg() == 2154
    start = before.header.offset_to_point_data
    old, new = (bytearray(path.read_bytes()[:start]) for path in (source, target))
    old[235:243] = new[235:243]  # where the extended records start
    assert old == new


def test_real_files_are_read_and_rewritten(shared, tmp_path):
    with (shared / "data/formats/MANIFEST.tsv").open() as stream:
        rows = [r for r in csv.DictReader(stream, delimiter="\t") if r["file"].startswith("las/")]
    assert rows
    for row in rows:
        source = shared / "data/formats" / row["file"]
        cloud, target = pointmill.read(source), tmp_path / f"out{source.suffix}"
        assert len(cloud) == int(re.search(r"points=(\d+)", row["facts"])[1])
        before, after = rewrite(source, target)
        np.testing.assert_array_equal(cloud.xyz, before.xyz)
        assert records(after.vlrs) == records(before.vlrs)
        assert records(after.evlrs) == records(before.evlrs)
        assert all(vlr.user_id != "copc" for vlr in [*after.vlrs, *(after.evlrs or [])])
        if source.suffix == ".las":
            old, new = (np.frombuffer(path.read_bytes(), np.uint8) for path in (source, target))
            changed = np.flatnonzero(old != new) - before.header.offset_to_point_data
            assert set(changed % before.point_format.size) <= {15 + (before.point_format.id > 5)}


def test_read_gives_every_field(tmp_path):
    las = random_las(tmp_path / "É b.LAZ", 8, extra_bytes=True)
    cloud = pointmill.read(tmp_path / "É b.LAZ")
    assert cloud.xyz.dtype == np.float64
    assert {"gps_time", "nir", "withheld", "a"} < set(cloud.fields)
    for name, values in cloud.fields.items():
        np.testing.assert_array_equal(values, las[name])


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("point_format", [1, 6])
def test_a_cut_file_is_refused_wherever_the_cut_falls(tmp_path, point_format, suffix):
    path = tmp_path / f"cut{suffix}"
    las = random_las(path, point_format, count=200)
    whole = path.read_bytes()
    for length in [*range(0, len(whole) - 8, 97), len(whole) - las.point_format.size]:
        path.write_bytes(whole[:length])
        with pytest.raises(PointmillError, match=r"cut\.la.: .*(cut short|empty).*again"):
            open_cloud(path)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_header_that_claims_too_many_points_is_refused(tmp_path, suffix):
    random_las(path := tmp_path / f"a{suffix}", 6)
    overwrite(path, 247, "<Q", 10**15)
    with pytest.raises(PointmillError, match="1,000,000,000,000,000 points"):
        open_cloud(path)


@pytest.mark.parametrize("count", [0, 100, 50_000])
@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_header_that_counts_too_few_points_is_refused(tmp_path, suffix, count):
    random_las(path := tmp_path / f"a{suffix}", 6, count=50_200 if count > 100 else 200)
    overwrite(path, 247, "<Q", count)
    with pytest.raises(PointmillError, match="its header"):
        pointmill.read(path)


@pytest.mark.parametrize("scale", [0, np.nan])
def test_an_impossible_scale_is_refused(tmp_path, scale):
    random_las(path := tmp_path / "a.las", 6)
    overwrite(path, 131, "<d", scale)
    with pytest.raises(PointmillError, match="impossible scale"):
        open_cloud(path)


@pytest.mark.parametrize("point_format", [1, 6])
def test_a_huge_declared_chunk_size_is_not_allocated(tmp_path, point_format):
    las = random_las(path := tmp_path / "a.laz", point_format)
    overwrite(path, path.read_bytes().index(b"laszip encoded") + 52 + 12, "<I", 4_000_000_000)
    np.testing.assert_array_equal(pointmill.read(path).xyz, las.xyz)


def test_a_file_that_changes_between_reading_and_writing_is_refused(tmp_path):
    random_las(path := tmp_path / "a.las", 6)
    reading = open_cloud(path).reading([], 1)
    classes = [np.zeros(len(chunk), np.uint8) for chunk in reading.chunks]
    random_las(path, 6, count=1001)
    with pytest.raises(PointmillError, match="changed while in use"):
        reading.write(
            Output.unrecorded(tmp_path / "b.las"), ({"classification": codes} for codes in classes)
        )
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffixes", [(".las", ".las"), (".laz", ".laz"), (".las", ".laz")])
@pytest.mark.parametrize(("point_format", "extra_bytes"), [(1, False), (3, True), (7, True)])
def test_a_float_field_is_added_once(tmp_path, point_format, extra_bytes, suffixes):
    paths = [tmp_path / f"{i}{suffix}" for i, suffix in enumerate([*suffixes, suffixes[1]])]
    las = random_las(paths[0], point_format, extra_bytes=extra_bytes)
    for source, target in pairwise(paths):
        update = random_update(1000, np.random.default_rng(len(target.name) + int(target.stem)))
        reading = open_cloud(source).reading([], 2)
        list(reading.chunks)
        reading.write(Output.unrecorded(target), iter([update]))
        after, las.classification = laspy.read(target), update["classification"]
        np.testing.assert_array_equal(after.class_confidence, update["class_confidence"])
        records = after.points.array.view(np.uint8).reshape(1000, -1)
        assert records[:, :-4].tobytes() == las.points.array.tobytes()


def test_a_field_goes_after_extra_bytes_that_have_no_description(shared, tmp_path):
    source = shared / "data/formats/las/laspy_unregistered_extra_bytes.las"
    update = random_update(4, np.random.default_rng(0))
    open_cloud(source).reading([], 1).write(Output.unrecorded(tmp_path / "a.las"), iter([update]))
    before, after = laspy.read(source), laspy.read(tmp_path / "a.las")
    np.testing.assert_array_equal(after.class_confidence, update["class_confidence"])
    np.testing.assert_array_equal(after.ExtraBytes, before.ExtraBytes)


@pytest.mark.parametrize("described", [True, False])
def test_a_field_goes_after_extra_bytes_that_laspy_has_no_names_for(tmp_path, described):
    las = laspy.create(point_format=6)
    kinds = {"first": "u2", "second": "u1", "third": "f8", "fourth": "f4"}
    las.add_extra_dims([laspy.ExtraBytesParams(*field) for field in kinds.items()])
    las.x = las.y = las.z = las.third = np.arange(4.0)
    first, second = las.vlrs[0], laspy.vlrs.known.ExtraBytesVlr()
    second.extra_bytes_structs = first.extra_bytes_structs[1:]
    del first.extra_bytes_structs[1:]
    las.vlrs.extend([second] if described else [])
    las.write(tmp_path / "a.las")
    assert laspy.read(tmp_path / "a.las").ExtraBytes.shape == (4, 13)

    update = random_update(4, np.random.default_rng(0))
    open_cloud(tmp_path / "a.las").reading([], 1).write(
        Output.unrecorded(tmp_path / "b.las"), iter([update])
    )
    after = laspy.read(tmp_path / "b.las")
    np.testing.assert_array_equal(after.class_confidence, update["class_confidence"])
    assert not described or after.third.tolist() == [0, 1, 2, 3]


def test_a_new_file_keeps_values_that_las_fields_cannot_hold(tmp_path):
    xyz = np.array([[500_000.123, 6_600_000.456, -3.5], [500_010, 6_600_020, 9]])
    fields = {"intensity": np.array([0.25, 0.5]), "user_data": np.array([3, 4])}
    write(tmp_path / "a.laz", PointCloud(xyz, fields))
    cloud = pointmill.read(tmp_path / "a.laz")
    np.testing.assert_allclose(cloud.xyz, xyz, atol=5e-4, rtol=0)
    assert cloud.fields["original_intensity"].tolist() == [0.25, 0.5]
    assert cloud.fields["intensity"].tolist() == [32768, 65535]
    assert cloud.fields["user_data"].tolist() == [3, 4]
