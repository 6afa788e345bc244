"""Rough boxes for the second stage to learn on: true ones put wrong, and some on nothing."""

import numpy as np

from pointmill.boxes import turned
from pointmill.geometry.overlap import footprint_iou
from pointmill.loaders.detection.scenes import Rng, Scene
from pointmill.tasks.detection.closeups import closeup_inputs
from pointmill.tasks.detection.coding import IGNORED
from pointmill.tasks.detection.spec import DetectionSpec

_ON_OBJECTS, _ON_NOTHING = 20, 4


def proposals(scene: Scene, spec: DetectionSpec, rng: Rng) -> tuple[dict[str, np.ndarray], ...]:
    """The inputs; and the `rough` and `true` boxes, with whether each is `real`."""
    scored = np.flatnonzero(scene.classes != IGNORED)
    picks = np.resize(rng.permutation(scored), min(_ON_OBJECTS, 4 * len(scored)))
    true, classes = scene.values[picks], scene.classes[picks]
    rough = _put_wrong(true, spec.usual[classes], rng)
    false, kinds = _on_nothing(scene, spec, rng)
    rough, real = np.vstack([rough, false]), np.arange(len(true) + len(false)) < len(true)
    inputs = closeup_inputs(scene.scan, rough, np.concatenate([classes, kinds]), spec)
    return inputs, {"rough": rough, "true": np.vstack([true, false]), "real": real}


def _put_wrong(true: np.ndarray, usual: np.ndarray, rng: Rng) -> np.ndarray:
    """Sizes lean towards the usual one, as the first stage's do."""
    count, rough = len(true), true.copy()
    errors = rng.normal(size=(count, 7)) * rng.uniform(0.15, 1.4, (count, 1))
    rough[:, :3] += turned(errors[:, :3] * (0.05 + 0.06 * true[:, 3:6]), true[:, 6])
    leaning = (usual[:, 3:6] / true[:, 3:6]) ** rng.random((count, 1))
    rough[:, 3:6] *= leaning * np.exp(errors[:, 3:6] * [0.08, 0.05, 0.06])
    rough[:, 6] += errors[:, 6] * np.where(rng.random(count) < 0.15, 0.5, 0.1)
    return rough


def _on_nothing(scene: Scene, spec: DetectionSpec, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """At points as high as an object's middle. There are at least two, for BatchNorm."""
    classes = rng.integers(len(spec.classes), size=3 * _ON_NOTHING)
    boxes = spec.usual[classes]
    standing = scene.scan[np.abs(scene.scan[:, 2] - spec.usual[:, 2].mean()) < 0.5]
    if len(standing):
        chance = np.cumsum(standing[:, 0] ** 2 + standing[:, 1] ** 2 + 1.0, dtype=float)
        boxes[:, :2] = standing[np.searchsorted(chance, rng.random(len(boxes)) * chance[-1]), :2]
    boxes[:, 6] = rng.uniform(-np.pi, np.pi, len(boxes))
    boxes = _put_wrong(boxes, boxes, rng)
    taken = footprint_iou(boxes, scene.values).any(axis=1)
    kept = np.argsort(taken, kind="stable")[: np.clip((~taken).sum(), 2, _ON_NOTHING)]
    return boxes[kept], classes[kept]
