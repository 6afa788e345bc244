"""Every network becomes a bundle, or is refused before any training."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import pointmill
from pointmill import PointmillError
from pointmill.config.training import Int8
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.detection.inference import BoxInference
from pointmill.detection.scans import scan_of
from pointmill.networks import NETWORK_REGISTRY, int8, onnx_export
from pointmill.runtime import Model
from pointmill.runtime.probes import difference
from pointmill.training import export
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.task import get_training
from tests import plug_ins
from tests.clouds import CLASSES
from tests.networks.tiny import detector, plug_in, segmenter, two_levels

TINY = {"widths": [8], "blocks": [1], "head_width": 8}
ONE_BATCH = {"quantization.batches": 1, "dataloader.batchsize": 1}


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(NETWORK_REGISTRY, "_registered", {})
    monkeypatch.setattr("pointmill.training.worker.write_report", lambda *_: None)


@pytest.fixture
def train(small_survey, tmp_path):
    def run(network=TINY, **arguments):
        given = {"out": tmp_path / "run", "classes": CLASSES, "steps": 1} | arguments
        return pointmill.train(small_survey, network=network, **given)

    return run


def bundle_of(network, folder):
    export.write_bundle(Checkpoint(network.spec.TASK, {}, {}, 0, {}, {}), network, folder)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def break_the_exporter(patch):
    def fail(*_, **__):
        raise NotImplementedError("no such luck")

    patch.setattr(onnx_export, "_TRACED", {})
    patch.setattr(torch.onnx, "export", fail)


@pytest.mark.parametrize(
    "settings",
    [
        {"output_stride": 4},
        {"name": "PointPillars", "strides": [3, 2], "output_stride": 12, "head_width": 0},
    ],
)
def test_a_head_coarser_than_a_level_exports_for_any_grid(settings, tmp_path):
    network = detector(**settings)
    for weights in network.head.parameters():
        nn.init.normal_(weights, generator=torch.Generator().manual_seed(0))
    model, spec = Model(bundle_of(network, tmp_path / "m"), "onnxruntime", "cpu"), network.spec
    scan, side = scan_of(simulate_drive(0)[0]), spec.network.period * spec.network.pillar_size
    for columns, rows in [(1, 1), (7, 3)]:
        inputs = BoxInference(spec, model.run).inputs(
            scan, spec.grid(4, 0, columns * side, rows * side)
        )
        np.testing.assert_allclose(
            model.run(inputs)["maps"], network.run(inputs)["maps"], atol=1e-4
        )


class Attending(two_levels(None)):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.grouped = nn.Conv2d(4, 4, (1, 3), dilation=2, groups=2)

    def forward(self, inputs):
        near = self.attention(self.embed[0](inputs["features0"])[inputs["neighbours0"]])
        x = self.grouped(near.permute(2, 0, 1)[None]).amax(dim=3)[0].T
        return self.classes(x)[inputs["voxel"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [lambda: detector(strides=[2, 2], output_stride=4), lambda: plug_in(Attending)]
)
def test_an_unusual_network_exports_in_int8(build, tmp_path):
    network = build()
    inputs = get_training(network.spec.TASK).probes(network.spec).larger
    expected = network.run(inputs)
    int8.make_quantizable(network, Int8(layers=()))
    int8.set_observer_weight(network, 1)
    network.run(inputs)
    int8.set_observer_weight(network, 0)
    int8.enable(network, Int8(layers=tuple(int8.int8_layers(network))))
    found = Model(bundle_of(network, tmp_path / "m"), "onnxruntime", "cpu").run(inputs)
    assert 1e-5 < difference(found, expected, "rms") < 0.05  # rounded, but no more than that


def test_a_lazy_layer_is_refused_by_name():
    class Lazy(nn.Sequential):
        def __init__(self, cfg):
            super().__init__(nn.LazyLinear(cfg.classes))

    with pytest.raises(PointmillError, match="Lazy has a lazy layer"):
        plug_in(Lazy)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["10sweep", "10sweep_ampO2_ultra"])
def test_paddle3ds_nuscenes_configs_end_in_a_bundle(name, shared, drives, tmp_path):
    config = next(shared.glob(f"data/configs/**/centerpoint_pillars_02voxel_nuscenes_{name}.yml"))
    settings = {f"data.{split}": [{"path": str(drives / split)}] for split in ("train", "val")}
    settings |= {"training.crop": 10, "dataloader.batchsize": 1, "training.augmentation.paste": 0}
    run = pointmill.train(config, out=tmp_path, steps=1, classes=["Car"], settings=settings)
    assert pointmill.Predictor(run.model_dir).spec.network.output_stride == 4


def test_a_reused_trace_gives_the_graph_that_a_new_one_would(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "_TRACED", {})
    fresh = bundle_of(segmenter(seed=1, **TINY), tmp_path / "fresh") / "model.onnx"
    monkeypatch.setattr(torch.onnx, "export", None)
    other = bundle_of(segmenter(seed=2, **TINY), tmp_path / "other") / "model.onnx"
    again = bundle_of(segmenter(seed=1, **TINY), tmp_path / "again") / "model.onnx"
    assert again.read_bytes() == fresh.read_bytes() != other.read_bytes()


def by_size(x, y, inputs):
    return x if x.shape[0] > 3000 else -x


def hidden_by_zeros():
    kind = two_levels(by_size)
    build = kind.__init__

    def start_at_zero(self, cfg):
        build(self, cfg)
        nn.init.zeros_(self.classes.weight)

    kind.__init__ = start_at_zero
    return kind


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (two_levels(lambda x, *_: x if x.sum() > 0 else -x), r"tiny.py:\d+.*torch.where"),
        (two_levels(lambda x, *_: functional.dropout(x)), "other results each time"),
        (two_levels(lambda x, y, inputs: y[inputs["parent2"]]), "KeyError 'parent2'.*`widths`"),
        (two_levels(lambda x, *_: x.double().tan().float()), "onnxruntime.*Tan.*other operators"),
        (hidden_by_zeros(), r"ONNX: onnxruntime on cpu does not give .* a branch in Python"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_no_run(network, message, train, tmp_path, capsys):
    with pytest.raises(PointmillError, match=f"^Mine cannot be .*{message}.* Nothing was trained"):
        train(network)
    assert not (tmp_path / "run").exists()
    assert "torch.ops" not in capsys.readouterr().err


@pytest.mark.parametrize("data", ["small_survey", "drives"])
def test_a_built_in_network_is_checked_too(data, request, cli, tmp_path, monkeypatch):
    break_the_exporter(monkeypatch)
    status, _, said = cli("train", request.getfixturevalue(data), "--out", tmp_path / "run")
    assert (status, "(no such luck)" in said, "Nothing was trained" in said) == (2, True, True)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_refusal_spares_the_run_to_overwrite_and_stops_quantize(train, tmp_path, monkeypatch):
    run = train()
    before = contents(run.folder)
    break_the_exporter(monkeypatch)
    with pytest.raises(PointmillError, match="Nothing was trained"):
        train(overwrite=True)
    assert contents(run.folder) == before
    with pytest.raises(PointmillError, match=r"DeLA in int8 cannot be .* Nothing was trained"):
        pointmill.quantize(run.folder, out=tmp_path / "int8", steps=1000, settings=ONE_BATCH)
    assert not (tmp_path / "int8").exists()


@pytest.mark.slow
def test_a_refusal_ends_every_process(train, tmp_path):
    with pytest.raises(PointmillError, match="other results each time"):
        train(plug_ins.Restless, processes=2)
    assert not (tmp_path / "run").exists()


def test_a_failure_after_training_says_where_the_weights_are(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        late = SimpleNamespace(on_step=lambda _: break_the_exporter(patch))
        with pytest.raises(PointmillError, match=r"luck.*safe in .*best\.pt.*pointmill export"):
            train(callbacks=[late])
    model = pointmill.export(tmp_path / "run", tmp_path / "run/model")
    assert list(pointmill.Predictor(model).classes) == list(CLASSES)


def test_the_check_takes_nothing_from_a_time_budget(train, without_export, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0.0)
    for module in ("worker", "trainer", "budget"):
        monkeypatch.setattr(f"pointmill.training.{module}.time", clock)
    monkeypatch.setattr("pointmill.api.train.monotonic", clock.monotonic)

    def wait(seconds):
        clock.now += seconds

    monkeypatch.setattr(export, "require_exportable", lambda _: wait(1000))
    run = train(steps=None, time=60, callbacks=[SimpleNamespace(on_step=lambda _: wait(20))])
    assert Checkpoint.load(run.folder / "checkpoints/last.pt").step == 4


@pytest.mark.slow
def test_export_takes_the_class_that_train_did(train, small_survey, tmp_path, monkeypatch):
    kind = two_levels(lambda x, y, inputs: x + y[inputs["parent1"]])
    run = train(kind, loss=nn.CrossEntropyLoss(), transforms=[plug_ins.stretch])
    monkeypatch.setattr(NETWORK_REGISTRY, "_registered", {})
    assert pointmill.evaluate(run.folder, small_survey / "val").points > 1000
    with pytest.raises(PointmillError, match="give its class as `network`"):
        pointmill.export(run.folder, tmp_path / "again")
    with pytest.raises(PointmillError, match=r"with network\.name=Mine, not TinyConv"):
        pointmill.export(run.folder, tmp_path / "again", network=plug_ins.TinyConv)
    changed = type("Mine", (plug_ins.TinyConv,), {})
    with pytest.raises(PointmillError, match=r"do not fit the class Mine \(Missing key"):
        pointmill.export(run.folder, tmp_path / "again", network=changed)
    NETWORK_REGISTRY.register(changed)  # what is given comes first
    again = pointmill.export(run.folder, tmp_path / "again", network=kind)
    assert (again / "model.onnx").read_bytes() == (run.model_dir / "model.onnx").read_bytes()


@pytest.mark.slow
def test_quantize_takes_the_objects_that_train_did(train, tmp_path, monkeypatch, caplog):
    seen = []

    def watch(crop, rng):
        seen.append(len(crop["xyz"]))
        return crop

    class Mine(two_levels(lambda x, y, inputs: x + y[inputs["parent1"]])):
        def forward(self, inputs):
            return super().forward(inputs).to(self.classes.weight.dtype)

    run = train(Mine, loss=nn.CrossEntropyLoss(), transforms=[watch])
    monkeypatch.setattr(NETWORK_REGISTRY, "_registered", {})
    monkeypatch.setattr("pointmill.api.quantize.record_tradeoff", lambda *_: None)
    seen.clear()
    own = {"out": tmp_path / "int8", "network": Mine, "transforms": [watch]}
    stopper = SimpleNamespace(on_step=lambda event: event.stop())
    caplog.set_level("INFO", "pointmill")
    pointmill.quantize(run.folder, steps=3, settings=ONE_BATCH, callbacks=[stopper], **own)
    assert seen
    assert "the same call of pointmill.quantize" in caplog.text
    small = pointmill.quantize(run.folder, resume=True, **own)
    last = Checkpoint.load(small.folder / "checkpoints/last.pt")
    assert (last.step, bool(last.spec["int8"]["layers"])) == (3, True)
    again = pointmill.export(small.folder, tmp_path / "again", network=Mine)
    assert (again / "model.onnx").read_bytes() == (small.model_dir / "model.onnx").read_bytes()
    tuned = train(Mine, out=tmp_path / "tuned", init=run.folder)
    assert Checkpoint.load(tuned.folder / "checkpoints/last.pt").spec["network"]["name"] == "Mine"
