"""Driving the viewer's page."""

import numpy as np
from playwright.sync_api import expect

import pointmill
from pointmill import PointCloud
from pointmill.formats.fixes import Fixes
from pointmill.visualization.colours import class_for_each, palette
from tests.browser import pixels_of, share_of
from tests.processes import wait_for

GROUND, BUILDING = palette(class_for_each([2, 6], {}))
BLUE = (20, 40, 250)
ORIGIN = np.array([500_000, 6_600_000, 100])

expect.set_options(timeout=15_000)


def field(origin):
    """Ground, with a roof in the west."""
    xy = np.random.default_rng(0).uniform(0, 20, (6000, 2)).round(3)
    roof = xy[:, 0] < 8
    fields = {"classification": np.where(roof, 6, 2).astype(np.uint8)}
    for name, value in zip(("red", "green", "blue"), BLUE, strict=True):
        fields[name] = np.full(len(xy), 257 * value, np.uint16)
    return PointCloud(np.column_stack([xy, 2 * roof]) + origin, fields)


def viewing(*arguments, **options):
    return pointmill.view(*arguments, port=0, browser=False, wait=False, **options)


def settled(page, pane="view"):
    (element := page.locator(f"#{pane}[aria-busy=false]")).wait_for()
    return element


def picture(page, pane="view"):
    """Hiding the caret would need a style that the page forbids."""
    return pixels_of(settled(page, pane).screenshot(caret="initial"))


def await_scene(page, present, absent=(), least=0.01):
    def shown():
        pixels = picture(page)
        shares = [share_of(pixels, colour) for colour in (*present, *absent)]
        return min(shares[: len(present)]) > least and sum(shares[len(present) :]) < least / 10

    wait_for(shown, 30)


def press(page, name):
    page.get_by_role("button", name=name).click()


def click_at(page, *places):
    """Click at fractions of the view's width and height."""
    box = settled(page).bounding_box()
    for x, y in places:
        page.mouse.click(x * box["width"], y * box["height"])


def told(page, text):
    expect(page.locator("#message")).to_contain_text(text)


def saved_in(path):
    return [(*fix.from_codes, fix.code) for fix in Fixes.read(path).polygons]
