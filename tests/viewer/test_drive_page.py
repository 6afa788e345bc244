import re
import time

import numpy as np
import pytest
from playwright.sync_api import expect

from pointmill.viewer.playback import Playback
from pointmill.visualization.colours import distinct_colour
from tests.browser import open_page
from tests.processes import started, wait_for
from tests.viewer.drives import MOVING, PARKED, line_of, write_drive, write_tracks
from tests.viewer.pages import picture, press, settled, told, viewing

COUNT = 20
RECORD_LABELS = """
const {fillText} = CanvasRenderingContext2D.prototype;
window.labels = new Set();
CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
  labels.add(text);
  fillText.call(this, text, ...place);
};
"""


@pytest.fixture(scope="module")
def page():
    with open_page(800, 500) as own:
        own.add_init_script(RECORD_LABELS)
        yield own


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("drive")
    tracks = write_tracks(root / "<i>a.jsonl", map(line_of, range(COUNT)))
    return write_drive(root / "<b onclick=x>drive", COUNT), tracks


def shows(page, index):
    expect(page.locator("#scan")).to_have_text(f"{index:06}.bin, at {index / 10:.3f} s")
    expect(page.locator("#count")).to_contain_text(f"{200 + index} points")


def await_tracks(page, *tracks):
    def drawn():
        pixels = picture(page)
        return [n for n in (PARKED, MOVING) if (pixels == distinct_colour(n)).all(axis=2).any()]

    wait_for(lambda: drawn() == list(tracks), 30)


def test_stepping_and_filtering(page, files):
    with viewing(files[0], tracks=files[1]) as viewer:
        page.goto(viewer.address)
        shows(page, 0)
        await_tracks(page, PARKED, MOVING)
        assert {"car #0, 0.0 m/s", "<b>van</b> #1, 5.0 m/s"} <= set(page.evaluate("[...labels]"))
        expect(page.get_by_role("heading")).to_have_text([*(f.name for f in files), "Classes"])
        assert not page.locator("b, i, #next, #editing").count()
        keys = "ArrowRight", "Shift+ArrowRight", "ArrowLeft", "End", "ArrowRight", "Home"
        for key, index in zip(keys, (1, 11, 10, 19, 19, 0), strict=True):
            page.keyboard.press(key)
            shows(page, index)
        page.get_by_role("slider", name="Scan").fill("7")
        press(page, "Next scan")
        shows(page, 8)
        page.get_by_label("Least score").fill("0.5")
        await_tracks(page, PARKED)
        page.get_by_label("Least score").fill("0")
        page.get_by_label("car").click()
        await_tracks(page, MOVING)


@pytest.mark.slow
def test_the_view_stays_through_steps_and_a_reload(page, files):
    arguments = "view", files[0], "--tracks", files[1], "--port", 0
    with started("-m", "pointmill", *arguments) as viewer:
        page.goto(re.search(r" at (\S+)", viewer.stdout.readline())[1])
        settled(page)
        press(page, "Next scan")
        shows(page, 1)
        first = picture(page)
        press(page, "From above")
        page.get_by_label("Colour by").select_option("intensity")
        page.get_by_label("car").click()
        await_tracks(page, MOVING)
        chosen = picture(page)
        assert not np.array_equal(chosen, first)
        for button, index in ("Next scan", 2), ("Previous scan", 1):
            press(page, button)
            shows(page, index)
        wait_for(lambda: np.array_equal(picture(page), chosen), 30)
        page.reload()
        shows(page, 1)
        wait_for(lambda: np.array_equal(picture(page), chosen), 30)


@pytest.mark.slow
def test_playing_keeps_the_pace_by_dropping_scans(page, files, monkeypatch):
    served, scan = [], Playback.scan

    def slowly(self, request):
        time.sleep(0.25)
        served.append((answer := scan(self, request))[1]["index"])
        return answer

    monkeypatch.setattr(Playback, "scan", slowly)
    with viewing(files[0], rate=10) as viewer:
        page.goto(viewer.address)
        settled(page)
        expect(page.locator("#boxing")).to_be_hidden()
        start = time.monotonic()
        page.keyboard.press("Space")
        shows(page, COUNT - 1)
        assert time.monotonic() - start >= 1.9  # the length of the recording
        assert served == sorted(set(served))
        assert len(served) <= COUNT / 2
        expect(page.locator("#play")).to_have_text("Play")
        page.evaluate("() => { play.click(); play.click(); }")  # from the start again, and pause
        shows(page, 0)
        expect(page.locator("#play")).to_have_text("Play")


@pytest.mark.slow
def test_the_page_says_when_the_tracks_turn_out_not_to_fit(page, files, tmp_path):
    lines = [line_of(number + (number == 15)) for number in range(COUNT)]
    with viewing(files[0], tracks=write_tracks(tmp_path / "a.jsonl", lines)) as viewer:
        page.goto(viewer.address)
        await_tracks(page, PARKED, MOVING)
        page.keyboard.press("End")
        told(page, "the line in the place of 000015.bin is for 000016.bin")
        shows(page, 14)
        await_tracks(page)
