"""A scan with its boxes, and the random changes that training makes to it."""

from dataclasses import dataclass, replace

import numpy as np

from pointmill.boxes import turned
from pointmill.detection.box_coder import IGNORED
from pointmill.detection.config import BoxAugmentation
from pointmill.detection.features import BRIGHTNESS, UNKNOWN
from pointmill.geometry.overlap import box_of_points, footprint_iou

Rng = np.random.Generator

# Labels are not exact, so an object goes with what is just around it, the ground included.
_SURROUNDINGS = np.array([0, 0, -0.05, 0.8, 0.6, 0.4, 0])
_FEWEST_POINTS = 2


@dataclass(frozen=True)
class Scene:
    """A scan, with the values (M x 7) and the class numbers of its boxes."""

    scan: np.ndarray
    values: np.ndarray
    classes: np.ndarray  # `IGNORED` for a box that is neither an object nor background

    @property
    def owners(self) -> np.ndarray:
        """The box that each point goes with, or -1."""
        return box_of_points(self.scan, surroundings(self.values))

    @property
    def counts(self) -> np.ndarray:
        """The number of points inside each box."""
        inside = box_of_points(self.scan, self.values)
        return np.bincount(inside[inside >= 0], minlength=len(self.values))

    def around(self, middle: np.ndarray, reach: float) -> "Scene":
        """The points and boxes within `reach` of `middle`, in plan."""
        near = (self.scan[:, 0] - middle[0]) ** 2 + (self.scan[:, 1] - middle[1]) ** 2 < reach**2
        kept = np.hypot(*(self.values[:, :2] - middle).T) < reach + self.values[:, 3] / 2
        return Scene(self.scan[near], self.values[kept], self.classes[kept])

    def ignoring_sparse_boxes(self) -> "Scene":
        return replace(self, classes=np.where(self.counts < _FEWEST_POINTS, IGNORED, self.classes))


def surroundings(values: np.ndarray) -> np.ndarray:
    """The boxes, grown to take in what is just around them."""
    return np.asarray(values + _SURROUNDINGS)


def vary_objects(scene: Scene, settings: BoxAugmentation, rng: Rng) -> Scene:
    """Stretch each object from its base, turn it and move it, unless it would touch another."""
    old, count = scene.values, len(scene.values)
    new = old.copy()
    new[:, 3:6] *= 1 + rng.uniform(-1, 1, (count, 3)) * settings.object_scale * [1.5, 1, 1]
    new[:, 2] += (new[:, 5] - old[:, 5]) / 2
    new[:, :3] += rng.normal(0, settings.object_shift, (count, 3))
    new[:, 6] += rng.uniform(-1, 1, count) * settings.object_turn
    touching = np.maximum(footprint_iou(new, new), footprint_iou(new, old)) > np.eye(count)
    new[touching.any(axis=1)] = old[touching.any(axis=1)]

    scan, owners = scene.scan.copy(), scene.owners
    owner = owners[moved := np.flatnonzero(owners >= 0)]
    stretch = new[:, 3:6] / old[:, 3:6]
    local = turned(scan[moved, :3] - old[owner, :3], -old[owner, 6]) * stretch[owner]
    scan[moved, :3] = turned(local, new[owner, 6]) + new[owner, :3]
    gain, shade = 2 ** rng.normal(0, settings.brightness, count)[owner], scan[moved, BRIGHTNESS]
    lit = shade.clip(0) * gain
    scan[moved, BRIGHTNESS] = np.where(shade < 0, UNKNOWN, lit / (lit + 1 - shade))
    return Scene(scan, new, scene.classes)


def vary_scene(
    scene: Scene, spot: np.ndarray, settings: BoxAugmentation, rng: Rng
) -> tuple[Scene, np.ndarray]:
    """Mirror, turn, scale, shift and thin the scene. Also returns where `spot` (x, y) has gone."""
    flips = np.where((rng.random(2) < 0.5) & [settings.reverse, settings.mirror], -1, 1)
    turn = rng.uniform(-1, 1) * settings.turn
    scale = 1 + rng.uniform(-1, 1) * settings.scale
    matrix = scale * turned(np.diag([*flips, 1.0]), turn)
    shift = rng.normal(0, settings.shift, 3)
    scan = scene.scan[rng.random(len(scene.scan)) < rng.uniform(settings.thinning, 1)]
    scan[:, :3] = scan[:, :3] @ matrix.astype(np.float32) + shift.astype(np.float32)
    if rng.random() < settings.field_dropout:
        scan[:, BRIGHTNESS] = UNKNOWN
    place, size, yaw = np.split(scene.values, [3, 6], axis=1)
    yaw = np.arctan2(np.sin(yaw) * flips[1], np.cos(yaw) * flips[0]) + turn
    values = np.hstack([place @ matrix + shift, size * scale, yaw])
    return Scene(scan, values, scene.classes), spot @ matrix[:2, :2] + shift[:2]
