"""The channel-wise maximum over listed rows: the one operation that moves data between points."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pointmill.geometry.jit import kernel
from pointmill.networks.int8 import from_nchw, is_rounded, moved, to_nchw


def gather_max(x: Tensor, table: Tensor) -> Tensor:
    """For N x C values and an M x k table of their rows, the M x C maximum of each list."""
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        return moved(_FusedGatherMax.apply(x.float(), table), x)
    listed = functional.embedding(table, x)
    if not is_rounded(x):
        return listed.amax(dim=1)
    # On bytes, onnxruntime's MaxPool is vectorised, and its ReduceMax is not.
    pooled = functional.max_pool2d(to_nchw(listed), (1, table.shape[1]))
    return moved(from_nchw(pooled, 3).squeeze(1), x)


class _FusedGatherMax(torch.autograd.Function):
    """`gather_max` and its gradient as CPU kernels.

    It keeps the winning row of each channel, where a plain gather would keep M x k x C values.
    """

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
    """Find the maxima and their rows.

    It takes three rows at a time, in a form that LLVM vectorises: six times as fast as one by
    one.
    """
    last = table.shape[1] - 1
    for i in range(len(table)):
        maxima, argmax = best[i], winners[i]
        for c in range(x.shape[1]):
            maxima[c], argmax[c] = -np.inf, table[i, 0]
        for slot in range(0, last + 1, 3):
            p = table[i, slot]
            q = table[i, min(slot + 1, last)]
            r = table[i, min(slot + 2, last)]
            row_p, row_q, row_r = x[p], x[q], x[r]
            for c in range(x.shape[1]):
                at_p, at_q, at_r = row_p[c], row_q[c], row_r[c]
                maximum, winner = maxima[c], argmax[c]
                winner, maximum = p if at_p > maximum else winner, max(maximum, at_p)
                winner, maximum = q if at_q > maximum else winner, max(maximum, at_q)
                winner, maximum = r if at_r > maximum else winner, max(maximum, at_r)
                maxima[c], argmax[c] = maximum, winner


@kernel
def _backward(gradient: np.ndarray, winners: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(gradient)):
        for c in range(gradient.shape[1]):
            total[np.uint32(winners[i, c]), c] += gradient[i, c]
