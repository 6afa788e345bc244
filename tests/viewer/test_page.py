import re
import signal
from contextlib import closing

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

import pointmill
from pointmill import PointCloud
from pointmill.formats import write
from pointmill.formats.fixes import Fixes
from pointmill.visualization.colours import WRONG, distinct_colour
from tests.browser import open_page, share_of
from tests.clouds import with_fields
from tests.gis import held, write_old_las
from tests.processes import started
from tests.viewer.pages import (
    BLUE,
    BUILDING,
    GROUND,
    ORIGIN,
    await_scene,
    click_at,
    field,
    picture,
    press,
    saved_in,
    settled,
    told,
    viewing,
)


@pytest.fixture(scope="module")
def page():
    with open_page(900, 600) as own:
        yield own


@pytest.mark.slow
def test_classes_colours_and_differences(page, tmp_path):
    cloud, name = field(ORIGIN), "<b onclick=x>\x1b[2J\na.laz"
    is_water = cloud.xyz[:, 1] < ORIGIN[1] + 6
    other = np.where(is_water, 9, cloud.fields["classification"])
    write(tmp_path / name, cloud)
    write(tmp_path / "b.laz", with_fields(cloud, classification=other.astype(np.uint8)))
    arguments = "view", name, "--reference", "b.laz", "--port", 0
    with started("-m", "pointmill", *arguments, cwd=tmp_path) as viewer:
        shown, address = re.match(r"Showing (.*) at (\S+)", viewer.stdout.readline()).groups()
        assert shown == r"<b onclick=x>\x1b[2J\na.laz"
        sockets = psutil.Process(viewer.pid).net_connections()
        assert [socket.laddr.ip for socket in sockets] == ["127.0.0.1"]
        page.goto(address)
        await_scene(page, [WRONG], [BUILDING])
        assert page.title() == f"{shown} - pointmill"
        assert page.get_by_role("heading", name=shown).is_visible()
        edges = np.ones(picture(page).shape[:2], bool)
        edges[4:-4, 4:-4] = False
        assert share_of(picture(page)[edges], WRONG) == 0  # all in view

        flooded_roof = (is_water & (cloud.fields["classification"] == 6)).sum()
        press(page, f"water → building {flooded_roof}")
        expect(page.locator("#count")).to_have_text(f"6,000 points. In view: all {flooded_roof}.")
        press(page, "water → building")
        press(page, "From above")
        expect(page.locator("#count")).to_contain_text("all")
        click_at(page, (0.3, 0.8))
        expect(page.locator("#view output")).to_contain_text("building (6), true class water (9)")

        page.get_by_label("Colour by").select_option("class")
        await_scene(page, [GROUND, BUILDING], [WRONG])
        assert "different" not in page.locator("#legend").inner_text()
        page.get_by_label("building (6)").first.click()
        await_scene(page, [GROUND], [BUILDING])
        page.get_by_label("Colour by").select_option("rgb")
        await_scene(page, [BLUE], [GROUND])
        with closing(page.context.new_page()) as tab:
            tab.goto(address)
            await_scene(tab, [WRONG], [BLUE])
        await_scene(page, [BLUE], [WRONG])
        viewer.send_signal(signal.SIGINT)
        assert viewer.wait(30) == 0


def test_a_folder_shows_every_point_where_the_user_zooms_in(page, tmp_path):
    for number in range(3):
        write(tmp_path / f"{number}.laz", field(ORIGIN + np.array([20 * number, 0, 0])))
    with viewing(tmp_path, points=2000) as viewer:
        page.goto(viewer.address)
        expect(page.locator("#count")).to_contain_text("18,000 points. In view: 2,000 of about 18")
        settled(page).hover()
        page.mouse.wheel(0, -900)
        expect(page.locator("#count")).to_contain_text(re.compile(r"all [\d,]{3,}"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "unit", "metres"), [("a.gpkg", "m", 1), ("a.json", "ft", 0.3048)])
