"""The second stage's view of a rough box: the points around it, in its own frame.

It follows LiDAR R-CNN (Li et al., 2021). Each view is also mirrored so that the sensor is behind
and to the right, which leaves a quarter as many cases to learn.

With velocities, the points of earlier sweeps are first moved on by the rough one. What is left of
their trail then shows its error.
"""

import numpy as np

from pointmill.boxes import rotate_z, wrap_angle
from pointmill.detection.box_coder import grown
from pointmill.detection.scans import BRIGHTNESS, LAG, VELOCITY
from pointmill.detection.spec import DetectionSpec
from pointmill.geometry.jit import allocating_kernel

# The output: seven for each box, the logit of its quality, and any two for its velocity.
CORRECTIONS = "corrections"
CLOSEUP_FEATURES, SETTING_FEATURES = 7, 8  # the latter beside one for each class
MOTION_FEATURES = 2  # of a point: its lag, and that less the mean of the box's points

_POINTS = 96
_MARGIN = np.array([0.9, 0.6, 0.5])  # metres, on each side
UNITS = np.array([0.25, 0.15, 0.12, 0.12, 0.08, 0.08, 0.08])  # of the corrections
_SPEED_UNIT = 0.8  # m/s


def closeup_inputs(
    scan: np.ndarray, values: np.ndarray, classes: np.ndarray, spec: DetectionSpec
) -> dict[str, np.ndarray]:
    """The second stage's inputs: the points around each rough box, and its size and view."""
    sensor = rotate_z(-values[:, :2], -values[:, 6])
    width = CLOSEUP_FEATURES + MOTION_FEATURES * bool(spec.network.velocity)
    points = np.zeros((len(values), _POINTS, width), np.float32)
    counts, moving = np.zeros(len(values)), np.zeros((len(values), 9))
    moving[:, : values.shape[1]] = values
    _gather(scan, moving, _mirrors(values), _MARGIN, points, counts)
    distance = np.hypot(*sensor.T) + 1e-3
    size = 4 * np.log(values[:, 3:6] / spec.usual[classes, 3:6])
    pitch = np.arctan2(values[:, 2], distance)
    view = np.abs(sensor) / distance[:, None], np.log1p(distance) - 3, pitch
    setting = [size, *view, np.log1p(counts) / 2 - 2, np.eye(len(spec.classes))[classes]]
    return {"closeups": points, "settings": np.column_stack(setting).astype(np.float32)}


def corrections_to(true: np.ndarray, rough: np.ndarray) -> np.ndarray:
    """The corrections that would turn the rough boxes into the true ones."""
    mirrors = _mirrors(rough)
    shift = rotate_z(true[:, :3] - rough[:, :3], -rough[:, 6])
    turn = wrap_angle(true[:, 6] - rough[:, 6], np.pi) * mirrors.prod(axis=1)
    size = np.log(true[:, 3:6] / rough[:, 3:6])
    steps = np.column_stack([shift * mirrors, size, turn]) / UNITS
    if not rough[:, VELOCITY].shape[1]:
        return np.asarray(steps)
    gain = rotate_z(true[:, VELOCITY] - rough[:, VELOCITY], -rough[:, 6]) * mirrors[:, :2]
    return np.column_stack([steps, gain / _SPEED_UNIT])


def corrected(rough: np.ndarray, corrections: np.ndarray) -> np.ndarray:
    mirrors, steps = _mirrors(rough), corrections[:, :7] * UNITS
    place = rough[:, :3] + rotate_z(steps[:, :3] * mirrors, rough[:, 6])
    yaw = wrap_angle(rough[:, 6] + steps[:, 6] * mirrors.prod(axis=1))
    if (velocity := rough[:, VELOCITY]).shape[1]:
        velocity = velocity + rotate_z(
            corrections[:, 8:] * _SPEED_UNIT * mirrors[:, :2], rough[:, 6]
        )
    return np.column_stack([place, grown(rough[:, 3:6], steps[:, 3:6]), yaw, velocity])


def _mirrors(values: np.ndarray) -> np.ndarray:
    """1 or -1 for each of a box's axes."""
    mirrors = np.where(rotate_z(values[:, :3], -values[:, 6]) < 0, -1.0, 1.0)
    mirrors[:, 2] = 1
    return mirrors


@allocating_kernel
def _gather(
    scan: np.ndarray,
    values: np.ndarray,
    mirrors: np.ndarray,
    margin: np.ndarray,
    points: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Fill `points` with those around each box, in its own frame.

    Of too many it takes some at even steps, and too few are repeated.
    """
    near, slots = np.empty((len(scan), 5)), points.shape[1]
    for m in range(len(values)):
        x, y, z, length, width, height, yaw, vx, vy = values[m]
        cos, sin, count = np.cos(yaw), np.sin(yaw), 0
        reach = length / 2 + margin[0], width / 2 + margin[1], height / 2 + margin[2]
        for i in range(len(scan)):
            lag = scan[i, LAG]
            dx, dy, up = scan[i, 0] + vx * lag - x, scan[i, 1] + vy * lag - y, scan[i, 2] - z
            along, across = dx * cos + dy * sin, dy * cos - dx * sin
            if abs(along) < reach[0] and abs(across) < reach[1] and abs(up) < reach[2]:
                near[count, 0], near[count, 1] = along * mirrors[m, 0], across * mirrors[m, 1]
                near[count, 2], near[count, 3], near[count, 4] = up, scan[i, BRIGHTNESS], lag
                count += 1
        counts[m], mean_lag = count, near[:count, 4].sum() / max(count, 1)
        for slot in range(slots if count else 0):
            i = slot * count // slots
            for axis in range(3):
                points[m, slot, axis] = near[i, axis]
                beyond = abs(near[i, axis]) - values[m, 3 + axis] / 2
                points[m, slot, 3 + axis] = max(3 * beyond, -1.5)
            points[m, slot, 6] = near[i, 3]
            if points.shape[2] > CLOSEUP_FEATURES:
                points[m, slot, 7], points[m, slot, 8] = 4 * near[i, 4], 4 * (near[i, 4] - mean_lag)
