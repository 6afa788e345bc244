import hashlib
import json
import shutil

import laspy
import numpy as np
import pytest
import shapely
import yaml

import pointmill
from pointmill import PointmillError, Predictor, read
from pointmill.collection.block import Area
from pointmill.formats import write
from pointmill.formats.las.laz import Compression
from pointmill.segmentation.inference import TiledInference
from tests.clouds import write_fixes
from tests.processes import started, wait_for
from tests.site import ORIGIN, read_layer, read_raster

RASTERS = "dtm", "dsm", "chm", "hillshade"
LAYERS = {"footprints": "footprints", "crowns": "trees", "tops": "trees", "issues": "issues"}
FIXED = {"engine": "onnxruntime", "crs": 2154}


def cut(las, folder, side, buffer=0):
    folder.mkdir(parents=True)
    xy = las.xyz[:, :2] - las.header.mins[:2]
    size = (xy.max(axis=0) + 0.1) / side
    for place in np.ndindex(side, side):
        inside = (xy >= size * place - buffer) & (xy < size * place + size + buffer)
        las[inside.all(axis=1)].write(folder / f"{place[0]}{place[1]}.laz")
    return folder


def assert_same_products(first, second):
    for name in RASTERS:
        np.testing.assert_array_equal(
            *(read_raster(own / f"{name}.vrt")[0] for own in (first, second))
        )
    for layer, name in LAYERS.items():
        (ours, fields), (theirs, others) = (
            read_layer(own / f"{name}.gpkg", layer) for own in (first, second)
        )
        assert shapely.to_wkt(ours, 3).tolist() == shapely.to_wkt(theirs, 3).tolist()
        np.testing.assert_equal(fields | {"files": None}, others | {"files": None})


@pytest.fixture(scope="module")
def village(shared):
    las = laspy.read(shared / "data/aerial/test/0563_6449_village.laz")
    return las[(np.abs(las.xyz[:, :2] - las.xyz[:, :2].mean(axis=0)) < 60).all(axis=1)]


@pytest.fixture(scope="module")
def raw(village, tmp_path_factory):
    las = village[np.arange(len(village))]
    las.classification[:] = 1
    return cut(las, tmp_path_factory.mktemp("raw") / "tiles", 2)


@pytest.fixture(scope="module")
def delivered(raw):
    out = raw.with_name("out")
    assert not pointmill.deliver(raw, out, **FIXED).failed
    return out


