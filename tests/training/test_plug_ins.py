import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import pointmill
from pointmill import PointmillError
from pointmill.loaders import DATASETWRAPPER_REGISTRY, build_dataloader
from pointmill.networks import LOSS_REGISTRY, NETWORK_REGISTRY, TRANSFORM_REGISTRY
from pointmill.segmentation.train.wrapper import SegmentationWrapper
from pointmill.training.checkpoint import Checkpoint
from tests import plug_ins
from tests.clouds import CLASSES
from tests.processes import python

TINY = {"widths": [8, 8], "blocks": [1, 1], "head_width": 8}


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(NETWORK_REGISTRY, "_registered", {})


@pytest.fixture
def train(small_survey, tmp_path):
    def run(name="run", steps=2, network=TINY, **arguments):
        out = tmp_path / name
        pointmill.train(
            small_survey, out=out, classes=CLASSES, steps=steps, network=network, **arguments
        )
        return Checkpoint.load(out / "checkpoints/last.pt")

    return run


@pytest.mark.slow
def test_a_plug_in_trains_in_two_processes_and_predicts_where_it_is_unknown(
    train, small_survey, tmp_path, cli, monkeypatch
):
    own = {"loss": nn.CrossEntropyLoss(), "transforms": [plug_ins.stretch]}
    train(network=plug_ins.TinyConv, processes=2, callbacks=[plug_ins.Recorder()], **own)
    events = [line.split() for line in (tmp_path / "run/events.txt").read_text().splitlines()]
    assert [e[0] for e in events] == ["start", "step", "validation", "step", "validation", "end"]
    assert {"train/loss", "val/miou", "best/miou"} <= {tag for e in events for tag in e}

    monkeypatch.setattr("pointmill.training.export.require_exportable", lambda *_: None)
    monkeypatch.setattr("pointmill.training.export.write_bundle", lambda *_: None)
    monkeypatch.setattr("pointmill.api.quantize.record_tradeoff", lambda *_: None)
    pointmill.quantize(
        tmp_path / "run", out=tmp_path / "int8", settings={"quantization.batches": 1}
    )
    assert (
        "conv.kernel"
        in Checkpoint.load(tmp_path / "int8/checkpoints/last.pt").spec["int8"]["layers"]
    )

    monkeypatch.setattr(NETWORK_REGISTRY, "_registered", {})
    script = """
import sys, pointmill
print(len(next(pointmill.Predictor(sys.argv[1])(sys.argv[2])).labels))
assert "torch" not in sys.modules
"""
    printed = python("-c", script, tmp_path / "run", tile := small_survey / "val/c.laz", check=True)
    assert int(printed.stdout) == len(pointmill.read(tile))
    config = json.loads(cli("inspect", tmp_path / "run", "--json")[1])["config"]
    assert (config["trainable"], config["lacking"][0]) == (False, "no network TinyConv")
    with pytest.raises(PointmillError, match="install or register the plug-in"):
        pointmill.export(tmp_path / "run", tmp_path / "again")


def test_a_plug_in_resumes_exactly_and_can_be_fine_tuned(train, tmp_path, without_export):
    own = {"network": plug_ins.TinyConv, "transforms": [plug_ins.stretch], "steps": 4}
    own["settings"] = {"network.options.dropout": 0.5}
    whole = train("whole", **own)
    stopper = SimpleNamespace(on_step=lambda event: event.stop())
    assert train(callbacks=[stopper], **own).step == 2
    torch.testing.assert_close(train(resume=True, **own).weights, whole.weights, atol=0, rtol=0)
    tuned = train("tuned", network=None, init=tmp_path / "whole", steps=1)
    assert tuned.spec["network"] == whole.spec["network"]


class Eigen(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.classes = nn.Linear(cfg.point_features, cfg.classes)

    def forward(self, inputs):
        x = inputs["points"]
        return self.classes(x + torch.linalg.eigvalsh(x.T @ x))


class OnVoxels(Eigen):
    def forward(self, inputs):
        return inputs["xyz0"]


@pytest.mark.parametrize(
    ("network", "message"),
    [(Eigen, "cannot be exported to ONNX.*eig"), (OnVoxels, "a logit for each point and class")],
)
def test_a_network_that_cannot_be_a_bundle_is_refused_before_training(
    network, message, train, tmp_path
):
    with pytest.raises(PointmillError, match=message):
        train(network=network)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"network": nn.Linear(1, 1)}, "class, not an instance"),
        ({"network": "Nope"}, "no network Nope; use one of DeLA, KPConv"),
        ({"settings": {"network.options.depth": 3}}, "Check network.options"),
        ({"loss": "Dice"}, "no loss 'Dice'. Use one of: CrossEntropy, Focal, Lovasz"),
        ({"loss": lambda logits, labels: 1.0}, "must return a tensor of one number"),
        ({"loss": {"name": "CrossEntropy", "options": {"weight": [1]}}}, "fails on . classes"),
        ({"transforms": [lambda crop: crop]}, r"callable with \(crop, rng\)"),
        ({"transforms": [lambda crop, rng: None]}, "must return the crop"),
        ({"transforms": [lambda crop, rng: crop | {"xyz": crop["xyz"][1:]}]}, "same rows"),
        ({"transforms": ["ChromaticJitter"]}, "needs full colour"),
        ({"transforms": [lambda crop, rng: crop], "processes": 2}, "top level of a module"),
        ({"callbacks": [SimpleNamespace(on_epoch_end=print)]}, "on_epoch_end, which is never"),
    ],
)
def test_a_mistake_is_named(arguments, message, train):
    with pytest.raises(PointmillError, match=message):
        train(**arguments)


