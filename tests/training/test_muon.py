import pytest
import torch

from pointmill.training.optimizer import Muon


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (16, 4, 3, 3)])
def test_steps_agree_with_pytorchs_own_muon(shape):
    """PyTorch's works in bfloat16 and on matrices only, so it agrees to a few percent."""
    starts, *steps = torch.randn((6, 2, *shape), generator=torch.Generator().manual_seed(0))
    ours = [torch.nn.Parameter(start.clone()) for start in starts]
    theirs = [torch.nn.Parameter(start.flatten(1).clone()) for start in starts]
    optimizer = Muon(ours, weight_decay=0.1)
    optimizer.param_groups[0].update(lr=0.02, momentum=0.9)
    peer = torch.optim.Muon(theirs, 0.02, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for gradients in steps:
        for own, other, gradient, size in zip(ours, theirs, gradients, (1, 100), strict=True):
            own.grad, other.grad = size * gradient, size * gradient.flatten(1)
        optimizer.step()
        peer.step()
    for own, other, start in zip(ours, theirs, starts, strict=True):
        assert (own.flatten(1) - other).norm() < 0.03 * (other - start.flatten(1)).norm()


def test_decay_towards_the_start_outlasts_a_resume():
    first = Muon([torch.nn.Parameter(torch.ones(16, 16))], weight_decay=0.5, to_start=True)
    moved = torch.nn.Parameter(torch.full((16, 16), 3.0))
    resumed, moved.grad = Muon([moved], weight_decay=0.5, to_start=True), torch.zeros(16, 16)
    resumed.load_state_dict(first.state_dict())
    resumed.param_groups[0].update(lr=1, momentum=0.9)
    resumed.step()
    assert moved.unique().tolist() == [2]