def test_the_manifest_has_every_file(delivered):
    listed = json.loads((delivered / "manifest.json").read_text())["files"]
    names = (
        path.relative_to(delivered).as_posix() for path in delivered.rglob("*") if path.is_file()
    )
    there = {name for name in names if ".pointmill" not in name} - {"manifest.json"}
    assert {file["path"] for file in listed} == there
    assert there > {"index.vpc", "job.yaml", "check.html", "points/01.laz", "hillshade/11.tif"}
    for file in listed:
        content = (delivered / file["path"]).read_bytes()
        assert (file["size"], file["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())


def test_the_index_lists_the_points(delivered, village):
    items = json.loads((delivered / "index.vpc").read_text())["features"]
    assert sum(item["properties"]["pc:count"] for item in items) == len(village)
    for item in items:
        xyz = read(delivered / item["assets"]["data"]["href"]).xyz
        np.testing.assert_allclose(item["properties"]["proj:bbox"], [*xyz.min(0), *xyz.max(0)])
        assert -5 < item["bbox"][0] < 9 < 42 < item["bbox"][1] < 51  # in France


def test_the_single_commands_give_the_same(delivered, raw, tmp_path):
    Predictor("aerial", **FIXED).predict_files(raw, points := tmp_path / "points")
    for path in points.glob("*.laz"):
        assert path.read_bytes() == (delivered / "points" / path.name).read_bytes()
    pointmill.raster(points, tmp_path, product=RASTERS)
    pointmill.footprints(points, tmp_path / "footprints.gpkg")
    pointmill.trees(points, tmp_path / "trees.gpkg")
    pointmill.qa(points, tmp_path / "check.html", issues=tmp_path / "issues.gpkg")
    assert_same_products(delivered, tmp_path)


@pytest.mark.slow
def test_workers_give_the_same(delivered, raw, tmp_path):
    from tests.segmentation.batch.test_cluster import dask_in_this_process

    with dask_in_this_process(2) as client:
        for name, where in {"dask": client.scheduler.address, "local": "local"}.items():
            assert not pointmill.deliver(raw, tmp_path / name, scheduler=where, **FIXED).failed
            assert_same_products(delivered, tmp_path / name)


def test_the_cut_of_a_survey_changes_no_product(village, tmp_path):
    for name, tiling in {"whole": (1,), "cut": (8,), "buffered": (3, 12)}.items():
        tiles = cut(village, tmp_path / f"{name} in", *tiling)
        order = {"model": "none", "product": [*RASTERS, "footprints", "trees", "qa"]}
        assert pointmill.deliver(tiles, tmp_path / name, **order).figures["points"] == len(village)
        assert_same_products(tmp_path / "whole", tmp_path / name)


def test_a_job_repeats_a_delivery_and_options_win(delivered, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed, _ = cli("deliver", "--job", delivered / "job.yaml", "--json")
    assert (status, {file["status"] for file in json.loads(printed)["files"]}) == (0, {"skipped"})
    (tmp_path / "job").mkdir()
    text = f"inputs: '{delivered}/points'\nout: a\nmodel: none\nproduct: dtm, chm\nresolution: 4\n"
    (tmp_path / "job/a.yaml").write_text(f"{text}chm:\n  resolution: 2\ntrees:\n")
    for options, sizes in [((), [4, 2]), (("--resolution", 3), [3, 3])]:
        assert cli("deliver", "--job", "job/a.yaml", *options)[0] == 0
        x = (read_raster(f"job/a/{name}.vrt")[1] for name in ("dtm", "chm"))
        assert [own[0, 1] - own[0, 0] for own in x] == sizes
    assert yaml.safe_load((tmp_path / "job/a/job.yaml").read_text())["product"] == ["dtm", "chm"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "model: none\ntrees:\n  min-heigth: 2\n",
            r"line 3: Unknown key 'trees.min_heigth'. Did you",
        ),
        ("\n\nproducts: dtm\n", r"line 3: Unknown key 'products'. Did you mean product\?"),
        ("footprints: {min_area: -1}\n", "line 1: footprints.min_area=-1"),
        ("product: dtm,roads\n", "line 1: .*Unknown product"),
        ("dsm: {resolution: 3 ells}\n", "line 1: .*Cannot make cells of '3 ells'"),
        ("qa: {checkpoints: nowhere.csv}\n", "nowhere.csv"),
        ("model: none\nheight: true\n", "--height needs a model"),
        ("- dtm\n", "this is no job"),
    ],
)
def test_a_wrong_job_is_refused_before_any_work(text, cause, raw, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(PointmillError, match=cause):
        pointmill.deliver(raw, tmp_path / "out", job=tmp_path / "a.yaml")
    assert not (tmp_path / "out").exists()


def test_a_disk_that_is_too_small_is_refused_before_any_work(raw, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(PointmillError, match="This delivery needs about"):
        pointmill.deliver(raw, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_bad_tile_fails_alone_and_an_edited_result_stops_everything(raw, tmp_path):
    tiles, out = shutil.copytree(raw, tmp_path / "in"), tmp_path / "out"
    content = bytearray((tiles / "00.laz").read_bytes())
    (tiles / "00.laz").write_bytes(content[: len(content) // 2])
    report = pointmill.deliver(tiles, out, product="points,dtm")
    assert [file.input.name for file in report.failed] == ["00.laz"]
    assert json.loads((out / "manifest.json").read_text())["failed"] == ["00.laz"]
    assert len(list(out.glob("dtm/*"))) == 3
    (out / "points/01.laz").write_text("edited")
    with pytest.raises(PointmillError, match="--overwrite"):
        pointmill.deliver(tiles, out, product="points,dtm")
    assert len(list(out.glob("dtm/*"))) == 3


def test_a_correction_redoes_only_its_file_and_classifies_none_again(raw, tmp_path, monkeypatch):
    pointmill.deliver(raw, out := tmp_path / "out", **FIXED)
    shapes = shapely.transform(read_layer(out / "footprints.gpkg")[0], lambda xy: xy + ORIGIN)
    header = laspy.read(raw / "00.laz").header
    house = next(
        own
        for own in shapes
        if own.buffer(3).within(shapely.box(*header.mins[:2], *header.maxs[:2]))
    )
    fixes = write_fixes(tmp_path / "fixes.geojson", (house.buffer(2), {"class": 1, "from": 6}))
    classify = TiledInference._classify_tile

    def only_for_the_check(self, *arguments):
        assert not self.options.is_checked  # as the check's second opinion is not
        return classify(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TiledInference, "_classify_tile", only_for_the_check)
        before = {path: path.stat().st_mtime_ns for path in out.glob("points/*.laz")}
        report = pointmill.deliver(job=out / "job.yaml", fixes=fixes)
    assert [path.name for path in before if path.stat().st_mtime_ns != before[path]] == ["00.laz"]
    assert report.figures["buildings"] == len(shapes) - 1
    pointmill.deliver(job=out / "job.yaml", out=tmp_path / "fresh")
    assert_same_products(out, tmp_path / "fresh")


def test_an_object_has_one_id_in_the_points_and_the_layers(raw, tmp_path):
    pointmill.deliver(
        raw, tmp_path, product="points,trees,footprints", instances="vegetation,building"
    )
    clouds = [read(path) for path in tmp_path.glob("points/*.laz")]
    xy = np.concatenate([cloud.xyz[:, :2] for cloud in clouds]) - ORIGIN
    ids, codes = (
        np.concatenate([c.fields[n] for c in clouds]) for n in ("instance_id", "classification")
    )
    for name, layer, code in [("trees", "crowns", 5), ("footprints", "footprints", 6)]:
        shapes, fields = read_layer(tmp_path / f"{name}.gpkg", layer)
        inside = (ids[codes == code][shapely.contains_xy(own, xy[codes == code])] for own in shapes)
        commonest = np.array([np.bincount(own, minlength=1).argmax() for own in inside])
        assert np.mean(commonest == fields["id"]) > 0.9
        assert len(set(fields["id"])) == len(shapes) > 5


@pytest.mark.slow
def test_a_killed_delivery_goes_on(delivered, raw, tmp_path):
    options = [f"--{name}={value}" for name, value in FIXED.items()]
    with started("-m", "pointmill", "deliver", raw, "--out", tmp_path, *options) as process:
        wait_for(lambda: list(tmp_path.glob("points/.pointmill/*.json")))
        process.kill()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("points/.pointmill/*.json")}
    assert not pointmill.deliver(raw, tmp_path, **FIXED).failed
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert_same_products(delivered, tmp_path)
    assert not list(tmp_path.rglob("*.points"))


def test_each_file_is_decoded_once(raw, tmp_path, monkeypatch):
    decode, passes = Compression.decode, []
    monkeypatch.setattr(Compression, "decode", lambda *given: passes.append(1) or decode(*given))
    assert not pointmill.deliver(raw, tmp_path, height=True, **FIXED).failed
    assert len(passes) == 4


def test_a_job_loses_no_setting_and_a_typed_one_is_not_replaced(delivered, tmp_path):
    order = {"model": "none", "product": "dtm,trees", "resolution": 4, "trees": {"min_height": 10}}
    first = pointmill.deliver(delivered / "points", tmp_path, **order).figures
    pointmill.deliver(job=(job := tmp_path / "job.yaml"), product="density")
    assert pointmill.deliver(job=job, product="dsm,trees").figures == first
    job.write_text(text := job.read_text() + "# for the client\n")
    report = pointmill.deliver(job=job, resolution=2)
    assert (job.read_text(), report.figures["resolution"]) == (text, 2)
    assert any("left as you wrote it" in said for said in report.warnings)


@pytest.mark.parametrize("resolution", [1, 0.5])
def test_heights_and_products_share_one_terrain(resolution, raw, tmp_path, monkeypatch):
    boxes, triangulated = [], Area.triangulated
    monkeypatch.setattr(
        Area,
        "triangulated",
        lambda area, box, *more: boxes.append(box.tobytes()) or triangulated(area, box, *more),
    )
    options = FIXED | {"product": "points,dtm,trees,qa", "resolution": resolution}
    pointmill.deliver(raw, tmp_path / "heights", height=True, **options)
    assert len(boxes) == len(set(boxes)) > 0
    pointmill.deliver(raw, tmp_path / "plain", **options)
    rasters = (read_raster(tmp_path / name / "dtm.vrt")[0] for name in ("heights", "plain"))
    np.testing.assert_array_equal(*rasters)


def test_a_correction_leaves_the_heights_of_far_files_alone(raw, tmp_path):
    las, tiles = laspy.read(raw / "00.laz"), tmp_path / "tiles"
    tiles.mkdir()
    las.write(tiles / "near.laz")
    x, y = las.xyz[:, :2].mean(axis=0)
    las.x = las.x + 2000
    las.write(tiles / "far.laz")
    options = FIXED | {"product": "points", "height": True}
    pointmill.deliver(tiles, tmp_path / "out", **options)
    fixes = write_fixes(tmp_path / "fixes.geojson", (shapely.Point(x, y).buffer(5), {"class": 1}))
    report = pointmill.deliver(tiles, tmp_path / "out", fixes=fixes, **options)
    statuses = {file.input.name: file.status for file in report.files}
    assert statuses == {"near.laz": "done", "far.laz": "skipped"}


@pytest.mark.parametrize("layer", [4, 5])
def test_a_correction_of_one_layer_of_vegetation_moves_the_terrain(layer, raw, tmp_path):
    options = FIXED | {"product": "points", "height": True, "split_vegetation": True}
    pointmill.deliver(raw / "00.laz", tmp_path / "before", **options)
    before = laspy.read(tmp_path / "before/points/00.laz")
    everywhere = shapely.box(*before.header.mins[:2] - 1, *before.header.maxs[:2] + 1)
    fixes = write_fixes(tmp_path / "a.geojson", (everywhere, {"class": 2, "from_class": layer}))
    pointmill.deliver(raw / "00.laz", tmp_path / "after", fixes=fixes, **options)
    after = laspy.read(tmp_path / "after/points/00.laz")
    is_ground = np.array(after.classification) == 2
    np.testing.assert_array_equal(is_ground, np.isin(before.classification, [2, layer]))
    assert np.abs(after.height_above_ground[is_ground]).max() < 1e-3


@pytest.mark.parametrize(("product", "gap"), [("points", 60), ("points,trees", 2000)])
def test_no_id_repeats_across_a_gap(product, gap, raw, tmp_path):
    las, tiles = laspy.read(raw / "00.laz"), tmp_path / "tiles"
    tiles.mkdir()
    las.write(tiles / "a.laz")
    las.x = las.x + np.ptp(las.x) + gap
    las.write(tiles / "b.laz")
    pointmill.deliver(tiles, tmp_path / "out", product=product, instances="vegetation", **FIXED)
    first, second = ({*laspy.read(p).instance_id} for p in tmp_path.glob("out/points/*.laz"))
    assert first & second == {0}


def test_a_tile_without_ground_takes_its_heights_from_across_a_river(tmp_path):
    rng = np.random.default_rng(0)
    for name, left, z, code in [("west", 0, 100, 2), ("deck", 90, 108, 17), ("east", 180, 100, 2)]:
        xyz = rng.uniform([left, 0, z], [left + 50, 50, z], (5000, 3))
        cloud = pointmill.PointCloud(xyz, {"classification": np.full(5000, code, np.uint8)})
        write(tmp_path / f"{name}.laz", cloud)
    predictor = Predictor("aerial", height=True, keep="2,17", units="m", engine="onnxruntime")
    predictor.predict_files(tmp_path, tmp_path / "out")
    heights = laspy.read(tmp_path / "out/deck.laz").height_above_ground
    np.testing.assert_allclose(heights, 8, atol=0.01)


@pytest.mark.parametrize("product", ["points,footprints", "footprints"])
def test_corrections_apply_to_the_files_own_classes(whole, tmp_path, product):
    cloud, out = pointmill.read(whole), tmp_path / "out"
    codes, everywhere = cloud.fields["classification"], shapely.multipoints(cloud.xyz[::9]).envelope
    counts = []
    for code in (5, 6):
        fixes = write_fixes(tmp_path / "a.geojson", (everywhere, {"class": code, "from_class": 6}))
        report = pointmill.deliver(whole, out, model="none", fixes=fixes, product=product)
        counts.append(report.figures["buildings"])
        result = pointmill.read(next(out.glob("**/points/*.laz"))).fields["classification"]
        np.testing.assert_array_equal(result, np.where(codes == 6, code, codes))
    assert counts[0] == 0 < counts[1]
