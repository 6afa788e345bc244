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
from pointmill.networks.network import TaskNetwork, tensors_of
from pointmill.training.calibration import quantized
from pointmill.training.distributed import DistributedContext
from pointmill.training.task import get_training
from pointmill.training.tensorboard import TensorBoardLogger
from pointmill.training.trainer import Validation

_CHECKS = 3  # batches
_LOSS_SCALE = 100  # so that the progress line has digits to show


class QatDistillation:
    """The int8 network learns to give the outputs of its float original.

    Learning from the labels again would also move it in ways that have nothing to do with rounding.
    """

    def __init__(
        self,
        lesson_for: Callable[[TaskNetwork], Any],
        original: TaskNetwork,
        resumed: TaskNetwork | None,
        loader: DataLoader[Any],
        settings: Quantization,
        team: DistributedContext,
    ) -> None:
        self._original = lesson_for(original.eval())
        first = islice(endless(loader, 0), settings.batches)
        batches, self._team = list(map(self._original.inputs, first)), team
        self._checks = batches[:_CHECKS]

        def calibrate() -> TaskNetwork:
            probe = get_training(original.spec.TASK).probes(original.spec).larger
            return quantized(original, batches, tensors_of(probe, team.device), settings).cpu()

        network = resumed or team.run_on_main(calibrate)
        self._own = lesson_for(network.train())
        self.network, self.checkpoint = self._own.network, self._own.checkpoint

    def loss(self, network: nn.Module, batch: Any) -> Tensor:
        with torch.no_grad():
            expected = self._original.network(inputs := self._own.inputs(batch))
        loss: Tensor = _LOSS_SCALE * self.network.discrepancy(network(inputs), expected)
        return loss

    def validate(self, board: TensorBoardLogger, step: int) -> Validation:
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
        return float(self._original.validate(TensorBoardLogger(None, Summary()), 0).score)
