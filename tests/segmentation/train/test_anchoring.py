import pytest
import torch

import pointmill
from pointmill import PointmillError
from pointmill.config.experiment import experiment_of
from pointmill.runtime.bundle import BUILT_IN
from pointmill.segmentation.train.losses import drift
from pointmill.segmentation.train.task import _simulated_inputs
from pointmill.training.weights import load_network


def test_only_answers_that_the_label_agrees_with_are_held():
    before, now = torch.tensor([[20.0, 0, -torch.inf]]), torch.zeros(1, 3)
    labels = {"same": [1, 0, 0], "either": [1, 1, 0], "none": [0, 0, 0], "other": [0, 1, 0]}
    found = {k: drift(before, now, torch.tensor([v]).bool()).item() for k, v in labels.items()}
    held = dict.fromkeys(["same", "either", "none"], torch.tensor(3.0).log().item())
    assert found == pytest.approx(held | {"other": 0}, abs=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_anchored_model_strays_less_and_may_gain_a_class(small_survey, tmp_path, precision):
    first = load_network(BUILT_IN / "aerial")
    inputs = {k: torch.from_numpy(v) for k, v in _simulated_inputs(first.spec, 3000).items()}
    classes, strayed = first.spec.classes | {"rail": [10]}, {}
    for anchor in (1e-6, 20):
        settings = {"training.anchor": anchor, "training.precision": precision}
        out = tmp_path / str(anchor)
        pointmill.train(
            small_survey, out=out, init="aerial", classes=classes, steps=12, settings=settings
        )
        with torch.no_grad():
            logits = load_network(out / "checkpoints/last.pt")(inputs)[:, :-1]
            strayed[anchor] = first.discrepancy(logits, first(inputs))
    assert strayed[20] < strayed[1e-6] / 2


@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize(("init", "cause"), [(None, "Give --init"), ("aerial", "keep its class")])
def test_an_anchor_needs_a_model_and_all_its_classes(small_survey, tmp_path, init, cause):
    with pytest.raises(PointmillError, match=cause):
        pointmill.train(
            small_survey, out=tmp_path, init=init, steps=1, settings={"training.anchor": 1}
        )


def test_an_anchor_beside_corrections_is_refused():
    with pytest.raises(PointmillError, match="leave out `anchor`"):
        experiment_of({"training": {"anchor": 1, "fixes": "fixes.gpkg"}})
