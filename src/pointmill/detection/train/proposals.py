"""Proposals for the second stage to learn on: jittered true boxes, and false positives."""

from dataclasses import replace

import numpy as np

from pointmill.boxes import rotate_z
from pointmill.detection.box_coder import IGNORED
from pointmill.detection.roi import closeup_inputs
from pointmill.detection.scans import VELOCITY
from pointmill.detection.spec import DetectionSpec
from pointmill.detection.train.augment import LabelledScan
from pointmill.detection.train.figures import Rng
from pointmill.geometry.overlap import bev_iou

_JITTERED, _FALSE_POSITIVES = 16, 8  # for each sample
_NEAR = 0.1  # IoU

Proposals = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]  # inputs and targets


def jittered_proposals(scene: LabelledScan, spec: DetectionSpec, rng: Rng) -> Proposals:
    """The scene's true boxes, jittered. With none, two on empty air keep BatchNorm going."""
    if not len(scored := np.flatnonzero(scene.classes != IGNORED)):
        empty, boxes = replace(scene, scan=scene.scan[:0]), np.zeros((2, scene.values.shape[1]))
        boxes[:, :7] = spec.usual[0]
        boxes[:, :2] = rng.uniform(spec.range[:2], spec.range[3:5], (2, 2))
        return _proposals(empty, boxes, np.zeros(2, int), boxes, np.zeros(2, bool), spec)
    picks = np.resize(rng.permutation(scored), min(_JITTERED, 4 * len(scored)))
    true, classes = scene.values[picks], scene.classes[picks]
    rough = _jitter(true, spec.usual[classes], rng)
    return _proposals(scene, rough, classes, true, np.ones(len(true), bool), spec)


def false_positives(
    scene: LabelledScan, rough: np.ndarray, classes: np.ndarray, spec: DetectionSpec
) -> Proposals:
    """The first of the first stage's own boxes that are on no object of their class."""
    alike = (classes[:, None] == scene.classes) | (scene.classes == IGNORED)
    false = ~(bev_iou(rough, scene.values) * alike > _NEAR).any(axis=1)
    rough, classes = rough[false][:_FALSE_POSITIVES], classes[false][:_FALSE_POSITIVES]
    return _proposals(scene, rough, classes, rough, np.zeros(len(rough), bool), spec)


def _proposals(
    scene: LabelledScan,
    rough: np.ndarray,
    classes: np.ndarray,
    true: np.ndarray,
    real: np.ndarray,
    spec: DetectionSpec,
) -> Proposals:
    inputs = closeup_inputs(scene.scan, rough, classes, spec)
    return inputs, {"rough": rough, "true": true, "real": real}


def _jitter(true: np.ndarray, usual: np.ndarray, rng: Rng) -> np.ndarray:
    """Add errors to true boxes. Sizes lean towards the usual one, as the first stage's do."""
    count, rough = len(true), true.copy()
    errors = rng.normal(size=(count, 7)) * rng.uniform(0.15, 1.4, (count, 1))
    rough[:, :3] += rotate_z(errors[:, :3] * (0.05 + 0.06 * true[:, 3:6]), true[:, 6])
    leaning = (usual[:, 3:6] / true[:, 3:6]) ** rng.random((count, 1))
    rough[:, 3:6] *= leaning * np.exp(errors[:, 3:6] * [0.08, 0.05, 0.06])
    rough[:, 6] += errors[:, 6] * np.where(rng.random(count) < 0.15, 0.5, 0.1)
    if (velocity := np.nan_to_num(true[:, VELOCITY])).size:
        spread = (0.4 + 0.1 * np.hypot(*velocity.T)[:, None]) * rng.uniform(0.1, 1.4, (count, 1))
        shares = rng.uniform(-0.6, 1.9, (count, 1)).clip(
            0, 1
        )  # the first stage's are often too low
        rough[:, VELOCITY] = shares * velocity + spread * rng.normal(size=(count, 2))
    return rough
