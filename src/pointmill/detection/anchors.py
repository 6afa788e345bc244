"""Boxes as corrections to two anchors a class in each cell (Lang et al., "PointPillars", 2019)."""

from collections.abc import Mapping

import numpy as np

from pointmill.boxes import wrapped
from pointmill.detection.box_coder import IGNORED, Targets, cells_near, grown
from pointmill.detection.spec import DetectionSpec
from pointmill.geometry.overlap import footprint_iou
from pointmill.geometry.pillars import Grid

_TURNS = np.array([0, np.pi / 2])
_LARGE, _LARGE_MATCHING, _SMALL_MATCHING = 3.0, (0.45, 0.6), (0.35, 0.5)  # by area, in m²


class Anchors:
    """PointPillars' box coder.

    A code is seven corrections, then whether the box faces away from its anchor.
    """

    width = 8

    def __init__(
        self, spec: DetectionSpec, matching: Mapping[str, tuple[float, float]] | None = None
    ) -> None:
        self._anchors = spec.usual.repeat(len(_TURNS), axis=0)
        self._anchors[:, 6] = np.tile(_TURNS, len(spec.classes))
        self.scores = self.boxes = len(self._anchors)
        self._matching = [
            (matching or {}).get(name, _LARGE_MATCHING if area > _LARGE else _SMALL_MATCHING)
            for name, area in zip(spec.classes, spec.usual[:, 3:5].prod(axis=1), strict=True)
        ]

    def encode(self, values: np.ndarray, classes: np.ndarray, grid: Grid) -> Targets:
        """Make the training targets.

        A box is matched as if it lay along the nearer anchor, and always gets the best one.
        """
        scores = np.zeros((grid.rows * grid.columns, self.scores), np.float32)
        owners, flat = np.full(scores.size, -1), scores.reshape(-1)
        scored = (classes != IGNORED) & (grid.cells_of(values) >= 0)
        for box in values[~scored]:
            scores[cells_near(box, box[3:5].mean() / 3, grid)] = IGNORED
        for number in np.flatnonzero(scored):
            box, (low, high) = values[number], self._matching[classes[number]]
            slots = len(_TURNS) * classes[number] + np.arange(len(_TURNS))
            rows = (cells_near(box, box[3:5].max() / 2, grid)[:, None] * self.boxes + slots).ravel()
            squared = np.append(box[:6], np.round(box[6] / _TURNS[1]) * _TURNS[1])
            iou = footprint_iou(self._placed(rows, grid), squared[None])[:, 0]
            flat[rows[iou >= low]] = IGNORED
            owners[rows[iou >= high]] = owners[rows[iou.argmax()]] = number

        flat[rows := np.flatnonzero(owners >= 0)] = 1
        boxes, anchors = values[owners[rows]], self._placed(rows, grid)
        turn = wrapped(boxes[:, 6] - anchors[:, 6])
        place = (boxes[:, :3] - anchors[:, :3]) / _units(anchors)
        size = np.log(boxes[:, 3:6] / anchors[:, 3:6])
        codes = np.column_stack([place, size, wrapped(turn, np.pi), np.abs(turn) >= np.pi / 2])
        return Targets(scores, rows, codes, np.ones(len(rows)))

    def decode(
        self, codes: np.ndarray, cells: np.ndarray, slots: np.ndarray, grid: Grid
    ) -> tuple[np.ndarray, np.ndarray]:
        codes = codes.reshape(-1, self.boxes, self.width)[np.arange(len(slots)), slots]
        anchors = self._placed(cells * self.boxes + slots, grid)
        place = anchors[:, :3] + codes[:, :3] * _units(anchors)
        yaw = wrapped(anchors[:, 6] + wrapped(codes[:, 6], np.pi) + np.pi * (codes[:, 7] > 0))
        size = grown(anchors[:, 3:6], codes[:, 3:6])
        return np.column_stack([place, size, yaw]), slots // len(_TURNS)

    def _placed(self, rows: np.ndarray, grid: Grid) -> np.ndarray:
        cells, slots = np.divmod(rows, self.boxes)
        anchors = self._anchors[slots]
        anchors[:, :2] = grid.middles(cells)
        return np.asarray(anchors)


def _units(anchors: np.ndarray) -> np.ndarray:
    diagonal = np.hypot(anchors[:, 3], anchors[:, 4])
    return np.column_stack([diagonal, diagonal, anchors[:, 5]])