def test_an_outline_is_saved_at_once_and_can_be_undone(page, tmp_path, name, unit, metres):
    cloud, fixes = field(ORIGIN), tmp_path / name.replace("json", "geojson")
    write(tmp_path / "a.laz", PointCloud(cloud.xyz / metres, cloud.fields))
    stored, before = pointmill.read(tmp_path / "a.laz"), (tmp_path / "a.laz").read_bytes()

    def changed():
        codes = stored.fields["classification"]
        return cloud.xyz[Fixes.read(fixes).apply(cloud.xyz / metres, codes)[0] != codes] - ORIGIN

    with viewing(tmp_path / "a.laz", fixes=fixes, units=unit) as viewer:
        page.goto(viewer.address)
        settled(page)
        page.get_by_label("Change").select_option("6")
        expect(page.get_by_label("Into")).to_have_value("2")
        press(page, "Outline")
        click_at(page, (0.01, 0.01), (0.7, 0.01), (0.7, 0.5), (0.01, 0.5), (0.01, 0.01))
        expect(page.locator("#message")).to_contain_text("Saved.")
        northern_roof = changed()
        assert f"{len(northern_roof):,} points" in page.locator("#message").inner_text()
        assert len(northern_roof) == pytest.approx(1200, rel=0.15)
        assert northern_roof[:, 1].min() > 8

        press(page, "Outline")
        click_at(page, (0.7, 0.7), (0.8, 0.7), (0.8, 0.8))
        page.keyboard.press("Enter")
        expect(page.locator("#message")).to_contain_text("holds no point of the class to change")

        press(page, "Section")
        click_at(page, (0.02, 0.7), (0.98, 0.7))
        box = settled(page, "section").bounding_box()
        page.get_by_label("Change").select_option("")
        page.get_by_label("Into").select_option("")
        press(page, "Outline")
        page.mouse.move(5, box["y"] + 5)
        page.mouse.down()
        page.mouse.move(box["width"] - 5, box["y"] + box["height"] / 2, steps=3)
        page.mouse.up()
        expect(page.locator("#message")).to_contain_text("changed to class_64 (64)")
        upper = Fixes.read(fixes).polygons[-1]
        assert upper.z_min * metres == pytest.approx(101, abs=0.1)
        assert (changed()[:, 2] == 2).all()
        assert len(changed()) > len(northern_roof) + 100

        page.reload()
        expect(page.locator("#saved")).to_have_text(f"2 in {fixes.name}")
        press(page, "Undo")
        expect(page.locator("#saved")).to_have_text(f"1 in {fixes.name}")
        np.testing.assert_array_equal(changed(), northern_roof)
    assert (tmp_path / "a.laz").read_bytes() == before


WHOLE = (0.01, 0.01), (0.99, 0.01), (0.99, 0.99), (0.01, 0.99)


@pytest.fixture
def editing(page, tmp_path):
    """The page of a file of point format 1, whose reference has water in the south."""
    cloud, fixes = field(ORIGIN), tmp_path / "fixes.gpkg"
    codes = cloud.fields["classification"]
    write_old_las(tmp_path / "a.las", cloud.xyz, codes)
    write_old_las(
        tmp_path / "b.las", cloud.xyz, np.where(cloud.xyz[:, 1] < ORIGIN[1] + 6, 9, codes)
    )
    with viewing(tmp_path / "a.las", fixes=fixes, reference=tmp_path / "b.las") as viewer:
        page.goto(viewer.address)
        settled(page)
        yield fixes
        page.goto("about:blank")


def outline(page, change, into, then=lambda: None):
    page.get_by_label("Change").select_option(change)
    page.get_by_label("Into").select_option(into)
    press(page, "Outline")
    then()
    click_at(page, *WHOLE)
    page.keyboard.press("Enter")


def test_an_undo_that_failed_is_the_next_to_be_tried(page, editing, monkeypatch):
    monkeypatch.setattr("pointmill.formats.layers.database._LOCK_WAIT", 0.3)
    for change in ("6", "2"):
        outline(page, change, "9")
        told(page, "Saved.")
    with held(editing, "BEGIN IMMEDIATE"):
        press(page, "Undo")
        page.keyboard.press("Control+z")
        told(page, "locked")
    press(page, "Undo")
    told(page, "is taken back")
    assert saved_in(editing) == [(6, 9)]


def test_ctrl_z_takes_back_corners_while_drawing_and_no_correction(page, editing):
    outline(page, "6", "9")
    told(page, "Saved.")
    page.get_by_label("Change").select_option("2")
    press(page, "Outline")
    click_at(page, (0.5, 0.5))
    for _ in range(3):
        page.keyboard.press("Control+z")
    click_at(page, *WHOLE)
    page.keyboard.press("Control+z")
    page.keyboard.press("Enter")
    told(page, "Saved.")
    assert saved_in(editing) == [(6, 9), (2, 9)]
    assert len(Fixes.read(editing).polygons[1].shape.exterior.coords) == 3 + 1


def test_a_hidden_class_is_never_changed(page, editing):
    page.locator("#classes").get_by_label("building (6)").click()
    outline(page, "6", "9")
    told(page, "are hidden")
    assert saved_in(editing) == []
    page.get_by_label("Change").select_option("")
    page.keyboard.press("Enter")
    told(page, "Saved.")
    assert saved_in(editing) == [(2, 9)]


@pytest.mark.parametrize("control", ["#only", "#changes button"])
def test_points_that_a_filter_of_differences_hides_are_never_changed(page, editing, control):
    outline(page, "", "9", then=page.locator(control).first.click)
    told(page, "that the filter of differences hides")
    assert saved_in(editing) == []
    press(page, "Outline")
    page.locator(control).first.click()
    click_at(page, (0.01, 0.8), (0.99, 0.8), *WHOLE[2:])
    page.keyboard.press("Enter")
    told(page, "Saved.")
    assert saved_in(editing) == ([(2, 9), (6, 9)] if control == "#only" else [(2, 9)])


