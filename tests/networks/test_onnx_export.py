import numpy as np
import pytest
import torch

import pointmill
from pointmill.runtime import Model
from pointmill.segmentation.features import concatenate, network_inputs
from pointmill.segmentation.tiling import Patch
from pointmill.training.weights import load_network
from tests.clouds import CLASSES


@pytest.fixture(scope="module", params=["DeLA", "RandLANet"])
def bundle(request, tmp_path_factory, small_survey):
    if request.param == "DeLA":
        return request.getfixturevalue("model")
    settings = {"network.name": "RandLANet", "network.widths": [8, 16], "training.consistency": 0}
    out = tmp_path_factory.mktemp("randla")
    run = pointmill.train(small_survey, out=out, classes=CLASSES, steps=40, settings=settings)
    assert run.metrics["iou"]["ground"] > 80
    return run.model_dir


@pytest.fixture(scope="module")
def trained(bundle):
    network = load_network(bundle)

    def logits(inputs):
        with torch.no_grad():
            return network({name: torch.from_numpy(a) for name, a in inputs.items()}).numpy()

    return network.spec, logits


def random_inputs(count, spec):
    rng = np.random.default_rng(count)
    xyz = (rng.uniform(-1, 1, (count, 3)) * [count**0.33, count**0.33, 2]).astype(np.float32)
    sizes = 5, spec.context_heights, spec.context_odds
    fields, heights, odds = (rng.random((rows, count), np.float32) for rows in sizes)
    return network_inputs(Patch(xyz, fields, heights, odds, np.zeros(count, np.uint8), count), spec)


@pytest.mark.parametrize("count", [1, 17, 4_097, 100_000])
def test_one_graph_matches_pytorch_at_any_point_count(trained, bundle, count):
    spec, logits = trained
    inputs = random_inputs(count, spec)
    exported = Model(bundle, "onnxruntime", "cpu").run(inputs)["logits"]
    assert exported.shape == (count, 3)
    np.testing.assert_allclose(exported, logits(inputs), atol=2e-3)


def test_a_batch_gives_what_its_crops_give_alone(trained):
    spec, logits = trained
    crops = [random_inputs(count, spec) for count in (300, 1, 2000)]
    alone = np.vstack([logits(crop) for crop in crops])
    np.testing.assert_allclose(logits(concatenate(crops)), alone, atol=1e-3)
