"""Every container gives the same scans, whole or cut, and is left as it was."""

import shutil
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest

from pointmill.cloud import PointCloud
from pointmill.errors import FormatError, PointmillError
from pointmill.formats import write
from pointmill.formats.drives.bag import is_bag, open_bag
from pointmill.formats.finding import bags_among
from pointmill.formats.source import ReadOptions
from tests.bags.recorder import START, Recorder, pose, records, write_bag

RNG = np.random.default_rng(0)
CLOUDS = [PointCloud(RNG.uniform(-50, 50, (30_000, 3)).astype("f4")) for _ in range(8)]
POSES = [pose(x=number, yaw=number / 10) for number in range(8)]


def scans_in(path, topic=None):
    return list(open_bag(path, ReadOptions(), topic))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_first_scans(scans):
    for number, scan in enumerate(scans):
        np.testing.assert_array_equal(scan.cloud.xyz, CLOUDS[number].xyz)
        np.testing.assert_allclose(scan.pose, POSES[number], atol=1e-9)
        assert scan.stamp == START + number * 10**8


@pytest.mark.parametrize(
    ("name", "storage", "compression"),
    [
        *(("a.bag", None, kind) for kind in (None, "bz2", "lz4")),
        *(("a", "mcap", kind) for kind in (None, "storage", "file")),
        *(("a", "db3", kind) for kind in (None, "message", "file")),
    ],
)
def test_every_container_is_read(tmp_path, caplog, name, storage, compression):
    path = write_bag(tmp_path / name, CLOUDS[:3], POSES, storage=storage, compression=compression)
    before = contents(tmp_path)
    inner = sorted(path.iterdir()) if path.is_dir() else []
    for given in [path, *inner]:  # the folder, its bare file, and its metadata.yaml
        assert is_bag(given)
        scans = scans_in(given)
        assert len(scans) == 3
        assert_first_scans(scans)
    assert "cut" not in caplog.text
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "storage", "compression", "least"),
    [
        ("a.bag", None, None, 5),
        ("a.bag", None, "lz4", 5),
        ("a", "mcap", None, 5),
        ("a", "mcap", "storage", 5),
        ("a", "mcap", "file", 5),
    ],
)
def test_a_cut_bag_gives_what_it_holds(tmp_path, caplog, name, storage, compression, least):
    path = write_bag(tmp_path / name, CLOUDS, POSES, storage=storage, compression=compression)
    file = next(path.glob("a.*")) if path.is_dir() else path
    file.write_bytes((data := file.read_bytes())[: len(data) * 7 // 10])
    before = contents(tmp_path)
    scans = scans_in(path)
    assert least <= len(scans) <= 5
    assert_first_scans(scans)
    assert caplog.text.count("cut short") == 1
    assert contents(tmp_path) == before


def test_a_cut_database_gives_the_rows_that_it_can_still_reach(tmp_path, caplog):
    clouds = [CLOUDS[0][number : number + 200] for number in range(100)]
    file = write_bag(tmp_path / "a", clouds, storage="db3") / "a.db3"
    file.write_bytes((data := file.read_bytes())[: len(data) * 7 // 10])
    scans = scans_in(file)
    assert 55 < len(scans) < 70
    np.testing.assert_equal([s.cloud.xyz for s in scans], [c.xyz for c in clouds[: len(scans)]])
    assert "cut short" in caplog.text


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_the_open_chunk_of_an_active_bag_is_read(tmp_path, caplog, compression):
    """ROS 1 writes a chunk's header with no length, and the bag's with no index, at first."""
    data = write_bag(tmp_path / "a.bag", CLOUDS[:2], POSES, compression=compression).read_bytes()
    chunk = 13 + 8 + sum(struct.unpack_from("<I", data, at)[0] for at in (13, 17 + data[13]))
    length = chunk + 4 + data[chunk]
    end = length + 4 + struct.unpack_from("<I", data, length)[0]
    died = bytearray(data[:end])
    died[length : length + 4] = bytes(4)
    index = died.index(b"index_pos=") + 10
    died[index : index + 8] = bytes(8)
    (path := tmp_path / "a.bag.active").write_bytes(died)
    scans = scans_in(path)
    assert len(scans) == 2
    assert_first_scans(scans)
    assert "cut short" in caplog.text


def test_messages_that_are_only_in_the_log_of_a_database_are_read(tmp_path, caplog):
    whole = write_bag(tmp_path / "a", CLOUDS[:4], POSES, storage="db3") / "a.db3"
    (died := tmp_path / "died #1 100%").mkdir()
    with closing(sqlite3.connect(whole, isolation_level=None)) as database:
        late = database.execute("SELECT * FROM messages WHERE id > 4").fetchall()
        database.execute("DELETE FROM messages WHERE id > 4")
        database.execute("DROP TABLE message_definitions")  # as before Iron
        database.execute("PRAGMA journal_mode = WAL")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", late)
        for ending in ("", "-wal"):
            shutil.copyfile(f"{whole}{ending}", died / f"run_0.db3{ending}")
    before = contents(died)
    scans = scans_in(died)
    assert len(scans) == 4
    assert_first_scans(scans)
    assert "no usable metadata.yaml" in caplog.text
    assert contents(died) == before
    (died / "run_0.db3-wal").unlink()
    assert len(scans_in(died)) == 2
    assert [path.name for path in died.iterdir()] == ["run_0.db3"]


@pytest.mark.parametrize("suffix", ["bag", "mcap", "db3"])
def test_split_files_are_one_drive(tmp_path, caplog, suffix):
    (folder := tmp_path / "run").mkdir()
    names = [f"run_{number}.{suffix}" for number in range(11)]
    for number, name in enumerate(names):
        part = tmp_path / (name if suffix == "bag" else str(number))
        with Recorder(part, suffix) as bag:
            if not number:
                bag.transform(0, "base_link", "lidar", pose(z=2), "/tf_static")
            bag.transform(number, "odom", "base_link", pose(x=number))
            bag.points(number, records([[number, 1, 1]]))
        (part if suffix == "bag" else part / f"{number}.{suffix}").rename(folder / name)
    scans = scans_in(folder)
    assert [scan.cloud.xyz[0, 0] for scan in scans] == list(range(11))
    np.testing.assert_allclose(scans[10].pose, pose(x=10, z=2))
    if suffix != "bag":
        listed = ", ".join(f"run/{name}" for name in names)
        text = f"rosbag2_bagfile_information:\n  relative_file_paths: [{listed}]"
        (folder / "metadata.yaml").write_text(text)
        (folder / names[4]).unlink()
        assert len(scans_in(folder)) == 10
        assert f"lacks {names[4]}" in caplog.text


@pytest.mark.parametrize(
    "names",
    [["a.mcap", "b.mcap"], ["day_1.bag", "day_2.bag"], ["a_0.mcap", "b.laz"], ["metadata.yaml"]],
)
def test_a_folder_of_other_things_is_no_bag(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("sensor: lidar")
    assert not is_bag(tmp_path)


@pytest.mark.parametrize("storage", ["bag", "mcap", "db3"])
def test_messages_that_were_written_out_of_order_are_sorted(tmp_path, caplog, storage):
    with Recorder(path := tmp_path / ("a.bag" if storage == "bag" else "a"), storage) as bag:
        for time in (2, 0, 1):
            bag.points(time, records([[time, 1, 1]]))
    assert [scan.cloud.xyz[0, 0] for scan in scans_in(path)] == [0, 1, 2]
    assert "stamp" not in caplog.text


def test_damage_within_a_whole_bag_is_an_error(tmp_path):
    path = write_bag(tmp_path / "a.bag", CLOUDS[:1], compression="bz2")
    path.write_bytes((data := path.read_bytes())[:9000] + bytes(100) + data[9100:])
    with pytest.raises(FormatError, match=r"a\.bag: it is damaged"):
        scans_in(path)


def test_which_bags_a_folder_or_a_glob_stands_for(tmp_path):
    bags = [write_bag(tmp_path / name, CLOUDS[:1]) for name in ("a.bag", "b")]
    for given in ("", "*", "**/*"):
        assert bags_among(tmp_path / given) == (bags, False)
    write(tmp_path / "velodyne/0.pcd", CLOUDS[0])
    assert bags_among(tmp_path) == ([], True)
    assert bags_among(tmp_path / "**/*") == (bags, True)


def test_errors_list_the_topics(tmp_path):
    with Recorder(path := tmp_path / "a") as bag:
        bag.points(0, records([[1, 1, 1]]), "/front")
        bag.points(0, records([[2, 2, 2]]), "/rear")
    with pytest.raises(FormatError, match=r"several.*--topic one of: /front \(1 scan\), /rear"):
        scans_in(path)
    with pytest.raises(FormatError, match=r"no points on /top.*/front"):
        scans_in(path, "/top")
    assert scans_in(path, "rear")[0].cloud.xyz[0, 0] == 2
    with Recorder(path := tmp_path / "b.bag") as bag:
        bag.odometry(0, "odom", "base_link", pose())
    with pytest.raises(FormatError, match=r"no PointCloud2.*/odom \(nav_msgs/Odometry\)"):
        scans_in(path)


@pytest.mark.parametrize("name", ["a.bag", "a.mcap", "a.db3", "a.db3.zstd"])
@pytest.mark.parametrize("content", [None, b"", b"\x89HDF\r\n" * 99])
def test_a_file_that_is_no_bag_is_named(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(FormatError, match=name):
        scans_in(tmp_path / name)


def test_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("pointmill.extras.find_spec", lambda _: None)
    with pytest.raises(PointmillError, match=r"needs rosbags.*\[bags]"):
        scans_in(tmp_path / "a.bag")
