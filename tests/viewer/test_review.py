"""Reviewing and correcting, in a real browser."""

import re
from contextlib import contextmanager

import numpy as np
import pytest
import shapely
from playwright.sync_api import expect

import pointmill
from pointmill import PointCloud
from pointmill.formats import write
from pointmill.formats.fixes import Fixes
from pointmill.visualization.colours import distinct_colour
from tests.browser import open_page, share_of
from tests.clouds import with_fields, write_fixes
from tests.viewer.pages import BUILDING, GROUND, await_scene, picture, press, settled, told, viewing
from tests.viewer.site import ALONE, HOUSE, ORIGIN, SLOPE, TOPS, TOUCHING, site

CLOUD, THINGS = site()
XYZ, CODES = CLOUD.xyz - ORIGIN, CLOUD.fields["classification"]
MARKED = 255, 0, 220


@pytest.fixture(scope="module")
def page():
    with open_page(1000, 700) as own:
        yield own


@contextmanager
def reviewing(page, folder, cloud=CLOUD, **options):
    """Yields a function that gives the codes as the file of corrections makes them."""
    write(folder / "a.laz", cloud)
    with viewing(folder / "a.laz", fixes=folder / "fixes.gpkg", **options) as viewer:
        page.goto(viewer.address)
        page.evaluate("localStorage.clear()")
        settled(page)
        press(page, "From above")
        codes = cloud.fields["classification"]
        yield lambda: Fixes.read(folder / "fixes.gpkg").apply(cloud.xyz, codes)[0]
        page.goto("about:blank")


def pixel(page, place, pane="view"):
    """Where on the page a place of the site is drawn."""
    box = settled(page, pane).bounding_box()
    x, y, _ = page.evaluate(
        """async ([pane, place]) => {
            const {scene} = await import("./scene.js");
            return scene[pane].camera.projection(...place.map((v, n) => v - scene.state.origin[n]));
        }""",
        [pane, (np.array(place) + ORIGIN[: len(place)]).tolist()],
    )
    return box["x"] + x, box["y"] + y


def click(page, *places, pane="view"):
    for place in places:
        page.mouse.click(*pixel(page, place, pane))


def drag(page, start, end, pane="view"):
    start, end = pixel(page, start, pane), pixel(page, end, pane)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def cut_section(page, y=20):
    page.keyboard.press("s")
    click(page, (2, y), (58, y))


def section(page):
    settled(page, "section")
    return page.evaluate('import("./scene.js").then(({scene}) => ({...scene.section.camera}))')


def test_a_wrong_tree_is_corrected_with_a_click_and_a_key(page, tmp_path):
    with reviewing(page, tmp_path) as codes:
        click(page, TOPS[ALONE])
        page.keyboard.press("5")
        told(page, f"Saved. {(THINGS == ALONE).sum()} points changed to high_vegetation (5).")
        np.testing.assert_array_equal(codes(), np.where(THINGS == ALONE, 5, CODES))

        click(page, TOPS[TOUCHING])
        told(page, "Selected:")
        page.reload()
        await_scene(page, [MARKED], least=0.001)
        page.keyboard.press("5")
        told(page, "Saved.")
        assert (codes()[THINGS == TOUCHING] == 5).mean() > 0.85
        assert (codes()[THINGS == HOUSE] == 6).mean() > 0.95
        expect(page.locator("#saved")).to_have_text("2 in fixes.gpkg")


