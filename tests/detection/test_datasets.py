import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from pointmill import PointmillError
from pointmill.boxes import wrap_angle
from pointmill.datasets.entries import dataset_at
from pointmill.detection.datasets.box_folder import BoxFolder
from pointmill.detection.datasets.kitti import KITTI
from pointmill.detection.datasets.nuscenes import NuScenes
from pointmill.formats.boxes.plain import read_boxes
from pointmill.geometry.overlap import box_of_points, paired_iou

ROWS = [[10.5, -2, -0.9, 4.2, 1.8, 1.5, 0.25], [20, 3.5, -0.8, 0.7, 0.6, 1.7, -3]]
CLEAN = "10.5 -2 -0.9 4.2 1.8 1.5 0.25 Car\n20 3.5 -0.8 0.7 0.6 1.7 -3 Fußgänger\n"


def of(kind, root, split="val", **options):
    return kind({"data": {"path": str(root)}, "dataset": {"options": options}}, split)


def test_the_layout_says_which_dataset_it_is(shared, drives, small_survey, tmp_path):
    names = {"kitti": "KITTI", "kitti/training": "KITTI", "nuscenes": "NuScenes"}
    names |= {"semantickitti": "SemanticKITTI", "aerial": "Folder", "formats": "Folder"}
    assert {folder: dataset_at(shared / "data" / folder) for folder in names} == names
    assert dataset_at(drives) == dataset_at(drives / "val") == "BoxFolder"
    shutil.copytree(small_survey, tmp_path, dirs_exist_ok=True)
    (tmp_path / "train/a.json").write_text('{"flown": 2024}')
    (tmp_path / "train/b.txt").write_text("Flown in May\n")
    assert dataset_at(tmp_path) == "Folder"


def test_kittis_boxes_hold_their_points_and_go_back_to_their_labels(kitti):
    train = of(KITTI, kitti, "train")
    assert (len(train), len(of(KITTI, kitti))) == (98, 65)
    assert (box_of_points(train[0].cloud().xyz, train[0].boxes.values) == 0).sum() == pytest.approx(
        376, abs=8
    )
    frame = train[train.names.index("000010")]
    true, back = (
        frame.objects.rows[frame.objects.names != "DontCare"],
        frame.camera.objects(frame.boxes),
    )
    assert_allclose(back.rows[:, 7:14], true[:, 7:14], atol=1e-3)
    cars = (true[:, 0] == 0) & (back.names == "Car")
    assert_allclose(back.outlines[cars], true[cars, 3:7], atol=3)
    assert_allclose(wrap_angle(back.rows[cars, 2] - true[cars, 2]), 0, atol=0.05)


def test_a_full_scan_is_cut_to_the_image(few_kitti):
    reduced = of(KITTI, few_kitti)[0].cloud()
    scans = (few_kitti / "training/velodyne_reduced").rename(few_kitti / "training/velodyne")
    rows = np.fromfile(scans / "000001.bin", "f").reshape(-1, 4)
    np.vstack([rows, rows * np.float32([-1, 1, 1, 1])]).tofile(scans / "000001.bin")
    assert len(of(KITTI, few_kitti)[0].cloud()) == len(reduced) > 0.99 * len(rows)
    (few_kitti / "training/image_2").mkdir()
    Image.new("L", (600, 375)).save(few_kitti / "training/image_2/000001.png")
    assert len(of(KITTI, few_kitti)[0].cloud()) < 0.6 * len(rows)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("label_2", "Car 0.00", "Car", "000001.txt, line 2: it has 14 values"),
        ("label_2", "Car 0.00", "Car zero", "line 2: 'zero' is not a number"),
        ("label_2", "Car 0.00", "Cra 0.00", "line 2: unknown class 'Cra'"),
        ("calib", "R0_rect", "R9", "000001.txt: it has no line R0_rect"),
        ("calib", "P2: ", "P2: 1 ", "line 3: P2 is not a matrix"),
        ("calib", None, None, "000001.txt: this calibration is missing"),
    ],
)
def test_a_bad_kitti_file_is_named_with_its_line(few_kitti, cli, file, old, new, message):
    path = few_kitti / f"training/{file}/000001.txt"
    path.write_text(path.read_text().replace(old, new)) if old else path.unlink()
    status, _, said = cli("train", few_kitti, "--steps", 1, "--out", few_kitti / "run")
    assert (status, message in said) == (2, True), said
    assert not (few_kitti / "run").exists()


