"""A user's loss, which may have weights of its own."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from pointmill.config.training import PlugIn
from pointmill.errors import PointmillError
from pointmill.networks import LOSS_REGISTRY


def takes_batch(name: str) -> bool:
    """Whether a registered loss is one of `(outputs, batch)`, which its last name tells."""
    kind: Any = LOSS_REGISTRY.get(name)
    call = getattr(kind, "forward", kind.__call__ if inspect.isclass(kind) else kind)
    try:
        return "batch" in inspect.signature(call).parameters
    except ValueError:  # a built-in function has no signature
        return False


class PlugInLoss(nn.Module):
    """A registered loss, with the same first weights in every process."""

    def __init__(self, given: PlugIn, seed: int, *arguments: str) -> None:
        super().__init__()
        self.name = given.name
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.loss = LOSS_REGISTRY.build(
                given.name, given.options, *arguments or ("outputs", "batch")
            )

    def forward(self, *arguments: Any) -> Tensor:
        value = self.loss(*arguments)
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise PointmillError(
                f"The loss {self.name} must return a tensor of one number, with gradient."
            )
        return value.reshape(())
