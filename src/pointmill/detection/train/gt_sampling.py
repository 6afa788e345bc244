"""Objects from other training frames, pasted into a scene (after SECOND, Yan et al., 2018)."""

from collections.abc import Iterable, Sequence

import numpy as np

from pointmill.boxes import turned
from pointmill.detection.box_coder import IGNORED
from pointmill.detection.config import BoxAugmentation
from pointmill.detection.train.augment import Rng, Scene, surroundings
from pointmill.geometry.overlap import box_of_points, footprint_iou, suppress

_NEARER, _FARTHER = 1.15, 2.0  # the most that an object's range may change
_FLAT, _MOST_RISE, _ROAM = 0.25, 1.2, 1.0  # metres


class ObjectDatabase:
    """The training objects with their points, in order of class and then of range."""

    def __init__(
        self, scenes: Iterable[Scene], names: Sequence[str], settings: BoxAugmentation
    ) -> None:
        objects = []
        for scene in scenes:
            owners, usable = scene.owners, scene.counts >= settings.paste_points
            for number in np.flatnonzero(usable & (scene.classes != IGNORED)):
                box = scene.values[number]
                points = scene.scan[owners == number]
                points[:, :3] = turned(points[:, :3] - box[:3], -box[6])
                objects.append((scene.classes[number], np.hypot(box[0], box[1]), box, points))
        objects.sort(key=lambda item: item[:2])
        self._classes, self._ranges = (np.array([item[n] for item in objects]) for n in (0, 1))
        self._values = np.array([i[2] for i in objects])
        self._points = [i[3] for i in objects]
        self._settings = settings
        held = np.bincount(self._classes.astype(int), minlength=len(names))
        if isinstance(settings.paste, int):  # fewer of a rare class, which would be learnt by heart
            self._wanted = np.ceil(settings.paste * np.sqrt(held / max(held.max(), 1))).astype(int)
        else:
            self._wanted = np.array([settings.paste.get(name, 0) for name in names]) * (held > 0)

    def __len__(self) -> int:
        return len(self._points)

    def paste(self, scene: Scene, rng: Rng) -> Scene:
        """Add objects to the scene, up to the number wanted of each class."""
        present = np.bincount(scene.classes + 1, minlength=len(self._wanted) + 1)[1:]
        classes = rng.permutation(np.arange(len(present)).repeat((self._wanted - present).clip(0)))
        if not len(classes) or not len(scene.scan):
            return scene
        place = self._scattered if self._settings.scatter else self._in_place
        picks, values, sides = place(classes, scene, rng)
        free = ~footprint_iou(surroundings(values), scene.values).any(axis=1)
        kept = np.flatnonzero(free)[suppress(surroundings(values[free]), 0, len(values))]
        picks, values, sides = picks[kept], values[kept], sides[kept]
        cleared = scene.scan[box_of_points(scene.scan, surroundings(values)) < 0]
        parts = [self._placed(*each, rng) for each in zip(picks, values, sides, strict=True)]
        classes = np.concatenate([scene.classes, self._classes[picks]])
        return Scene(np.concatenate([cleared, *parts]), np.vstack([scene.values, values]), classes)

    def _in_place(self, classes: np.ndarray, scene: Scene, rng: Rng) -> tuple[np.ndarray, ...]:
        picks = rng.integers(*(np.searchsorted(self._classes, classes + n) for n in (0, 1)))
        return picks, self._values[picks], np.ones(len(picks))

    def _scattered(self, classes: np.ndarray, scene: Scene, rng: Rng) -> tuple[np.ndarray, ...]:
        """Move each object around the sensor to open ground, so that it shows the right sides."""
        ground = _open_ground(scene.scan)
        classes = classes[: len(ground)]
        spots = ground[rng.integers(max(len(ground), 1), size=len(classes))]
        spots[:, :2] += rng.normal(0, _ROAM, (len(spots), 2))
        span = 2 * _NEARER * (self._ranges.max() + 1)
        ranges = np.hypot(spots[:, 0], spots[:, 1])
        keys, bounds = self._classes * span + self._ranges, (ranges / _FARTHER, ranges * _NEARER)
        first, end = (np.searchsorted(keys, classes * span + b.clip(0, span - 1)) for b in bounds)
        spots, picks = spots[end > first], rng.integers(first[end > first], end[end > first])

        values, sides = self._values[picks], rng.choice([-1, 1], len(picks))
        aspect = sides * (values[:, 6] - np.arctan2(values[:, 1], values[:, 0]))
        level = np.abs(spots[:, 2] + values[:, 5] / 2 - values[:, 2]) < _MOST_RISE
        values[:, :2], values[:, 2] = spots[:, :2], spots[:, 2] + values[:, 5] / 2
        values[:, 6] = np.arctan2(spots[:, 1], spots[:, 0]) + aspect
        return picks[level], values[level], sides[level]

    def _placed(self, pick: int, box: np.ndarray, side: float, rng: Rng) -> np.ndarray:
        """An object's points: as many as at its new range, less any that something hides."""
        fraction = self._ranges[pick] ** 2 / (box[:2] @ box[:2] + 1e-9)
        points = self._points[pick][rng.random(len(self._points[pick])) < fraction]
        points[:, 1] *= side
        points[:, :3] = turned(points[:, :3], box[6])
        if len(points) > 10 and rng.random() < self._settings.occlusion:
            across = points[:, 1] * box[0] - points[:, 0] * box[1]
            depth = (across, -across, points[:, 2])[rng.integers(3)]
            points = points[depth >= depth.min() + rng.uniform(0.2, 0.6) * np.ptp(depth)]
        points[:, :3] += box[:3]
        return np.asarray(points)


def _open_ground(scan: np.ndarray) -> np.ndarray:
    """A point for each square metre that has nothing standing in it."""
    keys = np.floor(scan[:, 0]).astype(np.int64) * 2**20 + np.floor(scan[:, 1]).astype(np.int64)
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=keys.min() - 1))
    low, high = (f.reduceat(scan[order, 2], starts) for f in (np.minimum, np.maximum))
    flat = (high - low < _FLAT) & (low < np.median(low) + 0.5)
    return np.asarray(scan[order[starts[flat]], :3], float)
