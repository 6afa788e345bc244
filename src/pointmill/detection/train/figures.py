"""Simulated people and cyclists, as a spinning scanner would see them.

A figure is a set of capsules, each a row of two ends and a radius, in metres. It stands at the
origin and faces along x.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pointmill.boxes import rotate_z
from pointmill.detection.scans import BRIGHTNESS, COLUMNS

Rng = np.random.Generator
Figure = Callable[[Rng], np.ndarray]

_RANGES = 4.0, 48.0
_RING_GAP = 2.0  # times the step along a ring
_NOISE, _BEAM = 0.015, 0.0006  # metres; and radians, by which a beam catches more than its axis
_GROUND = np.array([0.4, 0.3])  # metres of it, on each side of a box


def _limb(*joints: Sequence[float] | np.ndarray, radii: Sequence[float]) -> list[list[float]]:
    return [[*a, *b, r] for a, b, r in zip(joints[:-1], joints[1:], radii, strict=True)]


def _swung(length: float, angle: float) -> np.ndarray:
    """A bone that hangs down, swung forwards by this angle."""
    return length * np.array([np.sin(angle), 0, -np.cos(angle)])


def _trunk(hip: np.ndarray, lean: float, rng: Rng) -> tuple[list[list[float]], np.ndarray]:
    """The body with its head and any pack, and the place of its neck."""
    neck, girth = hip - _swung(0.5, -lean), rng.uniform(0.1, 0.15)
    head, parts = neck - _swung(0.19, -lean / 2), []
    for side in np.array([[0, 0.07, 0], [0, -0.07, 0]]):
        parts += _limb(hip + side, neck + side - [0, 0, 0.06], radii=[girth])
    parts += _limb(head - [0, 0, 0.05], head, radii=[rng.uniform(0.085, 0.115)])
    if rng.random() < 0.25:
        back = (hip + neck) / 2 - [0.17, 0, 0]
        parts += _limb(back, back + (neck - hip) / 3, radii=[0.13])
    return parts, neck


def person(rng: Rng) -> np.ndarray:
    """Someone who stands or walks, perhaps with a bag or a long coat."""
    swing = rng.uniform(-0.42, 0.42) * (rng.random() < 0.8)
    hip = np.array([0, 0, 0.05 + 0.87 * np.cos(swing)])
    parts, neck = _trunk(hip, rng.normal(0.05, 0.07), rng)
    for sign in (-1, 1):
        top, angle = hip + np.array([0, sign * rng.uniform(0.07, 0.12), 0]), sign * swing
        knee = top + _swung(0.44, angle + 0.08)
        ankle = knee + _swung(0.42, angle - rng.uniform(0, 0.15 + 1.2 * max(-angle, 0)))
        parts += _limb(top, knee, ankle, ankle + np.array([0.15, 0, 0]), radii=[0.085, 0.06, 0.045])
        shoulder, out = neck + np.array([0, sign * 0.2, -0.04]), [0, sign * rng.uniform(0, 0.06), 0]
        elbow = shoulder + _swung(0.3, rng.normal(-angle, 0.15)) + out
        hand = elbow + _swung(0.3, rng.exponential(0.4) - angle)
        parts += _limb(shoulder, elbow, hand, radii=[0.055, 0.045])
        if rng.random() < 0.12:
            parts += _limb(hand - [0.08, 0, 0.15], hand + np.array([0.08, 0, -0.2]), radii=[0.1])
    if rng.random() < 0.2:
        parts += _limb(hip, hip - [0, 0, 0.25], radii=[0.19])
    return np.array(parts) * rng.normal(1, 0.065) * (0.75 if rng.random() < 0.05 else 1)


def cyclist(rng: Rng) -> np.ndarray:
    """Someone on a bicycle, upright or bent over, perhaps with a basket or panniers."""
    radius, half = rng.uniform(0.31, 0.36), rng.uniform(0.5, 0.57)
    hip = np.array([-0.24, 0, rng.uniform(0.95, 1.1)])
    bar = np.array([rng.uniform(0.25, 0.42), 0, rng.uniform(0.95, 1.15)])
    crank, turn = np.array([-0.08, 0, 0.3]), rng.uniform(0, 2 * np.pi)
    parts, neck = _trunk(hip, rng.uniform(0.1, 0.8), rng)
    for sign in (-1, 1):
        hub, side = np.array([sign * half, 0, radius]), np.array([0, sign, 0])
        rim = [hub + _swung(radius - 0.02, angle) for angle in np.linspace(0, 2 * np.pi, 9)]
        parts += _limb(*rim, radii=[0.022] * 8) + _limb(hub, bar if sign > 0 else hip, radii=[0.02])
        foot = crank + sign * _swung(0.17, turn) + 0.14 * side
        reach = np.linalg.norm(leg := foot - hip)
        bend = np.sqrt(max(0.46**2 - reach**2 / 4, 0)) / reach * np.array([-leg[2], 0, leg[0]])
        knee = hip + leg / 2 + bend + 0.08 * side
        parts += _limb(hip + 0.1 * side, knee, foot, radii=[0.08, 0.055])
        parts += _limb(neck + 0.19 * side, bar + 0.27 * side, bar, radii=[0.05, 0.02])
        if rng.random() < 0.2:
            load = hub + np.array([0, 0, 0.5])
            parts += _limb(load - 0.1 * side, load + 0.1 * side, radii=[0.13])
    parts += _limb(hip, crank, bar - [0, 0, 0.2], radii=[0.022, 0.025])
    return np.array(parts) * rng.normal(1, 0.04)


def decoy(rng: Rng) -> np.ndarray:
    """A post, a sign, a trunk or a shrub, so that not all that is pasted is an object."""
    kind, parts = int(rng.integers(4)), []
    top = np.array([*rng.normal(0, 0.04, 2), rng.uniform(*((0.5, 1.1), (2.1, 3))[kind > 0])])
    if kind < 3:
        parts += _limb(np.zeros(3), top, radii=[rng.uniform(0.03, (0.25, 0.06, 0.25)[kind])])
    if kind == 1:
        plate, across = top * rng.uniform(0.4, 1), np.array([0, rng.uniform(0.1, 0.4), 0])
        for drop in np.arange(0, rng.uniform(0.3, 0.9), 0.08)[:, None] * [0, 0, 1]:
            parts += _limb(plate - drop - across, plate - drop + across, radii=[0.04])
    size = rng.uniform([0.15, 0.15, 0.7], [0.8, 0.4, 2.2])
    for leaf in rng.uniform([-1, -1, 0.05], 1, (40 * (kind == 3), 3)) * size:
        parts += _limb(leaf, leaf + rng.normal(0, 0.08, 3), radii=[rng.uniform(0.03, 0.14)])
    return np.array(parts)


FIGURES: dict[str, Figure] = {
    **dict.fromkeys(("pedestrian", "person", "people"), person),
    **dict.fromkeys(("cyclist", "bicyclist"), cyclist),
}


def scanned(figure: Figure, ground: float, density: float, rng: Rng) -> tuple[np.ndarray, ...]:
    """A figure's box somewhere ahead, and its points with the ground around, in the box's frame.

    `ground` is a height, and `density` the scanner's points in a steradian.
    """
    parts = figure(rng)
    ends, radii = parts[:, :6].reshape(-1, 2, 3), parts[:, 6]
    low = (ends.min(axis=1) - radii[:, None]).min(axis=0) * [1, 1, 0]
    high = (ends.max(axis=1) + radii[:, None]).max(axis=0)
    size, ends = high - low + rng.uniform(0, [0.2, 0.12, 0.06]), ends - (low + high) / 2
    size[0] = max(size[0], rng.uniform(0.65, 1))  # labels leave room for a stride
    size[1] *= rng.uniform(0.75, 1) if figure is cyclist else 1  # and may cut a handlebar off
    distance, bearing = rng.uniform(*_RANGES), rng.uniform(-0.6, 0.6)
    place = distance * np.cos(bearing), distance * np.sin(bearing), ground + high[2] / 2
    box = np.array([*place, *size, rng.uniform(-np.pi, np.pi)])

    sensor = rotate_z(-box[None, :3], -box[6])[0]
    rays = _rays(sensor, size / 2 + [*_GROUND, 0], np.sqrt(1 / (density * _RING_GAP)), rng)
    depth, part = _first_hits(sensor, rays, ends, radii + _BEAM * distance)
    shades = rng.normal(rng.uniform(0.35, 0.65), 0.1, 4)[part * 4 // len(parts)]
    is_ground = np.isinf(depth)
    depth[is_ground] = (-high[2] / 2 - sensor[2]) / np.minimum(rays[is_ground, 2], -1e-6)
    points = np.zeros((len(rays), COLUMNS), np.float32)
    points[:, :3] = sensor + rays * rng.normal(depth, _NOISE)[:, None]
    shades = rng.normal(np.where(is_ground, rng.uniform(0.3, 0.6), shades), 0.08).clip(0, 0.95)
    points[:, BRIGHTNESS] = shades * (rng.random(len(rays)) > rng.uniform(0, distance / 100))
    is_near = (np.abs(points[:, :2]) < size[:2] / 2 + _GROUND).all(axis=1)
    return box, points[is_near & (rng.random(len(rays)) < rng.uniform(0.75, 1))]


def _rays(sensor: np.ndarray, reach: np.ndarray, step: float, rng: Rng) -> np.ndarray:
    """The directions of the beams that may meet a box around the origin."""
    distance, radius = np.hypot(*sensor[:2]), np.hypot(*reach[:2])
    width = np.arctan2(radius, distance)
    tilts = np.arctan2(
        reach[2] * np.array([[-1], [1]]) - sensor[2], distance + np.array([-radius, radius])
    )
    rings = np.arange(tilts.min() - rng.random() * step * _RING_GAP, tilts.max(), step * _RING_GAP)
    turns = np.arctan2(-sensor[1], -sensor[0]) + np.arange(-width, width, step)
    turn = (turns + step * rng.random((len(rings), 1))).ravel()
    tilt = rings.repeat(len(turns))
    return np.column_stack([np.cos(turn) * np.cos(tilt), np.sin(turn) * np.cos(tilt), np.sin(tilt)])


def _first_hits(
    sensor: np.ndarray, rays: np.ndarray, ends: np.ndarray, radii: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far each beam goes, and which capsule stops it. One that meets none goes on for ever."""
    starts, axes = ends[:, 0] - sensor, ends[:, 1] - ends[:, 0]
    to_start, along = rays @ starts.T, rays @ axes.T
    squared, slant = (axes**2).sum(axis=1), (starts * axes).sum(axis=1)
    nearest = ((to_start * along - slant) / (squared - along**2 + 1e-9)).clip(0, 1)
    depth = to_start + nearest * along
    miss = (starts**2).sum(axis=1) + nearest * (2 * slant + nearest * squared) - depth**2
    depth = np.where(miss < radii**2, depth - np.sqrt(np.abs(radii**2 - miss)), np.inf)
    return depth.min(axis=1), depth.argmin(axis=1)


def angular_density(scan: np.ndarray) -> float:
    """The points in a steradian, among the upper beams of a scan."""
    tilt = np.arctan2(scan[:, 2], np.hypot(scan[:, 0], scan[:, 1]))
    low, high = np.quantile(tilt, [0.45, 0.85])
    degrees = np.unique(np.degrees(np.arctan2(scan[:, 1], scan[:, 0])) // 1)
    return float(0.4 * len(scan) / max((high - low) * np.radians(len(degrees)), 1e-3))
