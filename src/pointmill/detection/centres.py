"""Boxes as peaks in a heat map for each class (Yin et al., "CenterPoint", 2021)."""

import numpy as np

from pointmill.boxes import wrapped
from pointmill.detection.box_coder import IGNORED, Targets, cells_near, grown
from pointmill.detection.spec import DetectionSpec
from pointmill.geometry.pillars import Grid

PARTS = (2, 1, 3, 4)  # of a code: offset, z, size and heading


class Centres:
    """CenterPoint's box coder.

    A heading is coded twice over: as an axis, and as a direction along it. Where front and back
    look alike the direction averages to nothing, but the axis still holds.
    """

    boxes, width = 1, sum(PARTS)

    def __init__(self, spec: DetectionSpec, matching: object = None) -> None:
        self._usual, self.scores = spec.usual, len(spec.classes)

    def encode(self, values: np.ndarray, classes: np.ndarray, grid: Grid) -> Targets:
        """Make the training targets.

        The cells beside a centre learn its box too, since any of them may turn out the peak.
        """
        heat = np.zeros((grid.rows * grid.columns, self.scores), np.float32)
        owners, nearness = np.zeros(len(heat), np.int64), np.zeros(len(heat))
        homes = grid.cells_of(values)
        scored = (classes != IGNORED) & (homes >= 0)
        for box in values[~scored]:
            heat[cells_near(box, box[3:5].mean() / 3, grid)] = IGNORED
        for number in np.flatnonzero(scored):
            box, own = values[number], heat[:, classes[number]]
            spread = max(np.sqrt(box[3] * box[4]) / 4, 0.7 * grid.cell)
            cells = cells_near(box, 2.5 * spread, grid)
            bell = np.exp(-((grid.middles(cells) - box[:2]) ** 2).sum(axis=1) / (2 * spread**2))
            bell[cells == homes[number]] = 1
            own[cells] = np.maximum(own[cells], bell)
            nearer = bell > nearness[cells]
            owners[cells[nearer]], nearness[cells[nearer]] = number, bell[nearer]

        rows = np.flatnonzero(nearness > 0.3)
        boxes, usual = values[owners[rows]], self._usual[classes[owners[rows]]]
        heading = [f(n * boxes[:, 6]) for n in (2, 1) for f in (np.cos, np.sin)]
        place = boxes[:, :2] - grid.middles(rows), boxes[:, 2] - usual[:, 2]
        codes = np.column_stack([*place, np.log(boxes[:, 3:6] / usual[:, 3:6]), *heading])
        weights = nearness[rows] / np.bincount(owners[rows], nearness[rows])[owners[rows]]
        return Targets(heat, rows, codes, weights)

    def decode(
        self, codes: np.ndarray, cells: np.ndarray, slots: np.ndarray, grid: Grid
    ) -> tuple[np.ndarray, np.ndarray]:
        usual, axis = self._usual[slots], np.arctan2(codes[:, 7], codes[:, 6]) / 2
        backwards = np.cos(axis) * codes[:, 8] + np.sin(axis) * codes[:, 9] < 0
        place = codes[:, :2] + grid.middles(cells), codes[:, 2] + usual[:, 2]
        size = grown(usual[:, 3:6], codes[:, 3:6])
        yaw = wrapped(axis + np.pi * backwards)
        return np.column_stack([*place, size, yaw]), slots
