"""Fine-tuning that keeps what a model had right.

Plain fine-tuning moves every doubtful answer a little, so some survey always gets worse. Here the
model is also held to its first answers, as far as the labels agree with them. This follows Li and
Hoiem, "Learning without Forgetting". Where a crop has two views, those answers are the mean of
both, which is right more often than either.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pointmill.errors import PointmillError
from pointmill.networks.layers import freeze_norms
from pointmill.networks.network import as_tuple
from pointmill.segmentation.config import SegmentationExperiment
from pointmill.segmentation.features import feature_widths
from pointmill.segmentation.train.losses import drift
from pointmill.segmentation.train.module import Batch, SegmentationModule
from pointmill.training.weights import load_network


class AnchoredModule(SegmentationModule):
    """The `TrainingModule` of a run with `training.anchor`."""

    def __init__(self, experiment: SegmentationExperiment, *parts: Any) -> None:
        super().__init__(experiment, *parts)
        self._teacher = load_network(Path(experiment.training.init or "")).to(self._dist.device)
        old, new = self._teacher.spec, self.network.spec
        names = [name.casefold() for name in new.classes]
        lost = [name for name in old.classes if name.casefold() not in names]
        if lost or feature_widths(old) != feature_widths(new):
            cause = f"its class {lost[0]}" if lost else "its inputs"
            raise PointmillError(
                f"To hold a model to the one that it starts from, it must keep {cause}. Do so, or "
                "leave out training.anchor."
            )
        self._columns = [names.index(name.casefold()) for name in old.classes]

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        freeze_norms(network)
        return super().loss(network, batch)

    def _penalty(self, inputs: Mapping[str, Tensor], logits: Tensor, targets: Tensor) -> Tensor:
        with torch.no_grad():
            views = (
                as_tuple(self._teacher(inputs))[0][: len(logits)]
                .float()
                .unflatten(0, (-1, len(targets)))
            )
            before = torch.full_like(logits[: len(targets)], -torch.inf)
            before[:, self._columns] = views.mean(dim=0)
        drifts = [drift(before, own, targets) for own in logits.chunk(len(views))]
        return self._experiment.training.anchor * torch.stack(drifts).mean()
