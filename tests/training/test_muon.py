import pytest
import torch

from pointmill.training.optimizer import Muon


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (16, 4, 3, 3)])
def test_steps_agree_with_pytorchs_own_muon(shape):
    """PyTorch's works in bfloat16 and on matrices only, so it agrees to a few percent."""
    start, *gradients = torch.randn((6, *shape), generator=torch.Generator().manual_seed(0))
    ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.flatten(1).clone())
    optimizer = Muon([ours], weight_decay=0.1)
    optimizer.param_groups[0].update(lr=0.02, momentum=0.9)
    peer = torch.optim.Muon([theirs], 0.02, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.clone(), gradient.flatten(1).clone()
        optimizer.step()
        peer.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * (theirs - start.flatten(1)).norm()
