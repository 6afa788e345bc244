"""Upright 3D bounding boxes, in the coordinate frame of their cloud.

That is in metres, with the sensor at the origin and z up; on a vehicle, x is forward and y left. A
box's centre is its middle, not its base. Its length lies along its heading, and its yaw is the
angle in radians from the x axis to that heading, anticlockwise when seen from above.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_EDGES = [(n, n // 4 * 4 + (n + 1) % 4) for n in range(8)] + [(n, n + 4) for n in range(4)]
_SIGNS = np.array([[x, y, z] for z in (-1, 1) for x, y in ((1, 1), (-1, 1), (-1, -1), (1, -1))])


@dataclass(frozen=True)
class Box:
    """One 3D bounding box. `size` is length, width and height; a true box has a `score` of 1."""

    center: tuple[float, float, float]
    size: tuple[float, float, float]
    yaw: float
    class_name: str
    score: float = 1.0


@dataclass(frozen=True, eq=False)
class Boxes:
    """A set of boxes as arrays. A row of `values` is x, y, z, length, width, height and yaw."""

    values: np.ndarray
    names: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, values: object, names: Iterable[str], scores: object = 1.0) -> "Boxes":
        rows = np.asarray(values, np.float64).reshape(-1, 7)
        return cls(rows, np.array(list(names), str), np.ones(len(rows)) * np.asarray(scores))

    @classmethod
    def gather(cls, boxes: Sequence[Box]) -> "Boxes":
        values = [[*box.center, *box.size, box.yaw] for box in boxes]
        return cls.of(values, (box.class_name for box in boxes), [box.score for box in boxes])

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> "Boxes":
        return Boxes(self.values[rows], self.names[rows], self.scores[rows])

    def __iter__(self) -> Iterator[Box]:
        columns = self.values.tolist(), self.names.tolist(), self.scores.tolist()
        for (x, y, z, length, width, height, yaw), name, score in zip(*columns, strict=True):
            yield Box((x, y, z), (length, width, height), yaw, name, score)


def corners(values: np.ndarray) -> np.ndarray:
    """The M x 8 x 3 corners: the base, anticlockwise from the front left, then the top."""
    return rotate_z(values[:, None, 3:6] * _SIGNS / 2, values[:, 6:]) + values[:, None, :3]


def edges(values: np.ndarray) -> np.ndarray:
    """The M x 12 x 2 x 3 end points of the boxes' edges."""
    return corners(values)[:, np.array(_EDGES)]


def rotate_z(points: np.ndarray, angle: np.ndarray | float) -> np.ndarray:
    """A copy of the points, rotated by `angle` about the z axis."""
    result, cos, sin = points.copy(), np.cos(angle), np.sin(angle)
    result[..., 0] = points[..., 0] * cos - points[..., 1] * sin
    result[..., 1] = points[..., 0] * sin + points[..., 1] * cos
    return result


def wrap_angle(angle: np.ndarray, period: float = 2 * np.pi) -> np.ndarray:
    """The angle, wrapped to within half a period of zero."""
    return np.asarray((angle + period / 2) % period - period / 2)
