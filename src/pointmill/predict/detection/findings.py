"""From scored frames to those that a report pictures."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pointmill.boxes import Boxes
from pointmill.datasets.frames import frame_of
from pointmill.errors import PointmillError
from pointmill.formats.boxes.kitti import DONT_CARE, Objects
from pointmill.geometry.overlap import paired_iou
from pointmill.predict.detection.judging import Attempt, BoxEvaluation, renamed
from pointmill.report.boxes import BoxFindings, Scene
from pointmill.report.page import MOST_PICTURED
from pointmill.tasks.detection.inputs import scan_of

Classes = Mapping[str, list[str]]


def box_findings(
    evaluation: BoxEvaluation,
    attempts: Mapping[int, Attempt],
    dataset: Any,
    classes: Classes,
    least: float | None,
) -> BoxFindings:
    """`attempts` are by index in the dataset.

    Boxes count from the `least` score or, with none, as many count as there are true ones.
    """
    least = _break_even(list(attempts.values())) if least is None else least
    ious = {name: curve.iou for name, curve in evaluation.headlines.items()}
    mistakes = {
        index: _mistakes(*_sides(attempt, classes, least), ious)
        for index, attempt in attempts.items()
    }
    scenes = []
    for index in heapq.nlargest(MOST_PICTURED, mistakes, key=lambda index: sum(mistakes[index])):
        attempt, xyz = _with_scan(attempts[index], dataset, index)
        true, found = _sides(attempt, classes, least)
        scenes.append(Scene(attempt.name, xyz, true, found, *mistakes[index]))
    failed = list(evaluation.failed.values())
    return BoxFindings(evaluation.curves, evaluation.frames, scenes, least, failed)


def _break_even(attempts: Sequence[Attempt]) -> float:
    scores = np.sort(np.concatenate([_upright(attempt.found).scores for attempt in attempts]))
    objects = sum((attempt.true.names != DONT_CARE).sum() for attempt in attempts)
    return float(scores[-objects:].min()) if len(scores) else 0.0


def _upright(side: Boxes | Objects) -> Boxes:
    return side.boxes()[side.names != DONT_CARE] if isinstance(side, Objects) else side


def _sides(attempt: Attempt, classes: Classes, least: float) -> tuple[Boxes, Boxes]:
    true, found = (renamed(_upright(side), classes) for side in (attempt.true, attempt.found))
    return true, found[(found.scores >= least) & np.isin(found.names, list(classes))]


def _mistakes(true: Boxes, found: Boxes, ious: Mapping[str, float]) -> tuple[int, int]:
    """The numbers of missed and of false boxes. One on an object that is not scored is neither."""
    rows, columns = np.indices((len(true), len(found))).reshape(2, -1)
    overlaps = paired_iou(true.values[rows], found.values[columns])[1]
    near = overlaps.reshape(len(true), len(found)) > [ious[name] for name in found.names]
    scored = np.isin(true.names, list(ious))
    hits = near & (true.names[:, None] == found.names)
    excused = hits.any(axis=0) | near[~scored].any(axis=0)
    return int((scored & ~hits.any(axis=1)).sum()), int((~excused).sum())


def _with_scan(attempt: Attempt, dataset: Any, index: int) -> tuple[Attempt, np.ndarray]:
    """In the frame of the scan, if there is one: KITTI's labels can be scored without."""
    try:
        frame = frame_of(dataset, index)
        xyz = scan_of(frame.cloud())[:, :3]
    except PointmillError:
        return attempt, np.empty((0, 3))
    if frame.camera:
        attempt = Attempt(attempt.name, frame.boxes, frame.camera.boxes(attempt.found))
    return attempt, xyz
