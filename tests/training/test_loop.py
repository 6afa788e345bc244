import math
from dataclasses import dataclass, field

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pointmill import PointmillError
from pointmill.config.experiment import Training
from pointmill.training.budget import Budget, rate_factor
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.loop import Outputs, Validation, fit, torch_device
from pointmill.training.optimizer import orthogonalize


@dataclass
class Scripted:
    """Learns the identity, with validation scores fixed in advance."""

    scores: list
    nan_at: int = -1
    network: torch.nn.Module = field(default_factory=lambda: torch.nn.Linear(16, 16))

    def loss(self, step):
        error = (self.network(torch.eye(16)) - torch.eye(16)).square().mean()
        return error * (math.nan if step == self.nan_at else 1)

    def validate(self):
        score = self.scores.pop(0)
        return Validation(score, "", {"score": score}, {"score": score})

    def checkpoint(self, step, metrics):
        return Checkpoint("scripted", {}, {}, step, metrics, self.network.state_dict())


@pytest.fixture
def outputs(tmp_path):
    return Outputs(tmp_path / "best.pt", tmp_path / "last.pt", tmp_path / "logs")


def test_the_loop_learns_and_keeps_the_best_weights_beside_the_last(outputs):
    lesson = Scripted([1, 2, 9, 4, 5, 6])
    before = lesson.loss(0).item()
    fit(lesson, Training(learning_rate=0.05), Budget(steps=200), outputs)
    assert lesson.loss(0).item() < before / 100
    best, last = Checkpoint.load(outputs.best), Checkpoint.load(outputs.last)
    assert (best.metrics, last.metrics, last.step) == ({"score": 9}, {"score": 6}, 200)
    assert not torch.equal(best.weights["weight"], last.weights["weight"])
    board = EventAccumulator(str(outputs.logs)).Reload()
    assert [event.value for event in board.Scalars("val/score")] == [1, 2, 9, 4, 5, 6]
    assert board.Scalars("train/loss")[-1].step == 200


def test_the_schedule_is_fitted_to_the_clock(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 130.0)
    assert Budget(deadline=220).progress(7, started=100) == 0.25
    assert Budget(deadline=90).progress(1, started=100) == 1
    assert [rate_factor(p) for p in (0, 0.04, 0.52, 1)] == pytest.approx([0.1, 1, 0.5, 0])


def test_a_nan_loss_stops_the_run_and_spares_the_checkpoint(outputs):
    with pytest.raises(PointmillError, match="nan at step 71"):
        fit(Scripted([1] * 6, nan_at=70), Training(), Budget(steps=100), outputs)
    assert Checkpoint.load(outputs.last).weights["weight"].isfinite().all()


def test_a_damaged_checkpoint_is_refused(outputs):
    Scripted([]).checkpoint(1, {}).save(outputs.best)
    whole = outputs.best.read_bytes()
    weights = Checkpoint.load(outputs.best).weights["weight"].numpy().tobytes()
    for content in (whole[:-99], whole.replace(weights, weights[::-1]), b"text"):
        outputs.best.write_bytes(content)
        with pytest.raises(PointmillError, match=r"best\.pt: damaged"):
            Checkpoint.load(outputs.best)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalizing_keeps_the_directions_and_evens_their_lengths(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize(matrix) @ right.T
    torch.testing.assert_close(core, torch.eye(16), atol=0.35, rtol=0)


def test_a_missing_gpu_is_an_error():
    with pytest.raises(PointmillError, match="cuda:99 is not there"):
        torch_device("gpu:99")
