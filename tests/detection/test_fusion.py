"""Cameras: their calibration, the tables that lift them, and BEVFusion."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import pointmill
from pointmill import PointmillError
from pointmill.compat.dialects import read_request
from pointmill.config.experiment import experiment_of
from pointmill.datasets import DATASET_REGISTRY
from pointmill.detection.config import BoxAugmentation, Cameras
from pointmill.detection.datasets.nuscenes import NuScenes
from pointmill.detection.features import concatenate, network_inputs
from pointmill.detection.lifting import pictures_of
from pointmill.detection.scans import LAG, scan_of
from pointmill.detection.train.augment import LabelledScan, vary_scene
from pointmill.formats.cameras import views_of
from pointmill.geometry.overlap import box_of_points
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.weights import load_network


def frame_in(root, index=1):
    return NuScenes({"dataset": {"path": str(root)}}, "val")[index]


def colours_at(views, xyz):
    """The colour of each point in the last of the views that has it; NaN if none does."""
    colours = np.full((len(xyz), 3), np.nan)
    for view in views:
        across, down, depth = view.project(xyz)
        rows, columns = view.image.shape[:2]
        seen = (depth > 1) & (across > 0) & (down > 0) & (across < columns - 1) & (down < rows - 1)
        colours[seen] = view.image[down[seen].round().astype(int), across[seen].round().astype(int)]
    return colours


def is_yellow(colours):
    return (colours[:, 1] > 90) & (colours[:, 2] < 50) & (colours[:, 0] < 1.6 * colours[:, 1])


@pytest.fixture(scope="module")
def real_scan(shared):
    return next((shared / "data/nuscenes").glob("samples/LIDAR_TOP/*"))


def test_the_real_roads_markings_are_bright_to_the_lidar_and_to_the_cameras(shared, real_scan):
    scan = scan_of(pointmill.read(real_scan))
    road = scan[(scan[:, 2] < -1.3) & (np.hypot(*scan.T[:2]) < 20)]
    views = [view.resized((800, 448)) for view in views_of(shared / "data/nuscenes_cameras")]

    def likeness(shift):
        grey = colours_at(views, road[:, :3] + shift).mean(axis=1)
        return np.corrcoef(grey[grey >= 0], road[grey >= 0, 3])[0, 1]

    shifts = np.vstack([np.eye(3), -np.eye(3)]) * [0.6, 0.6, 0.2]
    assert likeness(0) > max(map(likeness, shifts))


@pytest.mark.parametrize("seed", range(3))
def test_points_keep_their_pixels_when_the_scene_is_varied(traffic, seed):
    scan = scan_of((frame := frame_in(traffic)).cloud())
    scan, cameras = scan[scan[:, LAG] == 0], Cameras(image_size=(400, 224))
    pictures = pictures_of(frame.views, scan, cameras)
    scene = LabelledScan(scan, frame.boxes.values, np.zeros(len(frame.boxes), int), pictures)
    settings = BoxAugmentation(thinning=1, reverse=True, turn=3, shift=1)
    varied, _ = vary_scene(scene, np.zeros(2), settings, np.random.default_rng(seed))
    owners = box_of_points(varied.scan, varied.values)
    yellow = is_yellow(colours_at([own.view for own in varied.pictures], varied.scan))
    names = np.append(frame.boxes.names, "")[owners]
    assert yellow[names == "construction_vehicle"].mean() > 0.8
    assert yellow[names == "truck"].mean() < 0.15


def test_the_tables_bring_each_cell_its_own_colour_and_depth(fusion, traffic):
    spec = pointmill.Predictor(fusion).spec
    cameras = Cameras(image_size=(400, 224))
    spec = spec.model_copy(update={"network": spec.network.model_copy(update={"cameras": cameras})})
    scan, grid = scan_of((frame := frame_in(traffic)).cloud()), spec.whole_grid
    inputs = network_inputs(scan, grid, spec, pictures_of(frame.views, scan, cameras))
    cells = grid.coarser(spec.network.output_stride)
    latest = scan[(scan[:, LAG] == 0) & (np.abs(scan[:, 2] + 0.7) < 0.4)]
    names = np.append(frame.boxes.names, "")[box_of_points(latest, frame.boxes.values)]
    places = cells.cells_of(latest[names == "construction_vehicle"]) * cameras.heights + 1
    rows = inputs["pixels"][places]
    assert is_yellow(inputs["images"][:, 2::4, 2::4].reshape(-1, 3)[rows]).mean() > 0.7
    measured = inputs["depths"][rows]
    assert np.abs(measured - inputs["bins"][places] - 0.5)[measured > 0].mean() < 0.6


def test_a_batch_gives_what_its_samples_give_alone(fusion, traffic):
    network, samples = load_network(fusion), []
    for index, views in ((1, slice(0, 2)), (2, slice(1, 5))):
        scan = scan_of((frame := frame_in(traffic, index)).cloud())
        pictures = pictures_of(frame.views[views], scan, network.spec.network.cameras)
        grid = network.spec.grid(-10, -10, 20, 20)
        samples.append(network_inputs(scan, grid, network.spec, pictures))
    with torch.no_grad():
        *alone, both = (
            network({name: torch.from_numpy(own) for name, own in inputs.items()})[0]
            for inputs in (*samples, concatenate(samples))
        )
    torch.testing.assert_close(torch.cat(alone), both, atol=1e-4, rtol=1e-4)


def test_a_missing_or_damaged_image_changes_the_boxes_and_stops_nothing(
    fusion, traffic, tmp_path, caplog
):
    frame = frame_in(shutil.copytree(traffic, tmp_path / "drives"))
    predictor = pointmill.Predictor(fusion, score_threshold=0)
    whole = next(predictor(frame.scan_file))
    assert Image.open(whole.save(tmp_path / "six.png")).height > 3 * 450
    frame.views[0].image.unlink()
    frame.views[1].image.write_bytes(frame.views[1].image.read_bytes()[:900])
    lacking = next(predictor(frame.scan_file))
    assert lacking.boxes
    assert lacking.boxes != whole.boxes
    assert f"{frame.views[0].image.parent} is missing" in caplog.text
    assert f"{frame.views[1].image} cannot be read" in caplog.text
    assert next(predictor(frame.cloud())).boxes
    assert "no camera images" in caplog.text


def test_a_scan_takes_its_images_from_a_calibration(fusion, shared, real_scan, tmp_path, cli):
    given = "--score-threshold", 0, "--cameras", shared / "data/nuscenes_cameras"
    status, _, said = cli("predict", fusion, real_scan, *given, "--out", tmp_path / "a.json")
    assert (status, "no camera images" in said) == (0, False)
    assert "no camera images" in cli("predict", fusion, real_scan, "--out", tmp_path / "b.json")[2]
    shutil.copy(real_scan, other := tmp_path / "other.pcd.bin")
    assert (
        "those of one scan"
        in cli("predict", fusion, real_scan, other, *given, "--out", tmp_path)[2]
    )
    (path := tmp_path / "calibration.json").write_text(json.dumps({"CAM": {"intrinsics": [1]}}))
    with pytest.raises(PointmillError, match="CAM intrinsics"):
        views_of(path)
    with pytest.raises(PointmillError, match="RGB in uint8"):
        views_of([(np.zeros((4, 4, 3)), np.eye(4)[:3])])


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("intrinsics", np.transpose, "may be transposed"),
        ("intrinsics", lambda own: np.multiply(own, [[2], [2], [1]]), "for this size of image"),
        ("lidar_to_camera", np.transpose, "no rotation"),
        ("lidar_to_camera", lambda own: np.array(own[:3]) * [1, 1, 1, 1000], "not in metres"),
        ("distortion", lambda _: np.array([-0.3, 0.1, 0, 0]), "undistorted"),
    ],
)
def test_an_impossible_calibration_is_refused(shared, tmp_path, key, change, message):
    own = json.loads((shared / "data/nuscenes_cameras/calibration.json").read_text())["CAM_FRONT"]
    own[key] = change(own.get(key)).tolist()
    (tmp_path / "calibration.json").write_text(json.dumps({"cam": own}))
    Image.new("RGB", (1600, 900)).save(tmp_path / "CAM.JPG")
    with pytest.raises(PointmillError, match=message):
        views_of(tmp_path)[0].resized((64, 32))


def test_an_image_of_16_bits_keeps_its_shades(tmp_path):
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(path := tmp_path / "grey.png")
    (view,) = views_of([(path, [[9, 0, 4, 0], [0, 9, 4, 0], [0, 0, 1, 0]])])
    assert (view.resized((4, 4)).image == 100).all()


def test_cameras_need_images_and_a_model_that_takes_them(drives, tiny_detector, tmp_path):
    with pytest.raises(PointmillError, match="has no camera images"):
        pointmill.train(drives, out=tmp_path, settings={"network.name": "BEVFusion"})
    with pytest.raises(PointmillError, match="takes no images"):
        pointmill.Predictor(tiny_detector, cameras=[])
    with pytest.raises(PointmillError, match="backbone"):
        experiment_of(
            {"task": "detection", "network": {"cameras": {"backbone": "hf-hub:a/resnet"}}}
        )


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
def test_image_weights_are_loaded_only_on_request(traffic, tmp_path, monkeypatch):
    import timm

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", None)
    torch.save((given := timm.create_model("resnet18").state_dict()), file := tmp_path / "r.pth")
    settings = {
        "network.name": "BEVFusion",
        "dataloader.batchsize": 1,
        "training.learning_rate": 1e-9,
    }
    for name, more in (("plain", {}), ("given", {"training.image_weights": str(file)})):
        run = pointmill.train(traffic, out=tmp_path / name, steps=1, settings=settings | more)
        own = Checkpoint.load(run.folder / "checkpoints/last.pt").weights
        is_same = torch.allclose(
            own["fusion.backbone.conv1.weight"], given["conv1.weight"], atol=1e-6
        )
        assert is_same == bool(more)


def test_paddle3ds_configs_are_followed_or_said_to_differ(shared, caplog):
    caplog.set_level("INFO", "pointmill")
    paths = sorted(shared.glob("data/detector_configs/paddle3d/bevfusion/**/*.yaml"))
    fused, lidar = (experiment_of(read_request(p, {}, DATASET_REGISTRY.names())) for p in paths)
    assert (fused.network.name, fused.network.cameras.image_size) == ("BEVFusion", (800, 448))
    assert (fused.network.pillar_size, fused.data.train[0].options) == (0.25, {"sweeps": 11})
    assert (lidar.network.cameras, lidar.training.augmentation.turn) == (None, 0.3925)
    assert "not CBSwinTransformer" in caplog.text


@pytest.mark.slow
def test_paddle3ds_fusion_config_ends_in_a_bundle(shared, traffic, tmp_path):
    config = shared / "data/detector_configs/paddle3d/bevfusion/bevf_pp_2x8_1x_nusc.yaml"
    settings = {"data.path": str(traffic), "data.range": [-8, -8, -5, 8, 8, 3], "batch_size": 1}
    settings |= {"network.cameras.image_size": [96, 64]}
    run = pointmill.train(config, out=tmp_path, steps=1, settings=settings)
    predictor = pointmill.Predictor(run.model_dir, score_threshold=0)
    assert next(predictor(frame_in(traffic).scan_file)).boxes[0].velocity
