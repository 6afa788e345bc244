import json
import tracemalloc
from contextlib import closing
from dataclasses import replace
from urllib.request import urlopen

import numpy as np
import pytest

from pointmill import PointCloud, PointmillError
from pointmill.formats.drives.mcap import McapWriter
from pointmill.outputs import Output
from pointmill.viewer import playback
from pointmill.viewer.playback import Playback, ScanRequest
from tests.viewer.drives import (
    line_of,
    moving_at,
    pose_at,
    scan_of,
    seen_from,
    write_drive,
    write_tracks,
)
from tests.viewer.pages import viewing

COUNT = 30


class Scans:
    """A drive that counts how many of its scans were read."""

    def __init__(self, length, count=None, make=scan_of):
        self.length, self.count, self.make, self.read = length, count, make, 0

    def __iter__(self):
        for number in range(self.length):
            self.read = number + 1
            yield self.make(number)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(playback, "_PATIENCE", 600)


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    return write_drive(tmp_path_factory.mktemp("playback") / "drive", COUNT)


@pytest.fixture
def lines():
    return list(map(line_of, range(COUNT)))


def fetch(viewer, **request):
    with urlopen(
        f"{viewer.address}scan", json.dumps({"colour": "height", **request}).encode()
    ) as r:
        content, split = r.read(), int(r.headers["point-bytes"])
    return {"xyz": np.frombuffer(content[:split], playback.POINT)["xyz"]} | json.loads(
        content[split:]
    )


def playing(scans, tracks=None, most=10**6):
    return closing(Playback("drive", scans, tracks, None, most))


def about(played, **request):
    return played.scan(ScanRequest(colour="height", **request))[1]


@pytest.mark.parametrize("option", ["tracks", "boxes"])
def test_trails_and_arrows_are_over_the_ground(drive, lines, tmp_path, option):
    with viewing(drive, **{option: write_tracks(tmp_path / "a.jsonl", lines)}) as viewer:
        scan = fetch(viewer, index=25)
    assert (scan["name"], scan["time"], scan["count"]) == ("000025.bin", 2.5, COUNT)
    np.testing.assert_allclose(scan["xyz"], scan_of(25).cloud.xyz, atol=1e-5)
    parked, moving = scan["boxes"]
    assert (parked["label"], moving["label"]) == ("car #0, 0.0 m/s", "<b>van</b> #1, 5.0 m/s")
    assert not parked["arrow"]
    np.testing.assert_allclose(parked["trail"], [seen_from(2.5, [506, 905, -2])] * 21, atol=2e-3)
    bases = [seen_from(2.5, moving_at(n / 10) - [0, 0, 1]) for n in range(5, 26)]
    np.testing.assert_allclose(moving["trail"], bases, atol=2e-3)
    shaft = [seen_from(2.5, moving_at(time)) for time in (2.5, 3.5)]
    np.testing.assert_allclose(moving["arrow"][0], shaft, atol=2e-3)


@pytest.mark.parametrize("lacking", ["pose", "track_id"])
def test_other_velocities_are_in_the_sensors_axes(lines, tmp_path, lacking):
    for line in lines:
        (line if lacking == "pose" else line["boxes"][1]).pop(lacking)
    with playing(Scans(COUNT), write_tracks(tmp_path / "a.jsonl", lines)) as played:
        parked, moving = about(played, index=12)["boxes"]
    np.testing.assert_allclose(np.diff(moving["arrow"][0], axis=0), [[3, 4, 0]], atol=2e-3)
    assert len(moving["trail"]) == (13 if lacking == "pose" else 0)
    assert np.ptp(parked["trail"], axis=0).max() < 0.01  # the drive has poses of its own


def test_a_track_keeps_its_colour_as_others_come_and_go(lines, tmp_path):
    del lines[3]["boxes"][0], lines[3]["boxes"][0]["velocity"]
    lines[0]["boxes"] = lines[4]["boxes"] = []
    with playing(Scans(COUNT), write_tracks(tmp_path / "a.jsonl", lines)) as played:
        first, (parked, moving), (alone,), none = (
            about(played, index=n)["boxes"] for n in (0, 2, 3, 4)
        )
    assert parked["colour"] != moving["colour"] == alone["colour"]
    assert (alone["label"], alone["arrow"], first, none) == ("<b>van</b> #1", [], [], [])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda lines: lines.pop(20), "it has 29 lines for 30 scans"),
        (lambda lines: lines.clear(), "it has 0 lines for 30 scans"),
        (lambda lines: lines.append(line_of(30)), "it has 31 lines for 30 scans"),
        (lambda lines: lines.reverse(), "place of 000000.bin is for 000029.bin"),
        (lambda lines: lines[4].update(time=0.45), "has the time 0.450 s, and the scan has 0.400"),
        (lambda lines: lines[9].update(pose=pose_at(1).tolist()), "000009.bin has another pose"),
        (lambda lines: lines[3].update(points=7), "a scan of 7 points, and this one has 203"),
        (lambda lines: lines[2].pop("boxes"), "line 3: boxes"),
    ],
)
def test_tracks_that_do_not_fit_are_refused(drive, lines, tmp_path, spoil, message):
    spoil(lines)
    with pytest.raises(PointmillError, match=message):
        viewing(drive, tracks=write_tracks(tmp_path / "a.jsonl", lines))


