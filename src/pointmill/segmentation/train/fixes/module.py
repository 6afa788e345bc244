"""The loss and the validation of a run that learns from corrections."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pointmill.networks.layers import freeze_norms
from pointmill.segmentation.config import SegmentationExperiment
from pointmill.segmentation.train.fixes.data import SIMULATED, STAND_IN, UNSURE, Corrected
from pointmill.segmentation.train.module import Batch, SegmentationModule, Window
from pointmill.segmentation.train.segmenter import Segmenter
from pointmill.training.distributed import DistributedContext
from pointmill.training.task import Validation
from pointmill.training.tensorboard import TensorBoardLogger

_CORRECTED_WEIGHT, _SIMULATED_WEIGHT = 2.0, 6.0  # against a stand-in's 1
# How much of its probability a stand-in gets from a class that corrections turn its own into. This
# bounds what it can hold against them, since it may be the same error (Patrini et al., 2017).
_DOUBT = 0.2


class CorrectionModule(SegmentationModule):
    """The `TrainingModule` for corrections. Its logits have the biases that prediction adds."""

    def __init__(
        self,
        experiment: SegmentationExperiment,
        network: Segmenter,
        val: Sequence[DataLoader[Any]],
        dist: DistributedContext,
    ) -> None:
        super().__init__(experiment, network, val, dist)
        wrapper: Any = val[0].dataset
        data: Corrected = wrapper.dataset
        self._teacher = data.model.to(dist.device)
        self._known = len(data.model.spec.classes)  # the new classes come after these
        biases = [network.spec.class_bias.get(name, 0.0) for name in self._classes.names]
        self._bias = torch.tensor(biases, device=dist.device)
        index, may_be = self._classes.index_of_code, np.zeros((len(biases),) * 2, np.float32)
        for fix in data.fixes.polygons:
            before = index[list(fix.from_codes)] if fix.from_codes else np.arange(len(biases))
            may_be[before[before >= 0], index[fix.code]] = _DOUBT
        np.fill_diagonal(may_be, 1)
        self._may_be = torch.from_numpy(may_be).to(dist.device).log()
        self._tallies: list[np.ndarray] = []

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        freeze_norms(network)  # a few crops must not set the statistics for all surveys
        inputs, marks = self.inputs(batch), batch["marks"].to(self._dist.device).long()
        logits = network(inputs).float()[: len(marks)] + self._bias
        self._latest = (batch, logits.detach() - self._bias)
        logs = logits.log_softmax(dim=1)

        corrected = marks < STAND_IN
        total = -_CORRECTED_WEIGHT * logs[corrected].gather(1, marks[corrected, None]).sum()
        stands_in = ~corrected & (marks < SIMULATED)
        may_be = self._may_be[marks[stands_in] - STAND_IN]
        total = total - (logs[stands_in] + may_be).logsumexp(dim=1).sum()
        if (simulated := (marks >= SIMULATED) & (marks < UNSURE)).any():
            with torch.no_grad():
                before = self._teacher(inputs).float()[: len(marks)] + self._bias[: self._known]
            total = total + _SIMULATED_WEIGHT * self._drift(before[simulated], logs[simulated])
        return total / len(marks)

    def validate(self, logger: TensorBoardLogger, step: int) -> Validation:
        """Score the fit to the corrections and the stand-ins. There are no labels to score on."""
        self._tallies = [np.zeros((2, 2), np.int64)]
        validation = super().validate(logger, step)
        right, points = self._dist.all_reduce(np.sum(self._tallies, axis=0)).T
        learnt, kept = (100 * right / points.clip(1)).tolist()
        summary = (
            f"{learnt:.1f}% of the corrected points now get their class, and {kept:.1f}% of the "
            "model's confident answers around them stay"
        )
        return replace(
            validation,
            summary=summary,
            metrics=validation.metrics | {"corrections_learnt": learnt, "answers_kept": kept},
            note=f"{summary}. The truth here is those corrections and answers, so the scores show "
            "the fit, and not the accuracy on other tiles.",
        )

    def _drift(self, before: Tensor, logs: Tensor) -> Tensor:
        """The KL divergence among the known classes, and a bounded cost of taking a new one."""
        known, target = logs[:, : self._known], before.log_softmax(dim=1)
        divergence = (target.exp() * (target - known.log_softmax(dim=1))).sum()
        share = known.logsumexp(dim=1).exp()
        return divergence - (_DOUBT + (1 - _DOUBT) * share).log().sum() / _SIMULATED_WEIGHT

    def _windows(self, batch: Batch, logits: Tensor) -> Iterator[Window]:
        logits, marks = logits + self._bias, batch["marks"].numpy()
        right = logits[: len(marks)].argmax(dim=1).cpu().numpy() == marks % STAND_IN
        if batch["names"][0]:  # a crop for training has no name
            kinds = marks < STAND_IN, (marks >= STAND_IN) & (marks < SIMULATED)
            self._tallies.append(np.array([[right[own].sum(), own.sum()] for own in kinds]))
        return super()._windows(batch, logits)