def test_a_proposal_is_accepted_or_dismissed_with_one_key(page, tmp_path):
    def place(thing):
        fields = {"kind": "false building", "note": f"Thing {thing}.", "class": 5, "from_class": 6}
        return shapely.Point(ORIGIN[:2] + TOPS[thing]).buffer(4.1), fields

    void = shapely.Point(ORIGIN[:2] + 5).buffer(2), {"kind": "void"}
    issues = write_fixes(tmp_path / "issues.geojson", place(ALONE), place(HOUSE), void)
    with reviewing(page, tmp_path, issues=issues) as codes:
        page.keyboard.press("n")
        told(page, f"Marked: {(THINGS == ALONE).sum()} points")
        expect(page.locator("#proposal")).to_have_text("Proposed: building (6) → code 5")
        page.keyboard.press("a")
        expect(page.locator("#doubt")).to_have_text("2 of 3: Thing 1.")
        page.keyboard.press("d")
        expect(page.locator("#proposal")).to_have_text("Nothing is proposed.")
        page.reload()
        expect(page.locator("#doubt")).to_have_text("3 of 3: void")
        expect(page.locator("#progress")).to_have_text("1 left to review.")
        page.keyboard.press("a")
        page.keyboard.press("d")
        told(page, "Every place is reviewed.")
        np.testing.assert_array_equal(codes(), np.where(THINGS == ALONE, 5, CODES))
        for left in (1, 2, 3):
            page.keyboard.press("Control+z")
            expect(page.locator("#progress")).to_have_text(f"{left} left to review.")
        np.testing.assert_array_equal(codes(), CODES)


@pytest.mark.parametrize("side", ["Over", "Under"])
def test_the_points_on_one_side_of_a_sloping_line_change(page, tmp_path, side):
    with reviewing(page, tmp_path) as codes:
        cut_section(page)
        press(page, f"{side} line")
        page.keyboard.press("1")
        click(page, (5, 20, 1.5), (55, 20, 6.5), pane="section")
        page.keyboard.press("Enter")
        told(page, "Saved.")
        on_side = (THINGS == SLOPE) == (side == "Under")
        sure, maybe = (
            (np.abs(XYZ[:, :2] - [30, 20]) < [25 + e, 1 + e]).all(1) for e in (-0.2, 0.2)
        )
        assert (codes()[sure & on_side] == 1).all()
        assert (codes() == CODES)[~(maybe & on_side)].all()


def test_a_brush_changes_what_it_passes_over(page, tmp_path):
    with reviewing(page, tmp_path) as codes:
        page.keyboard.press("b")
        page.keyboard.press("9")
        drag(page, (5, 5), (55, 5))
        told(page, "Saved.")
        assert np.abs(XYZ[codes() == 9, 1] - 5).max() < 1.4
        assert (codes()[(np.abs(XYZ[:, :2] - [30, 5]) < [25, 0.8]).all(axis=1)] == 9).all()

        cut_section(page)
        page.keyboard.press("b")
        page.keyboard.press("7")
        drag(page, (42, 20, 12), (48, 20, 12), "section")
        told(page, "changed to low_noise")
        assert set(THINGS[codes() == 7]) == {ALONE}
        assert np.abs(XYZ[codes() == 7, 1:] - [20, 12]).max() < 1.5


def test_any_correction_is_deleted_from_the_list_and_brought_back(page, tmp_path):
    with reviewing(page, tmp_path) as codes:
        for thing, code in ((TOUCHING, 4), (ALONE, 5)):
            click(page, TOPS[thing])
            page.keyboard.press(str(code))
            told(page, f"({code}).")
        both = codes()
        press(page, "Delete correction 1")
        told(page, "is deleted")
        assert set(codes()) == {2, 5, 6}
        page.reload()
        expect(page.locator("#fixes")).to_contain_text("1. building (6) → high_vegetation (5)")
        press(page, "Undo")
        told(page, "saved again")
        np.testing.assert_array_equal(codes(), both)
        press(page, "Undo")
        told(page, "taken back")
        assert set(codes()) == {2, 4, 6}
        press(page, "Redo")
        told(page, "saved again")
        np.testing.assert_array_equal(codes(), both)


def test_a_save_counts_only_the_points_that_change(page, tmp_path):
    with reviewing(page, tmp_path):
        page.keyboard.press("o")
        page.keyboard.press("2")
        click(page, (40, 15), (50, 15), (50, 25), (40, 25))
        page.keyboard.press("Enter")
        told(page, f"Saved. {(THINGS == ALONE).sum()} points changed")


