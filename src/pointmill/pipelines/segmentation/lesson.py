"""Segmentation as a lesson for the training loop: its loss and its score."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pointmill.config.segmentation import SegmentationExperiment
from pointmill.metrics.confusion import Scores, count_pairs
from pointmill.networks.layers import Segmenter
from pointmill.networks.losses import disagreement, segmentation_loss
from pointmill.pictures.colours import colours_of
from pointmill.pipelines.lesson import TaskLesson, single_threaded_operators
from pointmill.threads import map_ahead
from pointmill.training.board import Board
from pointmill.training.loop import Validation
from pointmill.training.team import Team

Batch = dict[str, Any]  # as `SegmentationWrapper` collates it


class SegmentationLesson(TaskLesson):
    def __init__(
        self,
        experiment: SegmentationExperiment,
        network: Segmenter,
        val: Sequence[DataLoader[Any]],
        team: Team,
    ) -> None:
        super().__init__(experiment, network, val, team)
        self._classes = network.spec.scheme
        weights = experiment.training.class_weights
        self._weights = torch.tensor(weights, device=team.device) if weights else None
        self._latest: tuple[Batch, Tensor] | None = None

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        settings, targets = self._experiment.training, batch["targets"].to(self._team.device)
        logits = network(self.inputs(batch)).float()
        self._latest, views = (batch, logits.detach()), len(logits) // len(targets)
        loss = segmentation_loss(logits, targets.repeat(views, 1), self._weights, settings.soft_iou)
        return loss + settings.consistency * disagreement(*logits.chunk(2)) if views == 2 else loss

    def validate(self, board: Board, step: int) -> Validation:
        """All sets count towards the score. A point that may be one of several classes does not."""
        if self._latest:
            self._show(board, "train", *self._latest, step, 0)
        sets = [self._confusion(loader, board, step) for loader in self._val]
        each = [Scores.of(pairs, self._classes, self._classes) for pairs in sets]
        scores = Scores.of(np.sum(sets, axis=0), self._classes, self._classes)
        miou, iou = scores.miou or 0.0, {n: v for n, v in scores.iou.items() if v is not None}
        scalars = {"miou": miou, **{f"iou/{name}": value for name, value in iou.items()}}
        summary = (
            f"validation mIoU {miou:.1f} ({', '.join(f'{n} {v:.1f}' for n, v in iou.items())})"
        )
        if len(each) > 1:
            scalars |= {f"set_{number}/miou": s.miou or 0.0 for number, s in enumerate(each)}
            summary += f"; by dataset {', '.join(f'{s.miou or 0:.1f}' for s in each)}"
        metrics = {"miou": miou, "iou": scores.iou, "points": scores.points}
        return Validation(
            miou, summary, scalars, metrics | {"confusion": scores.confusion.tolist()}
        )

    def _confusion(self, loader: DataLoader[Any], board: Board, step: int) -> np.ndarray:
        @torch.no_grad()
        def run(batch: Batch) -> tuple[Batch, Tensor]:
            return batch, self.network(self.inputs(batch))

        pairs, written, shown = np.zeros((256, 256), np.int64), self._classes.written, 0
        with (
            single_threaded_operators(),
            ThreadPoolExecutor(threads := self._team.ranks.threads) as pool,
        ):
            for batch, logits in map_ahead(pool, run, loader, threads):
                targets, predicted = batch["targets"].numpy(), logits.argmax(dim=1).cpu().numpy()
                sure = targets.sum(axis=1) == 1
                pairs += count_pairs(
                    written[targets.argmax(axis=1)[sure]], written[predicted[sure]]
                )
                if loader is self._val[0]:
                    shown = self._show(board, "valid", batch, logits, step, shown)
        return self._team.total(pairs)

    def _show(
        self, board: Board, stage: str, batch: Batch, logits: Tensor, step: int, shown: int
    ) -> int:
        """Returns how many clouds have now been shown."""
        ends, codes = np.cumsum([0, *batch["sizes"]]), self._classes.written
        for points in map(slice, ends[:-1], ends[1:]):
            if not board.wants(stage, shown):
                break
            targets = batch["targets"][points].numpy()
            truth = np.where(targets.sum(axis=1) == 1, codes[targets.argmax(axis=1)], 255)
            predicted = codes[logits[points].argmax(dim=1).cpu().numpy()]
            for kind, labels in (("truth", truth), ("prediction", predicted)):
                board.cloud(
                    f"{stage}/{shown}/{kind}",
                    batch["xyz"][points].numpy(),
                    colours_of(labels),
                    step,
                )
            shown += 1
        return shown