def test_nuscenes_boxes_are_the_expected_ones(shared):
    frame = of(NuScenes, root := shared / "data/nuscenes")[0]
    expected = json.loads((root / "expected_boxes_lidar_frame.json").read_text())
    values = np.array([box["xyz_lwh_yaw_lidar"] for box in expected])
    assert_allclose(frame.boxes.values[:, :6], values[:, :6], atol=1e-3)
    assert_allclose(wrap_angle(frame.boxes.values[:, 6] - values[:, 6]), 0, atol=1e-3)
    xyz = frame.cloud().xyz
    counts = [(box_of_points(xyz, box[None]) == 0).sum() for box in frame.boxes.values]
    assert_allclose(counts, [box["points_counted"] for box in expected], atol=1)
    assert frame.boxes.names.tolist().count("pedestrian") == 30


def test_a_sweep_is_moved_into_the_keyframe(nuscenes):
    root = nuscenes
    tables = {name: root / f"v1.0-mini/{name}.json" for name in ("sample_data", "ego_pose")}
    (key,), (pose,) = (json.loads(path.read_text()) for path in tables.values())
    earlier = {"token": "s", "ego_pose_token": "p", "timestamp": key["timestamp"] - 50_000}
    scans = [key | {"prev": "s"}, key | earlier | {"is_key_frame": False}]
    lower = np.subtract(pose["translation"], [0, 0, 2]).tolist()
    tables["sample_data"].write_text(json.dumps(scans))
    tables["ego_pose"].write_text(json.dumps([pose, pose | {"token": "p", "translation": lower}]))
    cloud, alone = of(NuScenes, root)[0].cloud(), of(NuScenes, root, sweeps=1)[0].cloud()
    sweep, beyond = cloud[len(alone) :], alone[(abs(alone.xyz[:, :2]) >= 1).any(axis=1)]
    assert_allclose(sweep.fields["time_lag"], 0.05)
    assert_allclose(sweep.xyz, beyond.xyz - [0, 0, 2], atol=0.1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace(" ", "\t").replace("\n", "\r\n\r\n").encode("utf-16"),
        CLEAN.replace(" ", ", ").encode("utf-8-sig"),
        CLEAN.replace(".", ",").encode(),
        CLEAN.replace(" ", " ,").encode(),
        (CLEAN.replace(" ", ";").replace(".", ",") + ";;;;;;;\n").encode(),
        "Car 10.5 -2 -0.9 4.2 1.8 1.5 0.25\n# two\nFußgänger 20 3.5 -.8 .7 .6 1.7 -3".encode(),
        "Drive 7\nID,Class,X,Y,Z,W,L,H,Heading\n1,Car,10.5,-2,-0.9,1.8,4.2,1.5,0.25\n"
        '2,"Fußgänger",20,3.5,-0.8,0.6,0.7,1.7,-3\n'.encode(),
    ],
)
def test_box_tables_as_people_save_them(content, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(content)
    assert read_boxes(path).values.tolist() == ROWS
    assert read_boxes(path).names.tolist() == ["Car", "Fußgänger"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", CLEAN + "1 2 3 Car", "line 3: it has 4 values"),
        ("a.txt", CLEAN.replace("3.5", "nan"), "line 2: 'nan' is not a number"),
        ("a.txt", CLEAN.replace("10.5", "#REF!"), "line 1: '#REF!' is not a number"),
        ("a.txt", CLEAN.replace("4.2", "-4.2"), "line 1: a box needs a size above 0"),
        ("a.txt", CLEAN.replace("0.25", "90"), "a yaw in radians"),
        ("a.json", '{"boxes": [\n{]}', "line 2: not JSON"),
        ("a.json", '[{"center": [1, 2, 3]}]', "box 1: size"),
    ],
)
def test_a_bad_box_file_is_named_with_its_line(name, content, message, tmp_path):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(PointmillError, match=f"{name}.*{message}"):
        read_boxes(path)


