"""Augmentation of a scan with its boxes: random changes, and objects pasted in."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pointmill.boxes import rotate_z
from pointmill.detection.box_coder import IGNORED
from pointmill.detection.config import BoxAugmentation
from pointmill.detection.lifting import Picture
from pointmill.detection.scans import BRIGHTNESS, LAG, UNKNOWN, VELOCITY
from pointmill.detection.spec import DetectionSpec
from pointmill.detection.train.figures import FIGURES, Rng, angular_density, decoy, scanned
from pointmill.geometry.overlap import bev_iou, box_of_points, nms

# A scan with its boxes, and the random changes that training makes to it.

# Labels are not exact, so an object goes with what is just around it, the ground included.
_SURROUNDINGS = np.array([0, 0, -0.05, 0.8, 0.6, 0.4, 0, 0, 0])
_FEWEST_POINTS = 2


@dataclass(frozen=True)
class LabelledScan:
    """A scan, with the values (M x 7, or 9 with velocities) and the class numbers of its boxes."""

    scan: np.ndarray
    values: np.ndarray
    classes: np.ndarray  # `IGNORED` for a box that is neither an object nor background
    pictures: Sequence[Picture] = ()

    @property
    def owners(self) -> np.ndarray:
        """The box that each point goes with, or -1."""
        return _box_of(self.scan, surroundings(self.values))

    @property
    def counts(self) -> np.ndarray:
        """The number of points inside each box."""
        inside = _box_of(self.scan, self.values)
        return np.bincount(inside[inside >= 0], minlength=len(self.values))

    def around(self, middle: np.ndarray, reach: float) -> "LabelledScan":
        """The points and boxes within `reach` of `middle`, in plan."""
        near = (self.scan[:, 0] - middle[0]) ** 2 + (self.scan[:, 1] - middle[1]) ** 2 < reach**2
        kept = np.hypot(*(self.values[:, :2] - middle).T) < reach + self.values[:, 3] / 2
        return LabelledScan(self.scan[near], self.values[kept], self.classes[kept], self.pictures)

    def without_unseen(self) -> "LabelledScan":
        """Ignore the boxes that have too few points, and all velocities if there is one sweep."""
        classes = np.where(self.counts < _FEWEST_POINTS, IGNORED, self.classes)
        values = self.values.copy()
        if not self.scan[:, LAG].any():
            values[:, VELOCITY] = np.nan
        return replace(self, values=values, classes=classes)


def surroundings(values: np.ndarray) -> np.ndarray:
    """The boxes, grown to take in what is just around them."""
    return np.asarray(values + _SURROUNDINGS[: values.shape[1]])


def _box_of(scan: np.ndarray, values: np.ndarray) -> np.ndarray:
    return box_of_points(scan, values, scan[:, LAG])


def _centres_then(values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Where a box, or each point's own, was at the time of each point."""
    centres = np.zeros((len(points), 3)) + values[..., :3]
    if values.shape[-1] > 7:
        centres[:, :2] -= np.nan_to_num(values[..., VELOCITY]) * points[:, LAG, None]
    return centres


def _turned_with(old: np.ndarray, new: np.ndarray, sides: np.ndarray | float = 1) -> np.ndarray:
    """The new boxes, each with the old one's velocity along and across it. A side of -1 mirrors."""
    if old.shape[1] > 7:
        own = rotate_z(old[:, VELOCITY], -old[:, 6])
        own[:, 1] *= sides
        new[:, VELOCITY] = rotate_z(own, new[:, 6])
    return new


def vary_objects(scene: LabelledScan, settings: BoxAugmentation, rng: Rng) -> LabelledScan:
    """Stretch each object from its base, turn it and move it, unless it would touch another."""
    old, count = scene.values, len(scene.values)
    new = old.copy()
    new[:, 3:6] *= 1 + rng.uniform(-1, 1, (count, 3)) * settings.object_scale * [1.5, 1, 1]
    new[:, 2] += (new[:, 5] - old[:, 5]) / 2
    new[:, :3] += rng.normal(0, settings.object_shift, (count, 3))
    new[:, 6] += rng.uniform(-1, 1, count) * settings.object_turn
    new = _turned_with(old, new)
    touching = np.maximum(bev_iou(new, new), bev_iou(new, old)) > np.eye(count)
    new[touching.any(axis=1)] = old[touching.any(axis=1)]

    scan, owners = scene.scan.copy(), scene.owners
    owner = owners[moved := np.flatnonzero(owners >= 0)]
    stretch = new[:, 3:6] / old[:, 3:6]
    before, after = (_centres_then(own[owner], scan[moved]) for own in (old, new))
    local = rotate_z(scan[moved, :3] - before, -old[owner, 6]) * stretch[owner]
    scan[moved, :3] = rotate_z(local, new[owner, 6]) + after
    gain, shade = 2 ** rng.normal(0, settings.brightness, count)[owner], scan[moved, BRIGHTNESS]
    lit = shade.clip(0) * gain
    scan[moved, BRIGHTNESS] = np.where(shade < 0, UNKNOWN, lit / (lit + 1 - shade))
    return LabelledScan(scan, new, scene.classes)


