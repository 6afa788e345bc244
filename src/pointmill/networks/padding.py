"""Rounding a batch's lengths up, so that a CPU meets the same few shapes again and again.

For bfloat16, oneDNN compiles a kernel for each new shape, which takes as long as it then saves.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_LENGTHS_PER_DOUBLING = 4  # more would overflow oneDNN's cache of kernels
_STRIDE = 7919  # a prime, which spreads the copies over the batch


def padded(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inputs with copies of some rows at their ends. Those of one length get the same rows.

    No table points to a copy, and BatchNorm sees a fair sample in them.
    """
    return {name: torch.cat([own, own[_copies(len(own))]]) for name, own in inputs.items()}


def _copies(length: int) -> Tensor:
    step = max((1 << length.bit_length()) // (2 * _LENGTHS_PER_DOUBLING), 1)
    return torch.arange(-length % step) * _STRIDE % max(length, 1)
