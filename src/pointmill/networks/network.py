"""What the network of every task has."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pointmill.runtime.tensors import Arrays


class TaskNetwork(nn.Module):
    """It takes `inputs`, a mapping of tensors, and gives a tensor or a tuple of them."""

    outputs: tuple[str, ...]  # their names

    def __init__(self, spec: Any) -> None:
        super().__init__()
        self.spec = spec

    def discrepancy(self, found: Any, expected: Any) -> torch.Tensor:
        """Between two of its outputs, in what matters to the task. Small ones add up."""
        raise NotImplementedError

    @torch.no_grad()
    def run(self, inputs: Arrays) -> Arrays:
        """As an engine would run its graph."""
        device = next(self.parameters()).device
        results = self(tensors_of(inputs, device))
        results = results if isinstance(results, tuple) else (results,)
        return {n: t.cpu().numpy() for n, t in zip(self.outputs, results, strict=True)}


def tensors_of(arrays: Mapping[str, Any], device: Any = "cpu") -> dict[str, torch.Tensor]:
    return {n: torch.as_tensor(array).to(device, non_blocking=True) for n, array in arrays.items()}