def test_kitti_with_no_lists_is_not_split_by_name(few_kitti, cli):
    shutil.rmtree(few_kitti / "ImageSets")
    status, _, said = cli("train", few_kitti, "--steps", 1, "--out", few_kitti / "run")
    assert (status, "ImageSets/train.txt" in said, "OpenPCDet" in said) == (2, True, True)
    assert not (few_kitti / "run").exists()
    assert json.loads(cli("inspect", few_kitti, "--json")[1])["splits"]["all"]["frames"] == 4


def test_one_frame_does_not_both_train_and_validate(drives, shared, tmp_path):
    for path in drives.glob("val/16.*"):
        shutil.copy(path, tmp_path)
    for kind, root in ((BoxFolder, tmp_path), (NuScenes, shared / "data/nuscenes")):
        with pytest.raises(PointmillError, match="too little to split"):
            of(kind, root, "train")
        data = {"train": [{"path": root}], "val": ["other/"]}
        assert len(kind({"data": data, "dataset": {"path": root}}, "train")) == 1


def test_the_whole_of_nuscenes_needs_a_list_of_scenes(nuscenes):
    def add_copy(table, **changes):
        (record,) = json.loads((path := nuscenes / f"v1.0-mini/{table}.json").read_text())
        path.write_text(json.dumps([record, record | {"token": "second"} | changes]))

    add_copy("scene", name="scene-0003")
    add_copy("sample", scene_token="second")
    add_copy("sample_data", sample_token="second", filename="second.bin")
    for split in ("train", "val"):
        with pytest.raises(PointmillError, match=r"ImageSets/val\.txt.*nuscenes-devkit"):
            of(NuScenes, nuscenes, split)
    (nuscenes / "ImageSets").mkdir()
    (nuscenes / "ImageSets/val.txt").write_text("scene-0003\nscene-0012\n")
    train, val = (of(NuScenes, nuscenes, split).names for split in ("train", "val"))
    assert (len(train), val) == (1, ["second.bin"])
    assert train != val


def test_a_deeply_nested_table_is_refused(nuscenes):
    (nuscenes / "v1.0-mini/sensor.json").write_text("[" * 10**6)
    with pytest.raises(PointmillError, match=r"sensor\.json: it is nested too deeply"):
        of(NuScenes, nuscenes)


def test_clouds_and_boxes_in_folders_of_their_own(drives, tmp_path):
    for folder in ("points", "labels"):
        (tmp_path / folder).mkdir()
    for frame in (true := of(BoxFolder, drives, "train")):
        np.savetxt(tmp_path / f"points/{frame.name}.txt", frame.cloud().xyz[:50])
        shutil.copy(frame.box_file, tmp_path / "labels")
    train, val = (of(BoxFolder, tmp_path, split) for split in ("train", "val"))
    assert (dataset_at(tmp_path), len(train), len(val)) == ("BoxFolder", 13, 3)
    assert_allclose(paired_iou(val[2].boxes.values, true[15].boxes.values)[1], 1)
    (tmp_path / "labels/00.csv").unlink()
    with pytest.raises(PointmillError, match=r"00\.txt: it has no box file"):
        of(BoxFolder, tmp_path, "train")[0]


def test_one_list_of_frames_leaves_the_rest_to_the_other_split(drives, tmp_path):
    (shutil.copytree(drives / "val", tmp_path / "d") / "ImageSets").mkdir()
    (tmp_path / "d/ImageSets/val.txt").write_text("16\n")
    assert [frame.name for frame in of(BoxFolder, tmp_path / "d", "train")] == ["17", "18", "19"]


def test_a_fault_in_every_box_file_is_still_named(drives, cli, tmp_path):
    shutil.copy(drives / "val/16.pcd", tmp_path)
    (tmp_path / "16.txt").write_text(CLEAN.replace("0.25", "90"))
    assert "16.txt, line 1" in cli("train", tmp_path, "--out", tmp_path / "run")[2]