def test_a_box_that_is_dragged_out_of_a_section_ends_at_its_edge(page, editing):
    press(page, "Section")
    click_at(page, (0.4, 0.5), (0.6, 0.5))
    box = settled(page, "section").bounding_box()
    for end in (box["width"], box["width"] + 200):
        press(page, "Outline")
        page.mouse.move(5, box["y"] + 2)
        page.mouse.down()
        page.mouse.move(end, box["y"] + box["height"] - 2, steps=3)
        page.mouse.up()
        told(page, "Saved.")
    first, second = Fixes.read(editing).polygons
    assert first == second


def test_a_code_that_the_file_cannot_hold_is_refused(page, editing):
    outline(page, "6", "")
    told(page, "holds codes up to 31")
    assert saved_in(editing) == []
    page.get_by_label("Code", exact=True).fill("20")
    page.keyboard.press("Enter")
    told(page, "Saved.")
    assert saved_in(editing) == [(6, 20)]


def test_the_tools_keep_their_state_across_a_reload(page, editing):
    page.get_by_label("Colour by").select_option("class")
    page.locator("#classes").get_by_label("ground (2)").click()
    page.get_by_label("Change").select_option("6")
    page.get_by_label("Into").select_option("")
    page.get_by_label("Code", exact=True).fill("20")
    settled(page).hover()
    page.mouse.wheel(0, 100)
    press(page, "Outline")
    click_at(page, *WHOLE[:2])
    page.reload()
    await_scene(page, [BUILDING], [GROUND, WRONG])
    click_at(page, *WHOLE[2:])
    page.keyboard.press("Enter")
    told(page, "Saved.")
    assert saved_in(editing) == [(6, 20)]
    shape = Fixes.read(editing).polygons[0].shape
    assert shape.area == pytest.approx(shape.envelope.area)  # so the view has not moved


def test_a_class_that_is_gone_is_not_replaced_by_every_class(page, editing):
    page.get_by_label("Into").select_option("")
    page.get_by_label("Code", exact=True).fill("20")
    outline(page, "6", "")
    told(page, "Saved.")
    page.get_by_label("Change").select_option("20")
    press(page, "Undo")
    told(page, "is taken back")
    page.reload()
    settled(page)
    press(page, "Outline")
    click_at(page, *WHOLE)
    page.keyboard.press("Enter")
    told(page, "Choose a class under Change")
    assert saved_in(editing) == []


def test_the_doubts_of_the_check_are_stepped_through(page, tmp_path):
    cloud = field(ORIGIN)
    cloud.xyz[np.linalg.norm(cloud.xyz - ORIGIN - [14, 10, 0], axis=1).argmin(), 2] += 9
    write(tmp_path / "a.laz", cloud)
    with viewing(tmp_path / "a.laz") as viewer:
        page.goto(viewer.address)
        settled(page)
        press(page, "Next")
        expect(page.locator("#doubt")).to_contain_text(re.compile(r"1 of \d+: .*9"))
        assert share_of(picture(page, "section"), GROUND) > 0


def test_true_and_found_boxes(page, tmp_path, monkeypatch):
    write(tmp_path / "scan.pcd", field([0, 0, 0]))
    (tmp_path / "scan.csv").write_text("13,6,1,4,4,2,0,Car\n")
    (tmp_path / "found.txt").write_text("13 12 1 4 4 2 0.5 Voiture 0.7\n")
    with viewing(tmp_path / "scan.pcd", boxes=tmp_path / "found.txt", colour="rgb") as viewer:
        monkeypatch.setattr("webbrowser.open", page.goto)
        viewer.open_in_browser()
        car, voiture = distinct_colour(0), distinct_colour(1)
        await_scene(page, [car, voiture], least=0.0005)
        page.get_by_label("Voiture: 1").click()
        await_scene(page, [car], [voiture], least=0.0005)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.laz"], "no such file"),
        (["a.laz", "--colour", "confidence"], "Use: class, height, rgb"),
        (["a.laz", "--reference", "fewer.laz"], "it has 10 points"),
        (["a.laz", "--reference", "moved.laz"], "its points are not those of a.laz"),
        (["a.laz", "--reference", "bare.ply"], "it has no classes to compare"),
        (["a.laz", "--boxes", "kitti.txt"], "Give --calib"),
        (["a.laz", "fewer.laz", "--reference", "moved.laz"], "has no reference for"),
        (["a.laz", "--fixes", "fixes.shp"], ".gpkg"),
        (["empty.laz"], "no points to show"),
    ],
)
def test_bad_input_is_refused_before_anything_is_served(
    cli, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pointmill.viewer.server.Viewer", None)
    cloud = field([0, 0, 0])
    shifted = PointCloud(cloud.xyz + 0.1, cloud.fields)
    files = {"a.laz": cloud, "fewer.laz": cloud[:10], "moved.laz": shifted}
    for name, own in (files | {"bare.ply": PointCloud(cloud.xyz), "empty.laz": cloud[:0]}).items():
        write(tmp_path / name, own)
    (tmp_path / "kitti.txt").write_text("Car" + " 1" * 14)
    status, _, said = cli("view", *arguments)
    assert (status, message in said) == (2, True), said