def vary_scene(
    scene: LabelledScan, spot: np.ndarray, settings: BoxAugmentation, rng: Rng
) -> tuple[LabelledScan, np.ndarray]:
    """Mirror, turn, scale, shift and thin the scene. Also returns where `spot` (x, y) has gone."""
    flips = np.where((rng.random(2) < 0.5) & [settings.reverse, settings.mirror], -1, 1)
    turn = rng.uniform(-1, 1) * settings.turn
    scale = 1 + rng.uniform(-1, 1) * settings.scale
    matrix = scale * rotate_z(np.diag([*flips, 1.0]), turn)
    shift = rng.normal(0, settings.shift, 3)
    scan = scene.scan[rng.random(len(scene.scan)) < rng.uniform(settings.thinning, 1)]
    scan[:, :3] = scan[:, :3] @ matrix.astype(np.float32) + shift.astype(np.float32)
    if rng.random() < settings.field_dropout:
        scan[:, BRIGHTNESS] = UNKNOWN
    place, size, yaw, velocity = np.split(scene.values, [3, 6, 7], axis=1)
    yaw = np.arctan2(np.sin(yaw) * flips[1], np.cos(yaw) * flips[0]) + turn
    velocity = velocity @ matrix[:2, :2] if velocity.shape[1] else velocity
    values = np.hstack([place @ matrix + shift, size * scale, yaw, velocity])
    back = np.linalg.inv(np.block([[matrix.T, shift[:, None]], [np.zeros(3), 1]]))
    pictures = [
        replace(own, view=replace(own.view, projection=own.view.projection @ back))
        for own in scene.pictures
    ]
    return LabelledScan(scan, values, scene.classes, pictures), spot @ matrix[:2, :2] + shift[:2]


def lose_sweeps(scene: LabelledScan, settings: BoxAugmentation, rng: Rng) -> LabelledScan:
    """Now and then, keep the sweeps that a slower lidar or the start of a drive would have."""
    if rng.random() >= settings.lost_sweeps:
        return scene
    lags = np.unique(scene.scan[:, LAG])
    kept = (lags[::2], lags[: rng.integers(len(lags) + 1) + 1], lags[:1])[rng.integers(3)]
    return replace(scene, scan=scene.scan[np.isin(scene.scan[:, LAG], kept)])


# Objects from other training frames, pasted into a scene (after SECOND, Yan et al., 2018).

_NEARER, _FARTHER = 1.15, 2.0  # the most that an object's range may change
_SCANS_MEASURED, _DENSITIES = 20, (2e3, 2e5)  # points in a steradian
_SIMULATED_SHARE, _DECOYS = 0.3, 4  # of the number to paste; and where that goes by class

_Object = tuple[int, np.ndarray, np.ndarray]  # its class, its box, and its points in that box
_FLAT, _MOST_RISE, _ROAM = 0.25, 1.2, 1.0  # metres


