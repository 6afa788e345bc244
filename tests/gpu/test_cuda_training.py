"""Training on a real GPU, checked against the CPU. `make test-gpu` runs these."""

import numpy as np
import pytest
import shapely
import torch

import pointmill
from pointmill import PointmillError
from pointmill.datasets.simulated import simulate
from pointmill.formats import write
from pointmill.networks.gathering import gather_max
from pointmill.networks.network import tensors_of
from pointmill.runtime.bundle import BUILT_IN
from pointmill.segmentation.config import PRESETS
from pointmill.segmentation.train.task import TRAINING
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.weights import load_network
from tests.clouds import CLASSES, TINY, write_fixes
from tests.gpu.agreement import share_alike

pytestmark = pytest.mark.gpu


def progress_of(folder):
    return Checkpoint.load(folder / "checkpoints/last.pt").training["progress"]


def gradients(network, inputs, device):
    logits = network.to(device)(tensors_of(inputs, device))
    parts = torch.autograd.grad(logits.square().mean(), list(network.parameters()))
    return torch.cat([part.flatten() for part in parts]).cpu()


def test_gathering_gives_the_values_and_gradients_of_the_cpu():
    torch.manual_seed(0)
    x, table, weights = torch.randn(500, 48), torch.randint(500, (700, 9)), torch.randn(700, 48)
    found = []
    for device in ("cuda", "cpu"):
        own = x.to(device).requires_grad_()
        best = gather_max(own, table.int().to(device))
        found.append([best.cpu(), torch.autograd.grad(best, own, weights.to(device))[0].cpu()])
    torch.testing.assert_close(*found)


def test_training_on_a_gpu(survey, tmp_path):
    run = pointmill.train(survey, out=tmp_path, classes=CLASSES, steps=200, device="cuda")
    assert run.metrics["miou"] > 90


@pytest.mark.parametrize("name", PRESETS)
def test_each_network_learns_and_then_runs_as_on_the_cpu(name, survey, town, tmp_path):
    settings = {"network.name": name}
    run = pointmill.train(
        survey, out=tmp_path, classes=CLASSES, steps=150, device="cuda", settings=settings
    )
    assert run.metrics["miou"] > 80
    network = load_network(run.model_dir)
    inputs = TRAINING.probes(network.spec).small
    ours, reference = (gradients(network, inputs, device) for device in ("cuda", "cpu"))
    assert (ours - reference).norm() < 0.01 * reference.norm()
    assert share_alike(run.model_dir, town) > 0.999


@pytest.mark.parametrize("name", ["CenterPoint", "PointPillars"])
def test_each_detector_learns_is_quantised_and_runs_as_on_the_cpu(name, drives, tmp_path):
    settings = {"network.name": name, "training.crop": 20}
    run = pointmill.train(drives, out=tmp_path / "a", steps=120, device="cuda", settings=settings)
    losses = progress_of(tmp_path / "a")["history"]["train/loss"][1]
    assert losses[-1] < 0.7 * losses[0]
    int8 = pointmill.quantize(tmp_path / "a", out=tmp_path / "b", steps=5, device="cuda")
    for model, tolerance in ((run.model_dir, 0.01), (int8.model_dir, 0.1)):
        best = [
            [max((box.score for box in r.boxes), default=0) for r in predictor(drives / "val")]
            for device in ("cuda", "cpu")
            for predictor in [pointmill.Predictor(model, device=device, score_threshold=0.05)]
        ]
        assert max(best[1]) > 0.1
        assert best[0] == pytest.approx(best[1], abs=tolerance)


@pytest.mark.parametrize("steps", [None, 20])
def test_a_segmenter_is_quantised(steps, survey, town, tmp_path):
    pointmill.train(survey, out=tmp_path / "a", classes=CLASSES, steps=80, device="cuda")
    run = pointmill.quantize(tmp_path / "a", out=tmp_path / "b", steps=steps, device="cuda")
    assert run.metrics["scores"]["int8"] > run.metrics["scores"]["float32"] - 2
    assert share_alike(run.model_dir, town) > 0.99


@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_run_is_resumed_on_either_device(devices, small_survey, tmp_path):
    arguments = {"out": tmp_path, "classes": CLASSES, "steps": 40, "resume": True}
    settings = TINY | {"dataloader.num_workers": 1}
    stopped = settings | {"training.stop_at": 20}
    pointmill.train(small_survey, device=devices[0], settings=stopped, **arguments)
    before = progress_of(tmp_path)
    pointmill.train(small_survey, device=devices[1], settings=settings, **arguments)
    after = progress_of(tmp_path)
    assert (before["step"], after["step"]) == (20, 40)
    assert after["loss"] < before["loss"]


@pytest.mark.usefixtures("without_export")
def test_an_anchored_model_keeps_its_answers(small_survey, tmp_path):
    first = load_network(BUILT_IN / "aerial")
    arguments = {"init": "aerial", "classes": first.spec.classes, "steps": 20, "device": "cuda"}
    pointmill.train(small_survey, out=tmp_path, settings={"training.anchor": 20}, **arguments)
    inputs = TRAINING.probes(first.spec).larger
    networks = first, load_network(tmp_path / "checkpoints/last.pt")
    assert np.mean(np.equal(*(n.run(inputs)["logits"].argmax(axis=1) for n in networks))) > 0.9


@pytest.mark.usefixtures("without_export")
def test_corrections_are_learnt(tmp_path):
    write(tmp_path / "tiles/a.laz", cloud := simulate(80, 6, 0))
    square = shapely.box(*cloud.xyz[:, :2].min(axis=0), *cloud.xyz[:, :2].mean(axis=0))
    fixes = write_fixes(tmp_path / "a.geojson", (square, {"class": 64, "from_class": 2}))
    arguments = {"init": "aerial", "fixes": fixes, "steps": 60, "device": "cuda"}
    pointmill.train(tmp_path / "tiles", out=tmp_path / "run", **arguments)
    metrics = Checkpoint.load(tmp_path / "run/checkpoints/last.pt").metrics
    assert metrics["corrections_learnt"] > 20


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("device", "processes"), [("cuda:1", 1), ("cuda", 2)])
def test_a_second_gpu_is_used(device, processes, survey, town, tmp_path):
    run = pointmill.train(
        survey, out=tmp_path, classes=CLASSES, steps=150, device=device, processes=processes
    )
    assert run.metrics["miou"] > 80
    assert share_alike(run.model_dir, town, "cuda:1") > 0.999


def test_more_processes_than_gpus_are_refused(small_survey, tmp_path):
    count = torch.cuda.device_count()
    with pytest.raises(PointmillError, match=f"sees {count} CUDA device"):
        pointmill.train(small_survey, out=tmp_path, steps=1, device="cuda", processes=count + 1)
