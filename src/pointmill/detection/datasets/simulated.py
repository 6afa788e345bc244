"""Simulated streets, as a lidar on the roof of a car sees them ahead."""

from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt

from pointmill.boxes import Boxes
from pointmill.cloud import PointCloud
from pointmill.config.data import PHASES, SPLITS
from pointmill.config.settings import Settings, validate
from pointmill.datasets.entries import DatasetConfig
from pointmill.detection.datasets.frames import Frame
from pointmill.detection.simulation.rays import CAR, PERSON, SOLID, cast
from pointmill.geometry.overlap import box_of_points, nms

_GROUND, _REACH, _FEWEST_POINTS = -1.7, 40, 8
# Each kind's size, its number in a scene, and its parts as boxes within a unit box.
_KINDS = {
    "Car": ((4.1, 1.7, 1.5), 9, CAR),
    "Pedestrian": ((0.7, 0.7, 1.75), 4, PERSON),
    "pole": ((0.25, 0.25, 5), 5, SOLID),
    "hedge": ((5, 0.8, 1.1), 3, SOLID),
    "house": ((10, 7, 6), 4, SOLID),
}
_LABELLED = ("Car", "Pedestrian")


class _Options(Settings):
    scenes: PositiveInt = 40


class SimulatedDrives:
    """Simulated scans with cars and pedestrians. Each split has scenes of its own."""

    task = "detection"
    defaults: ClassVar = {"data": {"range": [0, -25.6, -3, 40.96, 25.6, 1]}}

    def __init__(self, cfg: Any, split: str) -> None:
        self._count = validate(_Options, DatasetConfig.of(cfg).entry.options).scenes
        self._first = 10**6 * SPLITS.index("train" if split in PHASES else split)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Frame:
        cloud, boxes = simulate_drive(self._first + range(self._count)[index])
        return Frame(f"{index:06}", lambda: cloud, boxes)


def simulate_drive(seed: int) -> tuple[PointCloud, Boxes]:
    """One scan, and the boxes of the cars and people that show in it."""
    things = _street(rng := np.random.default_rng(seed))
    bearing, pitch = np.radians(np.mgrid[-45:45:0.3, -15:2:0.5]).reshape(2, -1)
    rays = np.column_stack([np.cos(bearing), np.sin(bearing), np.tan(pitch)])
    parts = [_KINDS[name][2] for name in things.names]
    distance, surface = cast(rays, _GROUND, things.values, parts)
    shade = np.append(rng.uniform(0.05, 0.9, sum(map(len, parts))), 0.2)[surface]
    xyz = rays * (distance + rng.normal(0, 0.015, len(rays)))[:, None]
    cloud = PointCloud(xyz, {"intensity": shade.astype(np.float32)})[distance < 1.2 * _REACH]
    owners = box_of_points(cloud.xyz, things.values)
    seen = np.bincount(owners[owners >= 0], minlength=len(things)) >= _FEWEST_POINTS
    return cloud, things[seen & np.isin(things.names, _LABELLED)]


def _street(rng: np.random.Generator) -> Boxes:
    names = np.repeat(list(_KINDS), [count for _, count, _ in _KINDS.values()])
    size = np.array([_KINDS[name][0] for name in names]) * rng.uniform(0.9, 1.1, (len(names), 3))
    x = rng.uniform(7, _REACH - 3, len(names))
    y = rng.uniform(-1, 1, len(names)) * np.minimum(0.8 * x, 11)
    y = np.where(names == "house", np.sign(y) * 18, y)
    yaw = np.pi * rng.integers(2, size=len(names)) + rng.normal(0, 0.1, len(names))
    yaw = np.where(rng.random(len(names)) < 0.2, rng.uniform(-np.pi, np.pi, len(names)), yaw)
    things = Boxes.of(np.column_stack([x, y, _GROUND + size[:, 2] / 2, size, yaw]), names)
    return things[nms(things.values + np.array([0, 0, 0, 1, 1, 0, 0]), 0, len(things))]
