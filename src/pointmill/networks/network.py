"""The base class of every task's networks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from pointmill.runtime.tensors import Arrays


class TaskNetwork(nn.Module):
    """A network with its spec. It maps `inputs`, a mapping of tensors, to a tensor or a tuple."""

    outputs: tuple[str, ...]  # their names
    is_plug_in = False  # whether its layers are a user's, which may not export

    def __init__(self, spec: Any) -> None:
        super().__init__()
        self.spec = spec
        self.side_multiples: dict[str, int] = {}  # by input: what divides the sides of that map

    def discrepancy(self, predicted: Any, expected: Any) -> torch.Tensor:
        """The distance between two outputs, in what matters to the task. Small ones add up."""
        raise NotImplementedError

    @torch.no_grad()
    def run(self, inputs: Arrays) -> Arrays:
        """Run on NumPy arrays, as an engine would run the exported graph."""
        device = next(self.parameters()).device
        results = as_tuple(self(tensors_of(inputs, device)))
        return {n: t.cpu().numpy() for n, t in zip(self.outputs, results, strict=True)}


def as_tuple(outputs: torch.Tensor | tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def further_discrepancy(
    predicted: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]
) -> torch.Tensor | float:
    """That of outputs whose meaning is not known: the squared error, over the squared values."""
    pairs = ((new.float(), old.float()) for new, old in zip(predicted, expected, strict=True))
    return sum((new - old).square().mean() / (old.square().mean() + 1e-6) for new, old in pairs)


def tensors_of(arrays: Mapping[str, Any], device: Any = "cpu") -> dict[str, torch.Tensor]:
    return {n: torch.as_tensor(array).to(device, non_blocking=True) for n, array in arrays.items()}
