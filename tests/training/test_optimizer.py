import pytest
import torch

from pointmill.config import training
from pointmill.training.optimizer import Optimizer, orthogonalize

RATES, MOMENTA, GRADIENTS, DECAY = [0.1, 0.05, 0.2], [0.95, 0.9, 0.85], [1.0, -2.0, 0.5], 0.1


def by_formula(kind):
    weight, first, second = 1.0, 0.0, 0.0
    for t, (rate, beta, gradient) in enumerate(zip(RATES, MOMENTA, GRADIENTS, strict=True), 1):
        if kind in ("AdamW", "OneCycleAdam"):
            weight *= 1 - rate * DECAY
        else:
            gradient += DECAY * weight
        if "Adam" in kind:
            first, second = beta * first + (1 - beta) * gradient, 0.99 * second + 0.01 * gradient**2
            weight -= rate * first / (1 - beta**t) / (second / (1 - 0.99**t)) ** 0.5
        else:
            first = beta * first * (kind == "Momentum") + gradient
            weight -= rate * first
    return weight


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "OneCycleAdam", "Momentum", "SGD"])
def test_three_steps_follow_the_formula(kind):
    network = torch.nn.PReLU(init=1.0)
    settings = training.Optimizer(type=kind, weight_decay=DECAY, beta2=0.99, clip_norm=None)
    optimizer = Optimizer(network, settings)
    for rate, momentum, gradient in zip(RATES, MOMENTA, GRADIENTS, strict=True):
        network.weight.grad = torch.tensor([gradient])
        optimizer.step(rate, momentum)
    assert network.weight.item() == pytest.approx(by_formula(kind), rel=1e-5)


def test_the_gradient_is_clipped_by_its_norm():
    network = torch.nn.PReLU(2, init=0.0)
    network.weight.grad = torch.tensor([30.0, 40.0])
    Optimizer(network, training.Optimizer(type="SGD", clip_norm=5)).step(1, 0)
    assert network.weight.tolist() == pytest.approx([-3, -4])


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalizing_keeps_the_directions_and_evens_their_lengths(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize(matrix[None])[0] @ right.T
    torch.testing.assert_close(core, torch.eye(16), atol=0.35, rtol=0)
