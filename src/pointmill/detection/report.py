"""From scored frames to those that a report pictures."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pointmill.boxes import Boxes
from pointmill.detection.average_precision import OVERLAPS, Curves
from pointmill.detection.birds_eye import birds_eye
from pointmill.detection.datasets.frames import frame_of
from pointmill.detection.evaluation import BoxEvaluation, FramePredictions, renamed
from pointmill.detection.features import scan_of
from pointmill.errors import PointmillError
from pointmill.formats.boxes.kitti import DONT_CARE, Objects
from pointmill.geometry.overlap import paired_iou
from pointmill.visualization.charts import Chart, Line
from pointmill.visualization.colours import Colour, distinct_colour
from pointmill.visualization.report import MOST_PICTURED

_SIDE = 760  # pixels
_MOST_CHARTS = 24


@dataclass(frozen=True)
class Scene:
    name: str
    xyz: np.ndarray
    true: Boxes
    found: Boxes
    missed: int
    spurious: int


@dataclass(frozen=True)
class BoxReportData:
    TEMPLATE: ClassVar[str] = "boxes.html"

    curves: Curves
    frames: int
    worst: Sequence[Scene]
    least_score: float  # of the boxes in those
    failed: Sequence[str] = ()

    @property
    def colours(self) -> dict[str, Colour]:
        return {name: distinct_colour(number) for number, name in enumerate(self.curves)}

    def content(self) -> dict[str, Any]:
        charts = [chart for name in self.curves if (chart := self._chart(name)).lines]
        return {
            "overlaps": OVERLAPS,
            "charts": charts[:_MOST_CHARTS],
            "views": [
                (scene, birds_eye(scene.xyz, scene.found, list(self.curves), scene.true, _SIDE))
                for scene in self.worst
            ],
        }

    def _chart(self, name: str) -> Chart:
        """A line for each of KITTI's levels or, with none, for each kind of overlap."""
        curves = self.curves[name]["3d"]
        if len(curves) == 1:
            curves = {OVERLAPS[kind]: levels["all"] for kind, levels in self.curves[name].items()}
        else:
            curves = {f"3D, {level}": curve for level, curve in curves.items()}
        lines = []
        for number, (title, curve) in enumerate(curves.items()):
            if curve.objects:
                recall = np.linspace(0, 1, len(curve.precision))
                points = 100 * np.column_stack([recall, curve.precision])
                lines.append(Line(f"{title}: AP {curve.ap:.1f}", distinct_colour(number), points))
        return Chart(name, lines, ("Recall, %", "Precision, %"), percent=True)


Classes = Mapping[str, list[str]]


def box_findings(
    evaluation: BoxEvaluation,
    attempts: Mapping[int, FramePredictions],
    dataset: Any,
    classes: Classes,
    least: float | None,
) -> BoxReportData:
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
    return BoxReportData(evaluation.curves, evaluation.frames, scenes, least, failed)


def _break_even(attempts: Sequence[FramePredictions]) -> float:
    scores = np.sort(np.concatenate([_upright(attempt.found).scores for attempt in attempts]))
    objects = sum((attempt.true.names != DONT_CARE).sum() for attempt in attempts)
    return float(scores[-objects:].min()) if len(scores) else 0.0


def _upright(side: Boxes | Objects) -> Boxes:
    return side.boxes()[side.names != DONT_CARE] if isinstance(side, Objects) else side


def _sides(attempt: FramePredictions, classes: Classes, least: float) -> tuple[Boxes, Boxes]:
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


def _with_scan(
    attempt: FramePredictions, dataset: Any, index: int
) -> tuple[FramePredictions, np.ndarray]:
    """In the frame of the scan, if there is one: KITTI's labels can be scored without."""
    try:
        frame = frame_of(dataset, index)
        xyz = scan_of(frame.cloud())[:, :3]
    except PointmillError:
        return attempt, np.empty((0, 3))
    if frame.camera:
        attempt = FramePredictions(attempt.name, frame.boxes, frame.camera.boxes(attempt.found))
    return attempt, xyz
