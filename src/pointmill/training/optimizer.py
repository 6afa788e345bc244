"""Muon (Jordan et al., 2024) for the hidden weight matrices, and Adam for the rest."""

import torch
from torch import Tensor, nn

_SMALLEST_SIDE = 16  # of a hidden matrix; thinner ones take positions in or give classes out
_MOMENTUM = 0.9
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ADAM_STEP = 0.2  # the usual RMS of an Adam update; matching it lets one learning rate serve both


class Optimizer:
    """`torch.optim.Muon` works in bfloat16, which most CPUs emulate slowly, so this is float32."""

    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        parameters = list(network.parameters())
        hidden = [p for p in parameters if p.ndim == 2 and min(p.shape) >= _SMALLEST_SIDE]
        self._momenta = {matrix: torch.zeros_like(matrix) for matrix in hidden}
        self._adam = torch.optim.Adam([p for p in parameters if p not in self._momenta], fused=True)
        self._weight_decay = weight_decay

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        for matrix, momentum in self._momenta.items():
            if matrix.grad is not None:
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                update = orthogonalize(matrix.grad.lerp(momentum, _MOMENTUM))
                matrix.mul_(1 - rate * self._weight_decay)
                matrix.sub_(update, alpha=rate * _ADAM_STEP * max(matrix.shape) ** 0.5)


def orthogonalize(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values brought close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x
