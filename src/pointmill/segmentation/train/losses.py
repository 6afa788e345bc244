"""Losses for segmentation."""

import torch
from torch import Tensor


def segmentation_loss(
    logits: Tensor, targets: Tensor, weights: Tensor | None = None, soft_iou: float = 1.0
) -> Tensor:
    """Cross-entropy plus soft IoU, which gives a rare class its say. 0 if nothing is labelled.

    `targets` marks the classes that each point may be. With several, any of them is right; with
    none, it is ignored.
    """
    labelled = targets.any(dim=1)
    log_odds, allowed = logits[labelled].log_softmax(dim=1), targets[labelled]
    entropy = -log_odds.masked_fill(~allowed, -torch.inf).logsumexp(dim=1)
    choices = allowed.sum(dim=1, keepdim=True)
    weight = (
        torch.ones_like(entropy) if weights is None else (allowed * weights / choices).sum(dim=1)
    )
    loss = (entropy * weight).sum() / weight.sum().clamp(min=1e-6)

    truth, probabilities = allowed & (choices == 1), log_odds.exp() * ((choices == 1) | ~allowed)
    overlap, present = (probabilities * truth).sum(dim=0), truth.any(dim=0)
    iou = overlap / ((probabilities + truth).sum(dim=0) - overlap + 1)
    class_weight = present * (1.0 if weights is None else weights)
    return loss + soft_iou * ((1 - iou) * class_weight).sum() / class_weight.sum().clamp(min=1e-6)


def disagreement(first: Tensor, second: Tensor) -> Tensor:
    """The mean symmetric KL divergence between two sets of logits for the same points."""
    a, b = first.log_softmax(dim=1), second.log_softmax(dim=1)
    return ((a.exp() - b.exp()) * (a - b)).sum(dim=1).mean()
