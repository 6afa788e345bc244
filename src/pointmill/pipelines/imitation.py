"""Quantisation-aware training, as a lesson on top of any task's own."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pointmill.config.quantization import Quantization
from pointmill.config.training import Summary
from pointmill.loaders.sampling import endless
from pointmill.networks.network import Net, tensors_of
from pointmill.pipelines.task import task_named
from pointmill.training.board import Board
from pointmill.training.calibration import quantized
from pointmill.training.loop import Validation
from pointmill.training.team import Team

_CHECKS = 3  # batches
_LOSS_SCALE = 100  # so that the progress line has digits to show


class Imitation:
    """The int8 network learns to give the outputs of its float original.

    Learning from the labels again would also move it in ways that have nothing to do with rounding.
    """

    def __init__(
        self,
        lesson_for: Callable[[Net], Any],
        original: Net,
        resumed: Net | None,
        loader: DataLoader[Any],
        settings: Quantization,
        team: Team,
    ) -> None:
        self._original = lesson_for(original.eval())
        first = islice(endless(loader, 0), settings.batches)
        batches, self._team = list(map(self._original.inputs, first)), team
        self._checks = batches[:_CHECKS]

        def calibrate() -> Net:
            probe = task_named(original.spec.TASK).probes(original.spec).larger
            return quantized(original, batches, tensors_of(probe, team.device), settings).cpu()

        network = resumed or team.decide(calibrate)
        self._own = lesson_for(network.train())
        self.network, self.checkpoint = self._own.network, self._own.checkpoint

    def loss(self, network: nn.Module, batch: Any) -> Tensor:
        with torch.no_grad():
            expected = self._original.network(inputs := self._own.inputs(batch))
        loss: Tensor = _LOSS_SCALE * self.network.discrepancy(network(inputs), expected)
        return loss

    def validate(self, board: Board, step: int) -> Validation:
        """The best weights are the closest: a task's score is too noisy to tell them apart."""
        own, pair = self._own.validate(board, step), (self.network, self._original.network)
        with torch.no_grad():
            gaps = [self.network.discrepancy(*(n(inputs) for n in pair)) for inputs in self._checks]
        gap = float(self._team.total(np.array([float(sum(gaps))]))[0])
        scores = {"float32": self._original_score, "int8": own.score}
        summary = f"{own.summary}, discrepancy {gap / len(gaps) / self._team.ranks.size:.2g}"
        return replace(own, score=-gap, summary=summary, metrics=own.metrics | {"scores": scores})

    @cached_property
    def _original_score(self) -> float:
        return float(self._original.validate(Board(None, Summary()), 0).score)