class ObjectDatabase:
    """The training objects with their points, in order of class and then of range.

    Simulated decoys come last, as a class that gets no box.
    """

    def __init__(
        self, scenes: Iterable[LabelledScan], spec: DetectionSpec, settings: BoxAugmentation
    ) -> None:
        objects, densities, names = [], list[float](), list(spec.classes)
        for scene in scenes:
            owners, usable = scene.owners, scene.counts >= settings.paste_points
            for number in np.flatnonzero(usable & (scene.classes != IGNORED)):
                box = scene.values[number]
                points = scene.scan[owners == number]
                points[:, :3] = rotate_z(points[:, :3] - _centres_then(box, points), -box[6])
                objects.append((scene.classes[number], box, points))
            if len(densities) < _SCANS_MEASURED and len(scene.scan):
                densities.append(angular_density(scene.scan))
        most = np.bincount([item[0] for item in objects], minlength=1).max()
        simulated = list(_simulated(objects, densities, spec, settings))
        self.simulated = len(simulated)
        objects = sorted(objects + simulated, key=lambda item: (item[0], np.hypot(*item[1][:2])))
        self._classes = np.array([item[0] for item in objects], int)
        self._values = np.reshape(
            [item[1] for item in objects], (-1, 7 + 2 * bool(spec.network.velocity))
        )
        self._ranges = np.hypot(self._values[:, 0], self._values[:, 1])
        self._points = [item[2] for item in objects]
        self._settings = settings
        held = np.bincount(self._classes, minlength=len(names) + 1)
        if isinstance(settings.paste, int):  # fewer of a rare class, which would be learnt by heart
            shares = np.sqrt(held / max(most, 1)).clip(max=1)
            shares[np.unique([item[0] for item in simulated]).astype(int)] *= _SIMULATED_SHARE
            self._wanted = np.ceil(settings.paste * shares).astype(int)
        else:
            asked = [*(settings.paste.get(name, 0) for name in names), _DECOYS]
            self._wanted = np.array(asked) * (held > 0)

    def __len__(self) -> int:
        return len(self._points)

    def paste(self, scene: LabelledScan, rng: Rng) -> LabelledScan:
        """Add objects to the scene, up to the number wanted of each class."""
        present = np.bincount(scene.classes + 1, minlength=len(self._wanted) + 1)[1:]
        classes = rng.permutation(np.arange(len(present)).repeat((self._wanted - present).clip(0)))
        if not len(classes) or not len(scene.scan):
            return scene
        place = self._scattered if self._settings.scatter else self._in_place
        picks, values, sides = place(classes, scene, rng)
        free = ~bev_iou(surroundings(values), scene.values).any(axis=1)
        kept = np.flatnonzero(free)[nms(surroundings(values[free]), 0, len(values))]
        picks, values, sides = picks[kept], values[kept], sides[kept]
        cleared = scene.scan[_box_of(scene.scan, surroundings(values)) < 0]
        parts = [self._placed(*each, rng) for each in zip(picks, values, sides, strict=True)]
        is_object = self._classes[picks] < len(self._wanted) - 1
        classes = np.concatenate([scene.classes, self._classes[picks[is_object]]])
        return LabelledScan(
            np.concatenate([cleared, *parts]), np.vstack([scene.values, values[is_object]]), classes
        )

    def _in_place(
        self, classes: np.ndarray, scene: LabelledScan, rng: Rng
    ) -> tuple[np.ndarray, ...]:
        picks = rng.integers(*(np.searchsorted(self._classes, classes + n) for n in (0, 1)))
        return picks, self._values[picks], np.ones(len(picks))

    def _scattered(
        self, classes: np.ndarray, scene: LabelledScan, rng: Rng
    ) -> tuple[np.ndarray, ...]:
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
        values = _turned_with(self._values[picks], values, sides)
        return picks[level], values[level], sides[level]

    def _placed(self, pick: int, box: np.ndarray, side: float, rng: Rng) -> np.ndarray:
        """An object's points: as many as at its new range, less any that something hides."""
        fraction = self._ranges[pick] ** 2 / (box[:2] @ box[:2] + 1e-9)
        points = self._points[pick][rng.random(len(self._points[pick])) < fraction]
        points[:, 1] *= side
        points[:, :3] = rotate_z(points[:, :3], box[6])
        if len(points) > 10 and rng.random() < self._settings.occlusion:
            across = points[:, 1] * box[0] - points[:, 0] * box[1]
            depth = (across, -across, points[:, 2])[rng.integers(3)]
            points = points[depth >= depth.min() + rng.uniform(0.2, 0.6) * np.ptp(depth)]
        points[:, :3] += _centres_then(box, points)
        return np.asarray(points)


def _simulated(
    real: Sequence[_Object], densities: list[float], spec: DetectionSpec, settings: BoxAugmentation
) -> Iterator[_Object]:
    """Figures for the classes that have one, and too few real objects.

    They have no intensity on the scanner's own scale, which another tool's detector would need,
    and they do not move.
    """
    if not (settings.paste and densities) or spec.network.conventions or spec.network.velocity:
        return
    density = float(np.clip(np.median(densities), *_DENSITIES))
    counts = settings.simulated - np.bincount([own[0] for own in real], minlength=len(spec.classes))
    wanted = [
        (number, figure, counts[number], spec.usual[number])
        for number, name in enumerate(spec.classes)
        if (figure := FIGURES.get(name.casefold())) and counts[number] > 0
    ]
    wanted += [(len(spec.classes), decoy, *own[2:]) for own in wanted[:1]]
    for number, figure, count, usual in wanted:
        rng = np.random.default_rng(number)
        for _ in range(count):
            box, points = scanned(figure, usual[2] - usual[5] / 2, density, rng)
            if (np.abs(points[:, :3]) < box[3:6] / 2).all(axis=1).sum() >= settings.paste_points:
                yield number, box, points


def _open_ground(scan: np.ndarray) -> np.ndarray:
    """A point for each square metre that has nothing standing in it."""
    keys = np.floor(scan[:, 0]).astype(np.int64) * 2**20 + np.floor(scan[:, 1]).astype(np.int64)
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=keys.min() - 1))
    low, high = (f.reduceat(scan[order, 2], starts) for f in (np.minimum, np.maximum))
    flat = (high - low < _FLAT) & (low < np.median(low) + 0.5)
    return np.asarray(scan[order[starts[flat]], :3], float)
