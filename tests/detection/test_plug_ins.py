"""Voxel backbones, and a user's networks, losses and transforms for detection."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import pointmill
from pointmill import PointmillError
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.detection.features import concatenate
from pointmill.detection.train.figures import cyclist, person, scanned
from pointmill.geometry.voxel_grid import halvings
from pointmill.loaders import get_dataset
from pointmill.networks import NETWORK_REGISTRY, BevBackbone
from pointmill.runtime.bundle import Bundle
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.weights import new_network

SMALL = {"training.crop": 10, "dataloader.batchsize": 2, "training.augmentation.simulated": 0}


class Counting(nn.Module):
    task, outputs, defaults = "detection", ("count",), {"backbone": "voxels", "refinements": 1}

    def __init__(self, cfg, lacking=0):
        super().__init__()
        self.backbone = BevBackbone(cfg)
        self.boxes = nn.Conv2d(self.backbone.width, cfg.channels - lacking, 1)
        self.count = nn.Linear(self.backbone.width, 1)

    def forward(self, inputs):
        features = self.backbone(inputs)
        return {"maps": self.boxes(features) - 4, "count": self.count(features.mean(dim=(2, 3)))}


class CountLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_error = nn.Parameter(torch.zeros(()))

    def forward(self, outputs, batch):
        wanted = torch.stack([(own >= 0).sum() for own in batch["classes"]])
        error = (outputs["count"][:, 0] - wanted).abs().mean()
        return batch["loss"] + error / self.log_error.exp() + self.log_error


def without_boxes(scene, rng):
    return scene | {"boxes": scene["boxes"][:0], "classes": scene["classes"][:0]}


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(NETWORK_REGISTRY, "_registered", {})


def wrapper(path, **settings):
    return get_dataset({"data": {"path": str(path)}, **settings}, "train").datasets[0]


@pytest.mark.parametrize("step", halvings(4))
def test_a_strided_table_gives_the_dense_convolution(step):
    rng, shape = np.random.default_rng(0), (8, 6, 11)
    dense = rng.normal(size=shape) * (rng.random(shape) < 0.1)
    cells, kernel = np.argwhere(dense), rng.normal(size=step.kernel)
    outputs, table = step.table(cells, shape)
    found = np.zeros(step.shape_after(shape))
    found[*outputs.T] = np.append(dense[*cells.T], 0)[table] @ kernel.ravel()
    pair = (torch.tensor(own)[None, None] for own in (dense, kernel))
    np.testing.assert_allclose(
        found, functional.conv3d(*pair, None, step.stride, step.padding)[0, 0]
    )


def test_a_batch_of_voxels_gives_each_sample_its_own_maps(drives):
    own = wrapper(drives, network={"name": "SECOND"}, training={"crop": 10})
    samples, network = [own[n]["inputs"] for n in range(3)], new_network(own.spec).eval()
    with torch.no_grad():
        apart = torch.cat(
            [network.backbone.encoder({k: torch.tensor(v) for k, v in s.items()}) for s in samples]
        )
        joined = network.backbone.encoder(
            {k: torch.tensor(v) for k, v in concatenate(samples).items()}
        )
    assert apart.any()
    torch.testing.assert_close(joined, apart)


@pytest.mark.parametrize(
    ("figure", "usual"), [(person, [0.85, 0.65, 1.7]), (cyclist, [1.8, 0.6, 1.8])]
)
def test_simulated_figures_have_a_real_size_and_thin_out_with_range(figure, usual):
    rng = np.random.default_rng(0)
    found = [scanned(figure, -1.7, 5e4, rng) for _ in range(40)]
    boxes = np.array([box for box, _ in found])
    counts = [(np.abs(points[:, :3]) < box[3:6] / 2).all(axis=1).sum() for box, points in found]
    assert np.median(boxes[:, 3:6], axis=0) == pytest.approx(usual, abs=0.1)
    assert 0.4 < np.median(counts * (boxes[:, :2] ** 2).sum(axis=1)) / 5e4 < 1.1  # m² in view


def test_simulated_people_are_pasted_and_decoys_get_no_box(few_kitti):
    def classes(count):
        own = wrapper(few_kitti, training={"augmentation": {"simulated": count}})
        return np.concatenate([own[n]["scene"].classes for n in (0, 1)]), len(own.spec.classes)

    (few, _), (many, count) = classes(0), classes(30)
    assert (many > 0).sum() > (few > 0).sum()
    assert many.max() < count


def test_a_loss_learns_its_weights_and_resumes_with_them(drives, tmp_path, without_export):
    def train(name, stop=None, **more):
        settings = SMALL | {"training.stop_at": stop}
        own = {"network": Counting, "loss": CountLoss(), "settings": settings}
        pointmill.train(drives, out=tmp_path / name, steps=2, **own, **more)
        return Checkpoint.load(tmp_path / name / "checkpoints/last.pt").training["loss"][
            "loss.log_error"
        ]

    whole = train("whole")
    assert 0 != train("parts", stop=1) != whole
    assert train("parts", resume=True) == whole


@pytest.mark.slow
def test_a_plug_in_trains_in_two_processes_and_predicts_where_it_is_unknown(
    drives, tmp_path, monkeypatch
):
    own = {"network": Counting, "loss": CountLoss(), "settings": SMALL, "processes": 2}
    run = pointmill.train(drives, out=tmp_path, steps=2, **own)
    monkeypatch.setattr(NETWORK_REGISTRY, "_registered", {})
    predictor = pointmill.Predictor(run.folder)
    manifest = Bundle.open(run.folder).manifest
    assert [own.name for own in manifest.outputs] == ["maps", "count", "corrections"]
    assert next(predictor(simulate_drive(0)[0], score_threshold=0)).boxes


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"network": Counting, "settings": {"network.options.lacking": 1}}, "`cfg.channels` maps"),
        ({"network": nn.Linear}, 'task = "detection"'),
        ({"transforms": ["RandomDropout"]}, "is for segmentation"),
        ({"transforms": [lambda scene, rng: scene | {"xyz": scene["xyz"][1:]}]}, "the shape"),
        ({"loss": lambda outputs, batch: 1.0}, "a tensor of one number"),
    ],
)
def test_a_plug_in_that_does_not_fit_is_refused(drives, tmp_path, without_export, own, message):
    with pytest.raises(PointmillError, match=message):
        pointmill.train(
            drives, out=tmp_path, steps=1, **own | {"settings": SMALL | own.get("settings", {})}
        )


def test_the_targets_follow_a_transform(drives):
    with pointmill.networks.TRANSFORM_REGISTRY.temporarily("bare", without_boxes):
        assert not len(wrapper(drives, training={"transforms": ["bare"]})[0]["targets"]["rows"])
    assert len(wrapper(drives)[0]["targets"]["rows"])