def test_a_section_fits_its_bulk_and_steps_by_key(page, tmp_path):
    xyz = CLOUD.xyz.copy()
    xyz[np.hypot(*(XYZ[:, :2] - [35, 20]).T).argmin(), 2] += 500
    with reviewing(page, tmp_path, PointCloud(xyz, CLOUD.fields)):
        cut_section(page)
        before = section(page)
        assert before["scale"] * before["width"] < 70
        expect(page.locator("#section output")).to_have_text("Above or below this view: 1 point.")
        assert share_of(picture(page, "section"), BUILDING) > 0.002
        for _ in range(4):
            page.keyboard.press("ArrowUp")
        moved = np.subtract(section(page)["target"], before["target"])
        np.testing.assert_allclose(moved[:2], [0, 8], atol=0.01)
        assert share_of(picture(page, "section"), BUILDING) == 0


def test_coordinates_and_lengths_are_in_the_units_of_the_file(page, tmp_path):
    with reviewing(page, tmp_path, PointCloud(CLOUD.xyz / 0.3048, CLOUD.fields), units="ft"):
        click(page, (30, 10))
        expect(output := page.locator("#view output")).to_contain_text(" ft")
        told_of = np.array(re.findall(r"\d+\.\d+", output.inner_text()), float)
        np.testing.assert_allclose(told_of * 0.3048 - ORIGIN, [30, 10, 3], atol=0.5)
        assert np.abs(CLOUD.xyz / 0.3048 - told_of).max(axis=1).min() < 0.011
        page.keyboard.press("r")
        click(page, (10, 5), (50, 5))
        told(page, "ft apart")
        lengths = np.array(re.findall(r"\d+\.\d+", page.locator("#message").inner_text()), float)
        np.testing.assert_allclose(lengths * 0.3048, [40.2, 40, 4], atol=0.7)
        page.get_by_label("Colour by").select_option("height")
        expect(page.locator("#legend")).to_contain_text(re.compile(r"^328\.\d+ ft"))


def test_the_key_of_true_classes_counts_the_reference(page, tmp_path):
    write(tmp_path / "b.laz", with_fields(CLOUD, classification=np.uint8([2, 6, 5, 5])[THINGS]))
    with reviewing(page, tmp_path, reference=tmp_path / "b.laz", colour="true class"):
        for name, count in (("high_vegetation", THINGS > HOUSE), ("building", THINGS == HOUSE)):
            expect(page.locator("#legend")).to_contain_text(f"{name}{count.sum():,} (")


def test_the_points_come_back_after_the_graphics_context_is_lost(page, tmp_path):
    with reviewing(page, tmp_path):
        page.evaluate("""async () => {
            const canvas = document.querySelector("#view canvas");
            const loss = canvas.getContext("webgl2").getExtension("WEBGL_lose_context");
            const told = name => new Promise(done => canvas.addEventListener(name, done));
            await Promise.all([told("webglcontextlost"), loss.loseContext()]);
            setTimeout(() => loss.restoreContext());
            await told("webglcontextrestored");
        }""")
        await_scene(page, [GROUND, BUILDING])


@pytest.mark.slow
def test_a_delivery_opens_with_its_layers_and_its_doubts(page, tmp_path):
    write(tmp_path / "a.laz", site((2, 6, 5, 6))[0])
    pointmill.deliver(tmp_path / "a.laz", tmp_path / "out", model="none")
    with viewing(tmp_path / "out") as viewer:
        page.goto(viewer.address)
        await_scene(page, [GROUND, BUILDING])
        page.get_by_label("footprints").click()
        await_scene(page, [distinct_colour(0)], least=0.0002)
        page.get_by_label("Raster").select_option("chm")
        await_scene(page, [(68, 1, 84)], [GROUND], least=0.1)
        x, y = np.int64(pixel(page, TOPS[TOUCHING]))
        assert picture(page)[y, x, 1] > 150  # a tree is high on the ramp
        press(page, "Next")
        expect(page.locator("#proposal")).to_contain_text("building (6) → high_vegetation (5)")


def test_quick_corrections_and_codes_of_two_digits_are_all_saved(page, tmp_path):
    with reviewing(page, tmp_path) as codes:
        places = [pixel(page, TOPS[thing]) for thing in (ALONE, HOUSE)]
        for place, code in zip(places, ("5", "17"), strict=True):
            page.mouse.click(*place)
            page.keyboard.type(code, delay=200)
        expect(page.locator("#saved")).to_have_text("2 in fixes.gpkg")
        assert [np.median(codes()[thing == THINGS]) for thing in (ALONE, HOUSE)] == [5, 17]