def test_tracks_may_be_rounded_unnamed_or_of_a_converted_copy(drive, lines, tmp_path):
    for number, line in enumerate(lines):
        name = f"C:\\scans\\{number:06}.pcd" if number % 2 else None
        line |= {"scan": name, "pose": np.round(line["pose"], 3).tolist()}
    with viewing(drive, tracks=write_tracks(tmp_path / "a.jsonl", lines)) as viewer:
        scan = fetch(viewer, index=COUNT - 1)
    assert (len(scan["boxes"]), scan["fault"]) == (2, "")


@pytest.mark.parametrize(
    ("kept", "scans", "message"),
    [
        ([*range(20), *range(21, 30)], 20, "is for 000021.bin"),
        (range(25), 25, "it ends before 000025.bin"),
        (range(31), 30, "it goes on after the last scan"),
    ],
)
def test_a_late_mismatch_takes_all_boxes_away(tmp_path, kept, scans, message):
    with playing(Scans(COUNT), write_tracks(tmp_path / "a.jsonl", map(line_of, kept))) as played:
        assert len(about(played, index=0)["boxes"]) == 2
        last, first = about(played, index=99), about(played, index=0)
    assert (last["index"], last["count"], last["next"]) == (scans - 1, scans, None)
    assert message in first["fault"]
    assert first["boxes"] == last["boxes"] == []


def test_the_scans_before_a_damaged_one_can_be_played(lines, tmp_path):
    folder = write_drive(tmp_path / "drive", COUNT)
    with viewing(folder, tracks=write_tracks(tmp_path / "a.jsonl", lines)) as viewer:
        (folder / "000020.bin").unlink()
        scan = fetch(viewer, index=25)
    assert (scan["index"], len(scan["boxes"])) == (19, 2)
    assert "after 20 scans" in scan["fault"]
    assert "000020.bin" in scan["fault"]


def test_a_time_gives_the_scan_of_that_moment_and_little_more_is_read():
    with playing(scans := Scans(10**6)) as played:
        assert scans.read == 10
        found = [about(played, time=time)["index"] for time in (-1, 0.39, 4.05, 0.4)]
    assert (found, scans.read) == ([0, 3, 40, 4], 42)


def test_a_far_scan_is_approached_in_steps(monkeypatch):
    monkeypatch.setattr(playback, "_PATIENCE", -1)
    with playing(Scans(COUNT)) as played:
        assert [about(played, index=12)["index"] for _ in range(5)] == [9, 10, 11, 12, 12]


def test_memory_does_not_grow_with_the_drive():
    cloud = PointCloud(np.random.default_rng(0).normal(size=(30_000, 3)))
    with playing(Scans(200, make=lambda n: replace(scan_of(n), cloud=cloud))) as played:
        about(played, index=50)
        tracemalloc.start()
        index = about(played, index=199)["index"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (index, peak < 8e6) == (199, True)  # those scans take 72 MB


def test_empty_scans_and_missing_returns_are_passed_over_and_large_scans_thinned():
    clouds = np.empty((0, 3)), np.array([[np.nan] * 3, [1, 2, 3]]), np.ones((5000, 3))
    scans = Scans(3, make=lambda n: replace(scan_of(n), cloud=PointCloud(clouds[n])))
    with playing(scans, most=1000) as played:
        sizes = [len(played.scan(ScanRequest(index=n, colour="height"))[0]) for n in range(3)]
    assert sizes == [0, 1, 1000]


def test_a_bag_plays_with_or_without_tracks_wherever_it_was_tracked(lines, tmp_path):
    with McapWriter(Output.claim(bag := tmp_path / "a.mcap")) as writer:
        for number, line in enumerate(lines):
            writer.write(scan_of(number))
            line["scan"] = f"elsewhere/b.mcap (scan {number})"
    for tracks, boxes in (None, 0), (write_tracks(tmp_path / "a.jsonl", lines), 2):
        with viewing(bag, tracks=tracks) as viewer:
            scan = fetch(viewer, index=17)
        assert (scan["name"], len(scan["xyz"]), len(scan["boxes"])) == (
            "a.mcap (scan 17)",
            217,
            boxes,
        )
    with pytest.raises(PointmillError, match="no points on /radar"):
        viewing(bag, topic="/radar")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixes": "a.gpkg"}, "--fixes does not apply"),
        ({"reference": "b"}, "--reference does not apply"),
        ({"classes": {"ground": 2}}, "--class does not apply"),
        ({"boxes": ["a.jsonl", "b.jsonl"]}, "--boxes does not apply"),
        ({"colour": "rgb"}, "cannot be coloured by rgb. Use: height, intensity"),
        ({"tracks": "a.csv"}, "Track into a .jsonl"),
        ({"tracks": "absent.jsonl"}, "absent.jsonl"),
    ],
)
def test_what_a_drive_cannot_do_is_refused(drive, options, message):
    with pytest.raises(PointmillError, match=message):
        viewing(drive, rate=10, **options)


def test_one_drive_is_played_at_a_time(drive):
    with pytest.raises(PointmillError, match="there are 2 inputs"):
        viewing([drive, drive], rate=10)
