"""Segmentation as a lesson for the training loop: its data, loss and score."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointmill.config.classes import IGNORED
from pointmill.errors import PointmillError
from pointmill.loaders.cache import Prepared, prune_cache
from pointmill.loaders.crops import Batch, Crops, validation_windows
from pointmill.loaders.supply import Supply
from pointmill.metrics.confusion import Scores, count_pairs
from pointmill.networks.dela import DeLA
from pointmill.pipelines.plan import Plan
from pointmill.progress import log, meter
from pointmill.tasks.segmentation.spec import TASK
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.loop import Validation

_VALIDATION_POINTS = 500_000
_VALIDATION_FILES = 8


class SegmentationLesson:
    def __init__(
        self, plan: Plan, crops: Crops, windows: list[Batch], device: torch.device
    ) -> None:
        self._plan, self._crops, self._windows, self._device = plan, crops, windows, device
        self._classes = plan.spec.scheme
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(plan.experiment.training.seed)
            self.network = DeLA(plan.spec, plan.experiment.network).to(device)

    def loss(self, step: int) -> Tensor:
        batch = self._crops.batch(step)
        labels = torch.from_numpy(self._classes.index_of_code[batch.codes]).to(self._device)
        logits = self._logits(batch)
        loss = segmentation_loss(logits, labels)
        if self._crops.views == 2:
            weight = self._plan.experiment.training.consistency
            loss = loss + weight * disagreement(*logits.chunk(2))
        return loss

    def validate(self) -> Validation:
        pairs = np.zeros((256, 256), np.int64)
        for window in self._windows:
            predicted = self._logits(window).argmax(dim=1).cpu().numpy()
            pairs += count_pairs(window.codes, self._classes.written[predicted])
        scores = Scores.of(pairs, self._classes, self._classes)
        miou, iou = scores.miou or 0.0, {n: v for n, v in scores.iou.items() if v is not None}
        each = ", ".join(f"{name} {value:.1f}" for name, value in iou.items())
        return Validation(
            miou,
            f"validation mIoU {miou:.1f} ({each})",
            {"miou": miou, **{f"iou/{name}": value for name, value in iou.items()}},
            {"miou": miou, "iou": scores.iou, "points": scores.points},
        )

    def checkpoint(self, step: int, metrics: dict[str, Any]) -> Checkpoint:
        spec, experiment = self._plan.spec.model_dump(), self._plan.experiment.model_dump()
        return Checkpoint(TASK, spec, experiment, step, metrics, self.network.state_dict())

    def _logits(self, batch: Batch) -> Tensor:
        return self.network(
            {n: torch.from_numpy(a).to(self._device) for n, a in batch.inputs.items()}
        )


def segmentation_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy plus soft IoU, which gives a rare class its say. 0 if nothing is labelled."""
    labelled = labels != IGNORED
    log_odds = logits[labelled].log_softmax(dim=1)
    truth = torch.nn.functional.one_hot(labels[labelled], logits.shape[1])
    entropy = -(log_odds * truth).sum() / max(len(truth), 1)
    shares = log_odds.exp()
    overlap, present = (shares * truth).sum(dim=0), truth.sum(dim=0) > 0
    iou = overlap / ((shares + truth).sum(dim=0) - overlap + 1)
    return entropy + ((1 - iou) * present).sum() / present.sum().clamp(min=1)


def disagreement(first: Tensor, second: Tensor) -> Tensor:
    """The mean symmetric KL divergence between two sets of logits for the same points."""
    a, b = first.log_softmax(dim=1), second.log_softmax(dim=1)
    return ((a.exp() - b.exp()) * (a - b)).sum(dim=1).mean()


@contextmanager
def open_lesson(
    plan: Plan, device: torch.device, threads: int, deadline: float
) -> Iterator[SegmentationLesson]:
    """Prepare the data. Training files not reached by `deadline` are prepared in the background."""
    spec, split, root = plan.spec, plan.split, plan.experiment.data.path

    def class_points(files: list[Prepared]) -> np.ndarray:
        return spec.scheme.totals(sum((file.code_points for file in files), np.zeros(256)))

    def enough_to_start(files: list[Prepared]) -> bool:
        return time.monotonic() > deadline and bool(class_points(files).all())

    def enough_to_validate(files: list[Prepared]) -> bool:
        points = class_points(files).sum()
        plenty = points >= _VALIDATION_POINTS and len(files) >= _VALIDATION_FILES
        return plenty or (points > 0 and time.monotonic() > deadline)

    prune_cache()
    with (
        ThreadPoolExecutor(threads) as pool,
        closing(Supply(split.train, spec, plan.skipped_codes)) as train,
        closing(Supply(split.val, spec, plan.skipped_codes)) as val,
    ):
        points = sum(part.file.count for part in split.train + split.val)
        with meter("Preparing", points, "points") as bar:
            val.prepare_until(enough_to_validate, pool, threads, bar.advance)
            train.prepare_until(enough_to_start, pool, threads, bar.advance)
        for name, supply in (("training", train), ("validation", val)):
            present = class_points(supply.ready) > 0
            if not present.any():
                raise PointmillError(
                    f"{root}: the {name} data has no usable point in any class ({spec.scheme}). "
                    "Put labelled files in both train/ and val/."
                )
            if not present.all():
                absent = ", ".join(np.array(spec.scheme.names)[~present])
                log.warning("The %s data has no %s. Add a file that has some.", name, absent)
        windows = validation_windows(val.ready, spec, _VALIDATION_POINTS, pool)
        train.prepare_rest_in_background()
        crops = Crops(train.ready, spec, plan.experiment.training, pool)
        yield SegmentationLesson(plan, crops, windows, device)
