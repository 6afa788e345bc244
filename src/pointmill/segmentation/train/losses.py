"""Losses for segmentation: the default one, and those in the registry.

A registered loss takes N x classes logits and the N class indices, of labelled points alone, or
else all the outputs and the whole batch.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pointmill.config.training import PlugIn
from pointmill.errors import PointmillError
from pointmill.segmentation.config import OFFSETS, SegmentationTraining
from pointmill.training.losses import PlugInLoss, takes_batch

Loss = Callable[[Tensor, Tensor], Tensor]


def plug_in_loss(settings: SegmentationTraining, outputs: Sequence[str] = ()) -> PlugInLoss | None:
    given = settings.loss or (PlugIn(name="Offsets") if OFFSETS in outputs else None)
    if given is None:
        return None
    arguments = () if takes_batch(given.name) else ("logits", "labels")
    return PlugInLoss(given, settings.seed, *arguments)


def build_loss(
    settings: SegmentationTraining, device: torch.device, own: PlugInLoss | None = None
) -> Loss:
    """The loss of a run's logits, on those and targets as `segmentation_loss` takes them."""
    own = own or plug_in_loss(settings)
    if own is None or takes_batch(own.name):
        weights = settings.class_weights
        on_device = torch.tensor(weights, device=device) if weights else None
        return partial(segmentation_loss, weights=on_device, soft_iou=settings.soft_iou)
    return partial(_on_labelled, own.to(device))


def try_loss(settings: SegmentationTraining, classes: int) -> None:
    """Run any registered loss on made-up logits, so that a mistake shows before data is read."""
    if settings.loss:
        targets = torch.eye(classes, dtype=torch.bool).repeat(2, 1)
        try:
            build_loss(settings, torch.device("cpu"))(targets.float().requires_grad_(), targets)
        except RuntimeError as error:
            raise PointmillError(
                f"The loss {settings.loss.name} fails on {classes} classes ({error}). Correct it."
            ) from error


def _on_labelled(loss: Loss, logits: Tensor, targets: Tensor) -> Tensor:
    if not (sure := targets.sum(dim=1) == 1).any():
        return 0 * logits.sum()
    return loss(logits[sure], targets[sure].byte().argmax(dim=1))


def segmentation_loss(
    logits: Tensor, targets: Tensor, weights: Tensor | None = None, soft_iou: float = 1.0
) -> Tensor:
    """Cross-entropy plus soft IoU, which gives a rare class its say. 0 if nothing is labelled.

    `targets` marks the classes that each point may be. With several, any of them is right; with
    none, it is ignored.
    """
    log_odds, allowed = _by_class(logits).log_softmax(dim=0), _by_class(targets)
    choices = allowed.sum(dim=0)
    entropy = -log_odds.masked_fill(~allowed & (choices > 0), -torch.inf).logsumexp(dim=0)
    weight = (
        choices.sign()
        if weights is None
        else (allowed * weights[:, None]).sum(dim=0) / choices.clamp(min=1)
    )
    loss = (entropy * weight).sum() / weight.sum().clamp(min=1e-6)

    truth = allowed & (choices == 1)
    probabilities = log_odds.exp() * (truth | ~allowed & (choices > 0))
    overlap, present = (probabilities * truth).sum(dim=1), truth.any(dim=1)
    iou = overlap / ((probabilities + truth).sum(dim=1) - overlap + 1)
    class_weight = present * (1.0 if weights is None else weights)
    return loss + soft_iou * ((1 - iou) * class_weight).sum() / class_weight.sum().clamp(min=1e-6)


def disagreement(first: Tensor, second: Tensor) -> Tensor:
    """The mean symmetric KL divergence between two sets of logits for the same points."""
    a, b = _by_class(first).log_softmax(dim=0), _by_class(second).log_softmax(dim=0)
    return ((a.exp() - b.exp()) * (a - b)).sum(dim=0).mean()


def drift(before: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """The mean KL divergence from earlier logits.

    A point counts by the square of the probability that those gave to its label, or else in full.
    """
    odds, allowed = _by_class(before).softmax(dim=0), _by_class(targets)
    agreement = (odds * (allowed | ~allowed.any(dim=0))).sum(dim=0)
    divergence = odds.xlogy(odds) - odds * _by_class(logits).log_softmax(dim=0)
    return (agreement**2 * divergence.sum(dim=0)).mean()


def _by_class(values: Tensor) -> Tensor:
    """A row for each class. On a CPU, a softmax over a few columns takes ten times as long."""
    return values.T.contiguous()


class CrossEntropy(nn.CrossEntropyLoss):
    """Plain cross-entropy, with any weight for each class."""

    def __init__(self, weight: Sequence[float] | None = None, label_smoothing: float = 0) -> None:
        weights = None if weight is None else torch.tensor(weight, dtype=torch.float32)
        super().__init__(weights, label_smoothing=label_smoothing)


class Focal:
    """The focal loss (Lin et al., 2017), in which points that are already right count for less."""

    def __init__(self, gamma: float = 2.0) -> None:
        self._gamma = gamma

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        entropy = functional.cross_entropy(logits, labels, reduction="none")
        return ((-torch.expm1(-entropy)).clamp(min=1e-6) ** self._gamma * entropy).mean()


class Lovasz:
    """Lovász-softmax (Berman et al., 2018) over the classes present, plus some cross-entropy."""

    def __init__(self, cross_entropy: float = 1.0) -> None:
        self._cross_entropy = cross_entropy

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        present = labels.unique()
        truth = (labels == present[:, None]).float()
        errors, order = (truth - logits.softmax(dim=1).T[present]).abs().sort(descending=True)
        truth, sizes = truth.gather(1, order), truth.sum(dim=1, keepdim=True)
        jaccard = 1 - (sizes - truth.cumsum(dim=1)) / (sizes + (1 - truth).cumsum(dim=1))
        steps = jaccard.diff(prepend=torch.zeros_like(sizes))
        entropy = functional.cross_entropy(logits, labels)
        return (errors * steps).sum(dim=1).mean() + self._cross_entropy * entropy


class Offsets(nn.Module):
    """The default loss, plus the error of each point's offset to the middle of its object.

    It learns how much that error counts (Kendall et al., 2018).
    """

    def __init__(self) -> None:
        super().__init__()
        self.log_error = nn.Parameter(torch.zeros(()))

    def forward(self, outputs: Mapping[str, Tensor], batch: Mapping[str, Any]) -> Tensor:
        if OFFSETS not in outputs:
            raise PointmillError(f"The loss Offsets needs network.outputs={OFFSETS}. Add that.")
        xyz, objects = batch["xyz"], batch["instances"]
        sizes = torch.bincount(objects).clamp(min=1)[:, None]
        middles = xyz.new_zeros(len(sizes), 3).index_add_(0, objects, xyz) / sizes
        errors = (outputs[OFFSETS][: len(xyz)].float() - (middles[objects] - xyz)).abs().sum(dim=1)
        error = (errors * (objects > 0)).sum() / (objects > 0).sum().clamp(min=1)
        return batch["loss"] + (error / self.log_error.exp() + self.log_error) * objects.any() / 2