def test_a_loss_is_what_is_minimised(train, without_export):
    def towards_ground(logits, labels):
        assert labels.shape == (len(logits),)
        return -logits.log_softmax(dim=1)[:, 0].mean()

    confusion = np.array(train(steps=20, loss=towards_ground).metrics["confusion"])
    assert confusion[:, 0].sum() == confusion.sum()


def test_the_registered_losses_agree_with_their_definitions():
    logits, labels = torch.randn(50, 4), torch.randint(4, (50,))

    def loss(name, scores=logits, **options):
        return LOSS_REGISTRY.build(name, options, "logits", "labels")(scores, labels)

    torch.testing.assert_close(loss("Focal", gamma=0), loss("CrossEntropy"))
    assert loss("Focal") < loss("CrossEntropy")
    found = logits.argmax(dim=1)  # for certain answers, Lovász's loss is 1 - mIoU
    ious = [
        ((found == c) & (labels == c)).sum() / ((found == c) | (labels == c)).sum()
        for c in range(4)
    ]
    torch.testing.assert_close(loss("Lovasz", 1e6 * logits, cross_entropy=0), 1 - sum(ious) / 4)


def first_batch(data, **settings):
    return next(iter(build_dataloader({"data": data, **settings})))


def spread(batch):
    return float(batch["inputs"]["xyz0"][:, :2].std())


def test_a_transform_or_a_wrapper_changes_the_inputs(small_survey):
    class Stretching(SegmentationWrapper):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            sample["xyz"] *= 2
            return sample

    data = {"path": str(small_survey), "classes": CLASSES}
    plain = first_batch(data)
    with TRANSFORM_REGISTRY.temporarily("stretch", plug_ins.stretch):
        stretched = first_batch(
            data, training={"transforms": [{"name": "stretch", "options": {"most": 3}}]}
        )
    with DATASETWRAPPER_REGISTRY.temporarily("Stretching", Stretching):
        wrapped = first_batch(data, data_wrapper="Stretching")
    assert min(spread(stretched), spread(wrapped)) > 1.4 * spread(plain)
    assert len(wrapped["inputs"]["points"]) == 2 * len(wrapped["targets"])


@pytest.mark.parametrize(("anchor", "rotate"), [(1, True), (1, False), (0, True)])
def test_an_anchored_run_turns_the_second_view_if_crops_may_turn(small_survey, anchor, rotate):
    data = {"path": str(small_survey), "classes": CLASSES}
    training = {"anchor": anchor, "augmentation": {"rotate": rotate}}
    batch = first_batch(data, dataloader={"batchsize": 1}, training=training)
    first, second = batch["inputs"]["xyz0"][batch["inputs"]["voxel"]].chunk(2)
    fit = np.linalg.lstsq(*(own - own.mean(dim=0) for own in (first, second)))[0]
    assert (np.linalg.det(fit), fit[2, 2]) == pytest.approx((1, 1), abs=0.05)
    assert np.allclose(fit, np.eye(3), atol=0.05) != bool(anchor and rotate)


@pytest.mark.parametrize("name", TRANSFORM_REGISTRY.names())
def test_a_built_in_transform_changes_colours_or_points_and_keeps_them_valid(name):
    transform, rng = TRANSFORM_REGISTRY.get(name)(), np.random.default_rng(0)
    crop = {"xyz": rng.random((30, 3)), "color": rng.uniform(0.2, 0.7, (30, 3))}
    results = [transform(dict(crop), rng) for _ in range(30)]
    assert any(not np.array_equal(own["color"], crop["color"]) for own in results)
    assert all(0 <= own["color"].min() <= own["color"].max() <= 1 for own in results)
    assert all(len(own["color"]) == len(own["xyz"]) for own in results)


def test_a_package_adds_plug_ins_by_entry_points(tmp_path, monkeypatch):
    (folder := tmp_path / "mine-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: mine\nVersion: 1\n")
    groups = {"networks": "TinyConv", "losses": "stretch", "transforms": "stretch"}
    lines = [f"[pointmill.{group}]\nMine = tests.plug_ins:{own}" for group, own in groups.items()]
    (folder / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    assert NETWORK_REGISTRY.get("Mine") is plug_ins.TinyConv
    assert LOSS_REGISTRY.get("Mine") is TRANSFORM_REGISTRY.get("Mine") is plug_ins.stretch
