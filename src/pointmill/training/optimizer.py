"""The optimisers. The default is Muon (Jordan et al., 2024), with Adam for what is no matrix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW

from pointmill.config import training

_SMALLEST_SIDE = 16  # of a hidden matrix; thinner ones take positions in or give classes out
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ADAM_STEP = 0.2  # the usual RMS of an Adam update; matching it lets one learning rate serve both


class Optimizer:
    """The optimiser that the settings name, with gradient clipping.

    It takes its learning rate and momentum at each step, so that schedules need no state.
    """

    def __init__(self, network: nn.Module, settings: training.Optimizer) -> None:
        self._parameters, self._settings = (
            [p for p in network.parameters() if p.requires_grad],
            settings,
        )
        adam: dict[str, Any] = {"eps": settings.epsilon, "fused": True}
        parameters, decay = self._parameters, settings.weight_decay
        self._optimizers: list[torch.optim.Optimizer]
        match settings.type:
            case "Muon":
                sides = {p: min(len(p), p[0].numel()) if p.ndim > 1 else 0 for p in parameters}
                hidden = {p: side >= _SMALLEST_SIDE for p, side in sides.items()}
                rest = Adam([{"params": [p for p in parameters if not hidden[p]]}], **adam)
                self._optimizers = [rest, Muon([p for p in parameters if hidden[p]], decay)]
            case "Adam":
                self._optimizers = [Adam(parameters, weight_decay=decay, **adam)]
            case "AdamW" | "OneCycleAdam":
                self._optimizers = [AdamW(parameters, weight_decay=decay, **adam)]
            case "Momentum" | "SGD":
                self._optimizers = [SGD(parameters, weight_decay=decay)]

    def step(self, learning_rate: float, momentum: float) -> None:
        if self._settings.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._settings.clip_norm, foreach=True)
        for optimizer in self._optimizers:
            group = optimizer.param_groups[0]
            group["lr"] = learning_rate
            if "betas" in group:
                group["betas"] = momentum, self._settings.beta2
            elif self._settings.type != "SGD":
                group["momentum"] = momentum
            optimizer.step()

    def state(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self._optimizers]

    def restore(self, state: list[dict[str, Any]]) -> None:
        for optimizer, saved in zip(self._optimizers, state, strict=True):
            optimizer.load_state_dict(saved)


class Muon(torch.optim.Optimizer):
    """The Muon optimiser, in the precision of the run.

    `torch.optim.Muon` always works in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, matrices: list[nn.Parameter], weight_decay: float) -> None:
        super().__init__([{"params": matrices}], {"lr": 0, "momentum": 0, "decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        group = self.param_groups[0]
        learning_rate, beta = group["lr"], group["momentum"]
        for matrix in group["params"]:
            if matrix.grad is not None:
                state = self.state[matrix]
                state.setdefault("momentum", torch.zeros_like(matrix)).lerp_(matrix.grad, 1 - beta)
                update = orthogonalize(matrix.grad.lerp(state["momentum"], beta).flatten(1))
                size = learning_rate * _ADAM_STEP * max(update.shape) ** 0.5
                matrix.mul_(1 - learning_rate * group["decay"])
                matrix.sub_(update.reshape(matrix.shape), alpha=size)


def orthogonalize(matrix: Tensor) -> Tensor:
    """The matrix with the same singular vectors, and singular values brought close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x
