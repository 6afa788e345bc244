"""The channel-wise maximum over listed rows: the one operation that moves data between points."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointmill.geometry.jit import kernel


def gather_max(x: Tensor, table: Tensor) -> Tensor:
    """For N x C values and an M x k table of their rows, the M x C maximum of each list."""
    if x.requires_grad and x.device.type == "cpu" and not torch.compiler.is_compiling():
        return _FusedGatherMax.apply(x, table)
    return torch.nn.functional.embedding(table, x).amax(dim=1)


class _FusedGatherMax(torch.autograd.Function):
    """Keeps the winning row of each channel, where a plain gather would keep M x k x C values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor) -> Tensor:
        best = x.new_empty((len(table), x.shape[1]))
        ctx.winners, ctx.shape = torch.empty_like(best, dtype=torch.int32), x.shape
        _forward(x.detach().contiguous().numpy(), table.numpy(), best.numpy(), ctx.winners.numpy())
        return best

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].new_zeros(ctx.shape)
        _backward(gradients[0].contiguous().numpy(), ctx.winners.numpy(), total.numpy())
        return total, None


@kernel
def _forward(x: np.ndarray, table: np.ndarray, best: np.ndarray, winners: np.ndarray) -> None:
    for i in range(len(table)):
        row = table[i, 0]
        for c in range(x.shape[1]):
            best[i, c], winners[i, c] = x[row, c], row
        for slot in range(1, table.shape[1]):
            row = table[i, slot]
            for c in range(x.shape[1]):
                value, record = x[row, c], best[i, c]
                won = np.int32(value > record)  # arithmetic, so that the loop vectorises
                best[i, c] = max(value, record)
                winners[i, c] += won * (row - winners[i, c])


@kernel
def _backward(gradient: np.ndarray, winners: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(gradient)):
        for c in range(gradient.shape[1]):
            total[np.uint32(winners[i, c]), c] += gradient[i, c]
