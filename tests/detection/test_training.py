import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pointmill
from pointmill import PointmillError
from pointmill.compat.dialects import read_request
from pointmill.config.experiment import experiment_of
from pointmill.datasets import DATASET_REGISTRY
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.pipelines import ObjectDetection
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.weights import load_network

SMALL = {"training.crop": 10, "dataloader.batchsize": 2}


@pytest.fixture(scope="module")
def published(shared):
    return {path.stem: path for path in shared.glob("data/configs/**/*.yml")}


def weights(run):
    return Checkpoint.load(run.folder / "checkpoints/last.pt").weights


@pytest.mark.usefixtures("without_export")
def test_a_resumed_run_and_its_saved_config_give_the_same_weights(drives, tmp_path):
    whole = pointmill.train(drives, out=tmp_path / "a", steps=4, settings=SMALL)
    pointmill.train(drives, out=tmp_path / "b", steps=4, settings=SMALL | {"training.stop_at": 2})
    resumed = pointmill.train(drives, out=tmp_path / "b", resume=True)
    again = pointmill.train(whole.folder / "config.yaml", out=tmp_path / "c")
    for other in (resumed, again):
        torch.testing.assert_close(weights(other), weights(whole), rtol=0, atol=0)


@pytest.mark.slow
def test_anchors_train_on_two_processes_over_a_range_that_no_stride_divides(drives, tmp_path):
    settings = {"network.name": "PointPillars", "data.range": [0.3, -11.1, -3, 33.3, 9.7, 1]}
    settings |= {"training.crop": 0, "dataloader.batchsize": 1, "network.branches": True}
    settings |= {"dataloader.num_workers": 1}
    run = pointmill.train(drives, out=tmp_path, steps=3, processes=2, settings=settings)
    assert run.metrics["frames"] == 4
    boxes = next(pointmill.Predictor(run.model_dir)(drives / "val/16.pcd", score_threshold=0)).boxes
    assert boxes
    assert all(0.3 <= box.center[0] < 33.3 and -11.1 <= box.center[1] < 9.7 for box in boxes)


@pytest.mark.usefixtures("without_export")
def test_fine_tuning_keeps_what_fits(detector, drives, small_survey, tmp_path):
    settings = SMALL | {"training.learning_rate": 1e-9}
    given = {"init": detector.folder, "steps": 1, "settings": settings}
    tuned = weights(pointmill.train(drives, out=tmp_path / "a", classes=["car"], **given))
    key, origin = "backbone.levels.0.0.0.0.weight", load_network(detector.folder).state_dict()
    torch.testing.assert_close(tuned[key], origin[key])
    assert len(tuned["head.0.bias"]) == len(origin["head.0.bias"]) - 1
    with pytest.raises(PointmillError, match="is for detection, and the data for segmentation"):
        pointmill.train(small_survey, out=tmp_path / "b", init=detector.folder, steps=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--class", "Lorry", "--class", "Car"], "no training box is in class Lorry"),
        (["--class", "A=Car", "--class", "B=car"], "car is in both A and B"),
        (["data.voxel_size=1"], "Unknown key 'data.voxel_size'"),
        (["network.name=DeLA", "task=detection"], "no network DeLA"),
        (["data.range=[0,0,0,9000,9000,1]"], "too many pillars"),
        (["data.range=[0,0,0,0,1,1]"], "the least x, y and z"),
    ],
)
def test_wrong_settings_are_explained(drives, cli, tmp_path, arguments, message):
    status, _, said = cli("train", drives, *arguments, "--steps", 1, "--out", tmp_path / "run")
    assert (status, message in said) == (2, True), said


