"""The second stage's view of a rough box: the points around it, in its own frame.

It follows LiDAR R-CNN (Li et al., 2021). Each view is also mirrored so that the sensor is behind
and to the right, which leaves a quarter as many cases to learn.

With velocities, the points of earlier sweeps are first moved on by the rough one. How fast the
object's four sides still drift from sweep to sweep then shows its error. That is measured here,
since a network learns it only slowly from the points.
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
_AGES = 10  # groups of sweeps
DRIFT_FEATURES = 5 * (_AGES - 1) + 4  # more of a box's settings, with velocities

_POINTS = 96
_MARGIN = 0.9, 0.6, 0.5  # metres, on each side
UNITS = np.array([0.25, 0.15, 0.12, 0.12, 0.08, 0.08, 0.08])  # of the corrections
_SPEED_UNIT, _MOST_DRIFT = 2.0, 16.0  # m/s
_CAUGHT = 6.0  # m/s of error along a box, for which its sides are still followed in every sweep
_CLEARANCE = 0.25  # metres over the base of a box, below which a point may be of the ground


def closeup_inputs(
    scan: np.ndarray, values: np.ndarray, classes: np.ndarray, spec: DetectionSpec
) -> dict[str, np.ndarray]:
    """The second stage's inputs: the points around each rough box, and its size and view."""
    sensor = rotate_z(-values[:, :2], -values[:, 6])
    moves, mirrors = bool(spec.network.velocity), _mirrors(values)
    points = np.zeros((len(values), _POINTS, CLOSEUP_FEATURES + moves), np.float32)
    counts, moving = np.zeros(len(values)), np.zeros((len(values), 9))
    moving[:, : values.shape[1]] = values
    sides = np.full((len(values), _AGES, 5), np.nan)
    step = max(spec.sweeps.seconds if spec.sweeps else 0, 1e-3) / (_AGES - 1)
    _gather(scan, moving, mirrors, step, points, counts, sides)
    distance = np.hypot(*sensor.T) + 1e-3
    size = 4 * np.log(values[:, 3:6] / spec.usual[classes, 3:6])
    pitch = np.arctan2(values[:, 2], distance)
    view = np.abs(sensor) / distance[:, None], np.log1p(distance) - 3, pitch
    setting = [size, *view, np.log1p(counts) / 2 - 2, np.eye(len(spec.classes))[classes]]
    setting += _drifts(sides) if moves else []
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


def _drifts(sides: np.ndarray) -> list[np.ndarray]:
    """The speed of each side: from each older group to the latest, and over all pairs of groups.

    `sides` has, for each box and group, its least and greatest place along and across, and its lag.
    """
    older, newer = np.tril_indices(_AGES, -1)
    places, lags = np.split(sides[:, newer] - sides[:, older], [4], axis=2)
    speeds = (places / -np.minimum(lags, -1e-3)).clip(-_MOST_DRIFT, _MOST_DRIFT) / _SPEED_UNIT
    known = ~np.isnan(speeds[..., :1])
    middle = np.take_along_axis(np.sort(speeds, axis=1), known.sum(1, keepdims=True) // 2, 1)
    parts = speeds[:, newer == 0] / 2, known[:, newer == 0], middle
    return [np.nan_to_num(own).reshape(len(sides), own.shape[1] * own.shape[2]) for own in parts]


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
    step: float,
    points: np.ndarray,
    counts: np.ndarray,
    sides: np.ndarray,
) -> None:
    """Fill `points` with those around each box, in its own frame, and `sides` by steps of lag.

    Of too many it takes some at even steps, and too few are repeated.
    """
    near, slots, oldest = np.empty((len(scan), 5)), points.shape[1], 0.0
    xs, ys = scan[:, 0].copy(), scan[:, 1].copy()
    listed, is_close = np.empty(len(scan), np.int64), np.empty(len(scan), np.bool_)
    for lag in scan[:, LAG]:
        oldest = max(oldest, abs(lag))
    for m in range(len(values)):
        x, y, z, length, width, height, yaw, vx, vy = values[m]
        cos, sin, count, close = np.cos(yaw), np.sin(yaw), 0, 0
        reach = length / 2 + _MARGIN[0], width / 2 + _MARGIN[1], height / 2 + _MARGIN[2]
        radius = np.hypot(reach[0], reach[1]) + (np.hypot(vx, vy) + _CAUGHT) * oldest + 0.01
        rough = np.float32(x), np.float32(y), np.float32(radius)
        for i in range(len(scan)):  # in a form that LLVM vectorises
            is_close[i] = (abs(xs[i] - rough[0]) < rough[2]) & (abs(ys[i] - rough[1]) < rough[2])
        for i in range(len(scan)):
            listed[close] = i
            close += is_close[i]
        for i in listed[:close]:
            lag = scan[i, LAG]
            dx, dy, up = scan[i, 0] + vx * lag - x, scan[i, 1] + vy * lag - y, scan[i, 2] - z
            along = (dx * cos + dy * sin) * mirrors[m, 0]
            across = (dy * cos - dx * sin) * mirrors[m, 1]
            if abs(across) >= reach[1] or abs(up) >= reach[2]:
                continue
            if abs(along) < reach[0]:
                near[count] = along, across, up, np.float64(scan[i, BRIGHTNESS]), np.float64(lag)
                count += 1
            if abs(along) < reach[0] + _CAUGHT * lag and up > _CLEARANCE - height / 2:
                own = sides[m, min(max(int(lag / step + 0.5), 0), _AGES - 1)]
                own[0], own[1] = np.fmin(own[0], along), np.fmin(own[1], across)
                own[2], own[3], own[4] = np.fmax(own[2], along), np.fmax(own[3], across), lag
        counts[m] = count
        for slot in range(slots if count else 0):
            i = slot * count // slots
            for axis in range(3):
                points[m, slot, axis] = near[i, axis]
                beyond = abs(near[i, axis]) - values[m, 3 + axis] / 2
                points[m, slot, 3 + axis] = max(3 * beyond, -1.5)
            points[m, slot, 6] = near[i, 3]
            if points.shape[2] > CLOSEUP_FEATURES:
                points[m, slot, 7] = 4 * near[i, 4]
