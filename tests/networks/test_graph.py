import numpy as np
import pytest
import torch

from pointmill.config.experiment import Experiment
from pointmill.networks.dela import DeLA
from pointmill.runtime.bundle import Bundle
from pointmill.runtime.model import Model
from pointmill.tasks.segmentation.inputs import concatenate, network_inputs
from pointmill.tasks.segmentation.spec import SegmentationSpec
from pointmill.tasks.segmentation.survey import Patch
from pointmill.training.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def trained(run):
    checkpoint = Checkpoint.load(run.folder / "checkpoints/best.pt")
    spec = SegmentationSpec.model_validate(checkpoint.spec)
    network = DeLA(spec, Experiment.model_validate(checkpoint.experiment).network).eval()
    network.load_state_dict(checkpoint.weights)

    def logits(inputs):
        with torch.no_grad():
            return network({name: torch.from_numpy(a) for name, a in inputs.items()}).numpy()

    return spec, logits


def random_inputs(count, spec):
    rng = np.random.default_rng(count)
    xyz = (rng.uniform(-1, 1, (count, 3)) * [count**0.33, count**0.33, 2]).astype(np.float32)
    fields, heights = (rng.random((rows, count), np.float32) for rows in (5, 4))
    return network_inputs(Patch(xyz, fields, heights, np.zeros(count, np.uint8), count), spec)


@pytest.mark.parametrize("count", [1, 17, 4_097, 100_000])
def test_one_graph_matches_pytorch_at_any_point_count(trained, model, count):
    spec, logits = trained
    inputs = random_inputs(count, spec)
    exported = Model(Bundle.open(model), device="cpu").run(inputs)["logits"]
    assert exported.shape == (count, 3)
    np.testing.assert_allclose(exported, logits(inputs), atol=2e-3)


def test_a_batch_gives_what_its_crops_give_alone(trained):
    spec, logits = trained
    crops = [random_inputs(count, spec) for count in (300, 1, 2000)]
    alone = np.vstack([logits(crop) for crop in crops])
    np.testing.assert_allclose(logits(concatenate(crops)), alone, atol=1e-3)