@pytest.mark.usefixtures("without_export")
def test_the_pipeline_takes_samples_and_shows_boxes(tmp_path):
    scenes = [simulate_drive(seed) for seed in range(3)]
    samples = [{"point": cloud.xyz, "boxes": list(boxes)} for cloud, boxes in scenes]
    samples.append({"point": np.empty((0, 3)), "boxes": np.empty((0, 7)), "names": []})
    summary = {"record_for": ["train", "valid", "test"]}
    given = {"steps": 2, "main_log_dir": tmp_path, "summary": summary, "settings": SMALL}
    run = (pipeline := ObjectDetection({"name": "CenterPoint"}, samples[::-1], **given)).run_train()
    assert run.folder == tmp_path / "CenterPoint_list_torch/00001"
    assert pipeline.run_test().frames == 1
    tags = EventAccumulator(str(run.folder / "logs")).Reload().Tags()
    assert set(tags["images"]) == {"train/0", "valid/0", "test/0"}
    assert "valid/0/boxes_VERTEX" in tags["tensors"]
    assert ObjectDetection({"name": "PointPillars"}).run_inference(samples[0]) == []


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("pointpillars_xyres16_kitti_car", ["batch_size=1", "data.path={}"]),
        (
            "centerpoint_pillars_016voxel_kitti",
            ["batch_size=1", "data.path={}", "training.crop=20"],
        ),
        ("pointpillars_kitti", ["pipeline.batch_size=1", "dataset.dataset_path={}"]),
    ],
)
def test_published_configs_train(published, few_kitti, cli, tmp_path, name, overrides):
    (few_kitti / "ImageSets/val.txt").write_text("8")
    arguments = [override.format(few_kitti) for override in overrides]
    status, _, said = cli(
        "train", published[name], *arguments, "--steps", 1, "--out", tmp_path / "r"
    )
    assert (status, "is rebuilt from the training frames" in said) == (0, True), said
    network = load_network(tmp_path / "r")
    assert sum(p.numel() for p in network.parameters()) / 1e6 == pytest.approx(4.8, abs=0.1)
    assert (network.spec.whole_grid.rows, network.spec.whole_grid.columns) == (496, 432)
    assert network.spec.network.refinements == 0


def test_published_settings_are_kept(published):
    ours = experiment_of(
        read_request(published["pointpillars_xyres16_kitti_car"], {}, DATASET_REGISTRY.names())
    )
    assert ours.data.shapes == {"Car": (3.9, 1.6, 1.56, -1.0)}
    assert (ours.training.matching, ours.training.steps) == ({"Car": (0.45, 0.6)}, 296960)
    changes = ours.training.augmentation
    assert (changes.paste, changes.object_shift, changes.scatter) == ({"Car": 15}, 0.25, False)


@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("centerpoint_voxels_008voxel_kitti.yml", 7.8),
        ("second.yaml", 5.3),
        ("pointpillar.yaml", 4.8),
    ],
)
def test_voxel_configs_and_openpcdets_train(shared, few_kitti, cli, tmp_path, name, weights):
    (few_kitti / "ImageSets/val.txt").write_text("8")
    given = f"data.path={few_kitti}", "dataloader.batchsize=1", "training.crop=15", "--steps", 1
    config = next(shared.glob(f"data/*configs/**/{name}"))
    status, _, said = cli("train", config, *given, "--out", tmp_path / "r")
    assert status == 0, said
    network = load_network(tmp_path / "r")
    assert sum(p.numel() for p in network.parameters()) / 1e6 == pytest.approx(weights, abs=0.3)


@pytest.mark.parametrize(
    ("name", "lacking"), [("pv_rcnn.yaml", "PVRCNN"), ("smoke_dla34_no_dcn_kitti.yml", "SMOKE")]
)
def test_other_networks_are_refused_by_name(shared, name, lacking):
    with pytest.raises(PointmillError, match=lacking):
        read_request(next(shared.glob(f"data/*configs/**/{name}")), {}, DATASET_REGISTRY.names())


@pytest.mark.slow
def test_the_demo_ends_in_boxes_and_a_picture(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("pointmill.detection.train.demo._STEPS", 2)
    monkeypatch.setattr("pointmill.detection.train.demo._SPLITS", ["train", "val", "test"])
    status, printed, _ = cli("demo", "--task", "detection", "--out", tmp_path)
    assert (status, "simulated" in printed, (tmp_path / "boxes.png").exists()) == (0, True, True)
