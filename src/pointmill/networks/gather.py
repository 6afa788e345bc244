"""The channel-wise maximum over listed rows: the one operation that moves data between points."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pointmill.geometry.jit import kernel
from pointmill.networks.rounded import as_picture, from_picture, is_rounded, moved


def gather_max(x: Tensor, table: Tensor) -> Tensor:
    """For N x C values and an M x k table of their rows, the M x C maximum of each list."""
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        return moved(_FusedGatherMax.apply(x.float(), table), x)
    listed = functional.embedding(table, x)
    if not is_rounded(x):
        return listed.amax(dim=1)
    # On bytes, onnxruntime's MaxPool is vectorised, and its ReduceMax is not.
    pooled = functional.max_pool2d(as_picture(listed), (1, table.shape[1]))
    return moved(from_picture(pooled, 3).squeeze(1), x)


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
    """Three rows at a time, in a form that LLVM vectorises: six times as fast as one by one."""
    last = table.shape[1] - 1
    for i in range(len(table)):
        records, holders = best[i], winners[i]
        for c in range(x.shape[1]):
            records[c], holders[c] = -np.inf, table[i, 0]
        for slot in range(0, last + 1, 3):
            p = table[i, slot]
            q = table[i, min(slot + 1, last)]
            r = table[i, min(slot + 2, last)]
            row_p, row_q, row_r = x[p], x[q], x[r]
            for c in range(x.shape[1]):
                at_p, at_q, at_r = row_p[c], row_q[c], row_r[c]
                record, holder = records[c], holders[c]
                holder, record = p if at_p > record else holder, max(record, at_p)
                holder, record = q if at_q > record else holder, max(record, at_q)
                holder, record = r if at_r > record else holder, max(record, at_r)
                records[c], holders[c] = record, holder


@kernel
def _backward(gradient: np.ndarray, winners: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(gradient)):
        for c in range(gradient.shape[1]):
            total[np.uint32(winners[i, c]), c] += gradient[i, c]
