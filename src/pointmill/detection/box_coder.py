"""The two ways to encode boxes on a grid: anchors, and peaks of a heat map."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pointmill.boxes import wrap_angle
from pointmill.detection.spec import DetectionSpec
from pointmill.geometry.overlap import bev_iou
from pointmill.geometry.pillars import Grid

# What the two ways of writing boxes on a grid have in common.
#
# A detector's maps have some scores for each cell, then some boxes. The boxes of all cells, in
# order, are its rows.

IGNORED = -1
_MOST_GROWTH = 3  # the logarithm of a size over the usual one


@dataclass(frozen=True)
class Targets:
    """What a detector's maps should hold for one scan."""

    scores: np.ndarray  # cells x scores: from 0 to 1, or `IGNORED`
    rows: np.ndarray  # those that should give a box
    codes: np.ndarray  # what each of them should give
    weights: np.ndarray


class BoxCoder(Protocol):
    """Turns boxes into the targets for a detector's maps, and the maps back into boxes."""

    scores: int  # for each cell
    boxes: int  # for each cell
    width: int  # of a box's code

    def encode(self, values: np.ndarray, classes: np.ndarray, grid: Grid) -> Targets:
        """Make the training targets.

        A box of class `IGNORED` is neither an object nor background.
        """

    def decode(
        self, codes: np.ndarray, cells: np.ndarray, slots: np.ndarray, grid: Grid
    ) -> tuple[np.ndarray, np.ndarray]:
        """The boxes and classes of some scores, given the codes of all boxes in their cells."""


def cells_near(box: np.ndarray, reach: float, grid: Grid) -> np.ndarray:
    column, row = ((box[:2] - [grid.x, grid.y]) // grid.cell).astype(int).tolist()
    steps = int(np.ceil(reach / grid.cell))
    rows = np.arange(max(row - steps, 0), min(row + steps + 1, grid.rows))
    columns = np.arange(max(column - steps, 0), min(column + steps + 1, grid.columns))
    return np.asarray((rows[:, None] * grid.columns + columns).ravel())


def grown(sizes: np.ndarray, logarithms: np.ndarray) -> np.ndarray:
    return np.asarray(sizes * np.exp(logarithms.clip(-_MOST_GROWTH, _MOST_GROWTH)))


# Boxes as corrections to two anchors a class in each cell (Lang et al., "PointPillars", 2019).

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
            iou = bev_iou(self._placed(rows, grid), squared[None])[:, 0]
            flat[rows[iou >= low]] = IGNORED
            owners[rows[iou >= high]] = owners[rows[iou.argmax()]] = number

        flat[rows := np.flatnonzero(owners >= 0)] = 1
        boxes, anchors = values[owners[rows]], self._placed(rows, grid)
        turn = wrap_angle(boxes[:, 6] - anchors[:, 6])
        place = (boxes[:, :3] - anchors[:, :3]) / _units(anchors)
        size = np.log(boxes[:, 3:6] / anchors[:, 3:6])
        codes = np.column_stack([place, size, wrap_angle(turn, np.pi), np.abs(turn) >= np.pi / 2])
        return Targets(scores, rows, codes, np.ones(len(rows)))

    def decode(
        self, codes: np.ndarray, cells: np.ndarray, slots: np.ndarray, grid: Grid
    ) -> tuple[np.ndarray, np.ndarray]:
        codes = codes.reshape(-1, self.boxes, self.width)[np.arange(len(slots)), slots]
        anchors = self._placed(cells * self.boxes + slots, grid)
        place = anchors[:, :3] + codes[:, :3] * _units(anchors)
        yaw = wrap_angle(anchors[:, 6] + wrap_angle(codes[:, 6], np.pi) + np.pi * (codes[:, 7] > 0))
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


# Boxes as peaks in a heat map for each class (Yin et al., "CenterPoint", 2021).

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
        yaw = wrap_angle(axis + np.pi * backwards)
        return np.column_stack([*place, size, yaw]), slots
