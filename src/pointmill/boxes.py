"""Upright 3D bounding boxes, in the coordinate frame of their cloud.

That is in metres, with the sensor at the origin and z up; on a vehicle, x is forward and y left. A
box's centre is its middle, not its base. Its length lies along its heading, and its yaw is the
angle in radians from the x axis to that heading, anticlockwise when seen from above.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

NO_TRACK = -1

_EDGES = [(n, n // 4 * 4 + (n + 1) % 4) for n in range(8)] + [(n, n + 4) for n in range(4)]
_SIGNS = np.array([[x, y, z] for z in (-1, 1) for x, y in ((1, 1), (-1, 1), (-1, -1), (1, -1))])


@dataclass(frozen=True)
class Box:
    """One 3D bounding box. `size` is length, width and height; a true box has a `score` of 1.

    `velocity` is along x and y in m/s. It and the fields after it are None where unknown.
    """

    center: tuple[float, float, float]
    size: tuple[float, float, float]
    yaw: float
    class_name: str
    score: float = 1.0
    velocity: tuple[float, float] | None = None
    track_id: int | None = None
    attribute: str | None = None  # its state, such as `vehicle.parked`


@dataclass(frozen=True, eq=False)
class Boxes:
    """A set of boxes as arrays. A row of `values` is x, y, z, length, width, height and yaw."""

    values: np.ndarray
    names: np.ndarray
    scores: np.ndarray
    velocities: np.ndarray  # M x 2; NaN where unknown
    track_ids: np.ndarray  # `NO_TRACK` where unknown
    attributes: np.ndarray  # empty where unknown

    @classmethod
    def of(
        cls,
        values: object,
        names: Iterable[str],
        scores: object = 1.0,
        velocities: object = np.nan,
        track_ids: object = NO_TRACK,
        attributes: object = "",
    ) -> "Boxes":
        """After the names, one value may stand for all boxes."""
        count = len(rows := np.asarray(values, np.float64).reshape(-1, 7))
        return cls(
            rows,
            np.array(names if isinstance(names, np.ndarray) else list(names), str),
            np.full(count, scores, np.float64),
            np.full((count, 2), velocities if count else 0, np.float64),
            np.full(count, track_ids, np.int64),
            np.full(count, np.asarray(attributes, str)),
        )

    @classmethod
    def gather(cls, boxes: Sequence[Box]) -> "Boxes":
        return cls.of(
            [[*box.center, *box.size, box.yaw] for box in boxes],
            [box.class_name for box in boxes],
            [box.score for box in boxes],
            [(np.nan, np.nan) if box.velocity is None else box.velocity for box in boxes],
            [NO_TRACK if box.track_id is None else box.track_id for box in boxes],
            [box.attribute or "" for box in boxes],
        )

    @classmethod
    def joined(cls, parts: Iterable["Boxes"]) -> "Boxes":
        columns = zip(*(vars(part).values() for part in (cls.of([], []), *parts)), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> "Boxes":
        return Boxes(*(column[rows] for column in vars(self).values()))

    def __iter__(self) -> Iterator[Box]:
        columns = (column.tolist() for column in vars(self).values())
        for row, name, score, (vx, vy), track, attribute in zip(*columns, strict=True):
            x, y, z, length, width, height, yaw = row
            velocity = None if math.isnan(vx + vy) else (vx, vy)
            known = velocity, None if track == NO_TRACK else track, attribute or None
            yield Box((x, y, z), (length, width, height), yaw, name, score, *known)

    def moved(self, pose: np.ndarray) -> "Boxes":
        """The boxes in another frame, given the 4 x 4 transform into it. They stay upright."""
        values, turn = self.values.copy(), pose[:2, :2].T
        values[:, :3] = transformed(values[:, :3], pose)
        heading = np.column_stack([np.cos(values[:, 6]), np.sin(values[:, 6])]) @ turn
        values[:, 6] = np.arctan2(heading[:, 1], heading[:, 0])
        return replace(self, values=values, velocities=self.velocities @ turn)


def transformed(xyz: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """The points in another frame, given the 4 x 4 transform into it."""
    return np.asarray(xyz @ pose[:3, :3].T + pose[:3, 3])


def pose_matrix(translation: Sequence[float], quaternion: Sequence[float]) -> np.ndarray:
    """The 4 x 4 transform of a translation and a rotation, whose quaternion is w, x, y, z."""
    w, x, y, z = np.divide(quaternion, np.linalg.norm(quaternion))
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix = np.eye(4)
    matrix[:3, :3] += 2 * w * cross + 2 * cross @ cross
    matrix[:3, 3] = translation
    return matrix


def is_rigid(pose: np.ndarray, may_mirror: bool = False) -> bool:
    """Whether a matrix is 4 x 4, and only turns and shifts. Two decimals are enough."""
    if pose.shape != (4, 4) or not np.isfinite(pose).all():
        return False
    turn, rest = pose[:3, :3], np.eye(4)
    rest[:3, :3], rest[3] = turn @ turn.T, pose[3]
    return bool(np.abs(rest - np.eye(4)).max() < 0.02 and (may_mirror or np.linalg.det(turn) > 0))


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
