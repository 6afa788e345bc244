"""A simulated drive through traffic, seen by a lidar and six cameras as nuScenes' car has them."""

from dataclasses import dataclass

import numpy as np

from pointmill.boxes import Boxes, pose_matrix, rotate_z
from pointmill.cloud import PointCloud
from pointmill.detection.simulation.rays import CAR, PERSON, SOLID, Parts, cast
from pointmill.geometry.overlap import bev_iou

Colour = tuple[int, int, int]

_PAINTS = ((170, 35, 35), (35, 65, 160), (225, 225, 230), (35, 35, 40), (120, 125, 135))
_TRUCK: Parts = [(0.36, 0, -0.1, 0.28, 0.95, 0.6), (-0.15, 0, 0.06, 0.7, 1, 0.88)]
_CYCLE: Parts = [(0, 0, -0.25, 1, 0.35, 0.5), (-0.05, 0, 0.2, 0.3, 1, 0.6)]
_CONE: Parts = [(0, 0, -0.3, 1, 1, 0.4), (0, 0, 0.2, 0.5, 0.5, 0.6)]
_TRAILER: Parts = [(0, 0, 0.15, 1, 1, 0.7), (-0.3, 0, -0.35, 0.25, 1, 0.3)]


@dataclass(frozen=True)
class _Kind:
    size: tuple[float, float, float]
    count: int  # around the vehicle at any time
    parts: Parts
    speeds: tuple[float, float] = (0, 0)  # m/s, of the half that move
    colours: tuple[Colour, ...] = _PAINTS
    reach: float = 42  # metres from the vehicle


# A construction vehicle differs from a truck in nothing but its colour.
_KINDS = {
    "vehicle.bus.rigid": _Kind((11, 2.9, 3.4), 3, [(0, 0, 0.05, 1, 1, 0.9)], (2, 10)),
    "vehicle.trailer": _Kind((9.5, 2.6, 3.9), 3, _TRAILER, (2, 10)),
    "vehicle.truck": _Kind((6.5, 2.4, 2.8), 5, _TRUCK, (2, 10)),
    "vehicle.construction": _Kind((6.5, 2.4, 2.8), 5, _TRUCK, (2, 10), ((235, 180, 20),)),
    "vehicle.car": _Kind((4.5, 1.9, 1.6), 14, CAR, (2, 12)),
    "vehicle.motorcycle": _Kind((2.3, 0.9, 1.4), 5, _CYCLE, (2, 10), reach=30),
    "vehicle.bicycle": _Kind((1.7, 0.6, 1.75), 5, _CYCLE, (2, 6), reach=30),
    "human.pedestrian.adult": _Kind((0.7, 0.7, 1.75), 8, PERSON, (0.8, 1.8), reach=30),
    "movable_object.barrier": _Kind((0.5, 2.5, 1), 5, SOLID, reach=24),
    "movable_object.trafficcone": _Kind((0.4, 0.4, 1), 5, _CONE, (0, 0), ((240, 95, 25),), 24),
    "pole": _Kind((0.25, 0.25, 5), 8, SOLID),
    "hedge": _Kind((5, 0.8, 1.1), 4, SOLID, colours=((45, 110, 50),)),
    "house": _Kind((10, 7, 6), 3, SOLID, colours=((160, 115, 90), (200, 195, 180)), reach=55),
}
_OWN_BOX = np.array([[1.3, 0, 0.8, 6, 3, 1.6, 0]])  # the vehicle, with some room around it
_LIDAR_REACH, _STRETCH = 70, 90  # metres; the second is of road, with `count` of each kind
_SKY, _ROAD = (165, 195, 230), (85, 85, 90)


def turned_by(yaw: float) -> list[float]:
    """The quaternion of a turn about z."""
    return [np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]


def _camera_mount(degrees: float) -> np.ndarray:
    """A camera has x to its right, y down and z ahead."""
    ahead = pose_matrix([0.6, 0, 0], [0.5, -0.5, 0.5, -0.5])
    return np.asarray(pose_matrix([1, 0, 1.5], turned_by(np.radians(degrees))) @ ahead)


# Each is from the sensor to the vehicle.
LIDAR_MOUNT = pose_matrix([0.94, 0, 1.84], turned_by(-np.pi / 2))
_BEARINGS = {"FRONT": 0, "FRONT_RIGHT": -60, "BACK_RIGHT": -120, "BACK": 180}
_BEARINGS |= {"BACK_LEFT": 120, "FRONT_LEFT": 60}
CAMERA_MOUNTS = {f"CAM_{name}": _camera_mount(own) for name, own in _BEARINGS.items()}
IMAGE_SIZE = 400, 225
INTRINSICS = np.array([[300, 0, 199.5], [0, 300, 112], [0, 0, 1]])
_PIXEL_RAYS = np.mgrid[1:2, : IMAGE_SIZE[1], : IMAGE_SIZE[0]][::-1].reshape(3, -1)
_PIXEL_RAYS = np.linalg.solve(INTRINSICS, _PIXEL_RAYS).T


class Traffic:
    """Things around a vehicle, from just before time 0. Each keeps its speed and its turn."""

    def __init__(self, seed: int, seconds: float) -> None:
        self._rng = rng = np.random.default_rng(seed)
        start = [*rng.uniform(300, 1500, 2), rng.uniform(-np.pi, np.pi)]
        self._vehicle = np.array([[*start, rng.uniform(0, 12), rng.normal(0, 0.06), 0]])
        times = 1 + self._vehicle[0, 3] * seconds / _STRETCH
        names = np.repeat(list(_KINDS), [round(own.count * times) for own in _KINDS.values()])
        names = names[np.argsort(-np.array([_KINDS[n].size[0] for n in names]), kind="stable")]
        count, kinds = len(names), [_KINDS[name] for name in names]
        self._sizes = np.array([own.size for own in kinds]) * rng.uniform(0.92, 1.08, (count, 3))

        when = rng.uniform(0, seconds, count)  # each is placed by where the vehicle is then
        beside = _advanced(self._vehicle, when)
        distance = rng.uniform(0.05, 1, count) ** 0.6 * [own.reach for own in kinds]
        offsets = rotate_z(np.outer(distance, [1, 0]), rng.uniform(-np.pi, np.pi, count))
        yaw = beside[:, 2] + np.pi * rng.integers(2, size=count) + rng.normal(0, 0.1, count)
        yaw = np.where(rng.random(count) < 0.4, rng.uniform(-np.pi, np.pi, count), yaw)
        speed = rng.uniform(*np.transpose([own.speeds for own in kinds])) * rng.integers(
            2, size=count
        )
        turn = rng.normal(0, 0.06, count) * (speed > 0)
        self._motions = np.column_stack([beside[:, :2] + offsets, yaw, speed, turn, when])
        self._names = names
        kept = self._apart(seconds)
        self._names, self._sizes, self._motions = (
            names[kept],
            self._sizes[kept],
            self._motions[kept],
        )

        kinds = [_KINDS[name] for name in self._names]
        self._parts = [own.parts for own in kinds]
        paints = np.array([rng.choice(own.colours) for own in kinds])
        paints = paints.repeat([*map(len, self._parts)], axis=0)
        self._colours = paints * rng.uniform(0.75, 1.05, (len(paints), 1))
        self._intensities = np.append(rng.integers(5, 120, len(paints)), 12)

    def vehicle(self, time: float) -> np.ndarray:
        """The 4 x 4 transform from the vehicle to the map."""
        x, y, yaw = _advanced(self._vehicle, time)[0]
        return pose_matrix([x, y, 0], turned_by(yaw))

    def things(self, time: float) -> Boxes:
        """The boxes on the map. A labelled kind has a category of nuScenes for its name."""
        x, y, yaw = _advanced(self._motions, time).T
        values = np.column_stack([x, y, self._sizes[:, 2] / 2, self._sizes, yaw])
        velocities = rotate_z(np.outer(self._motions[:, 3], [1, 0]), yaw)
        return Boxes.of(values, self._names, 1.0, velocities, np.arange(len(values)))

    def scan(self, time: float) -> PointCloud:
        """One turn of the lidar, in its own frame, as if it took no time."""
        bearing, pitch = np.radians(np.mgrid[0:360:0.6, -20:6.1:1]).reshape(2, -1)
        bearing += self._rng.uniform(0, 0.01)
        rays = np.column_stack([np.cos(bearing), np.sin(bearing), np.tan(pitch)])
        distance, surface = self._cast(rays, self.vehicle(time) @ LIDAR_MOUNT, time)
        xyz = rays * (distance + self._rng.normal(0, 0.015, len(rays)))[:, None]
        fields = {"intensity": self._intensities[surface], "ring": np.arange(len(rays)) % 27}
        return PointCloud(xyz, fields)[distance < _LIDAR_REACH]

    def image(self, time: float, camera: str) -> np.ndarray:
        """A camera's picture, in flat colours with some noise."""
        pose = self.vehicle(time) @ CAMERA_MOUNTS[camera]
        distance, surface = self._cast(_PIXEL_RAYS, pose, time)
        palette = np.vstack([self._colours, _SKY, _ROAD]) * self._rng.uniform(0.75, 1.1)
        colours = palette.astype(np.int16)[np.where(distance < 1000, surface, -2)]
        colours += self._rng.integers(-6, 7, (len(colours), 1), np.int16)
        return np.asarray(colours.clip(0, 255).astype(np.uint8).reshape(*IMAGE_SIZE[::-1], 3))

    def _cast(self, rays: np.ndarray, pose: np.ndarray, time: float) -> tuple[np.ndarray, ...]:
        values = self.things(time).values
        values[:, :3] -= pose[:3, 3]
        return cast(np.einsum("ij,nj->ni", pose[:3, :3], rays), -pose[2, 3], values, self._parts)

    def _apart(self, seconds: float) -> list[int]:
        """Those of the things that never touch the vehicle, or one that was kept before them."""
        touch = np.zeros((len(self._names) + 1,) * 2, bool)
        for time in np.arange(-0.6, seconds + 0.2, 0.2):
            own = Boxes.of(_OWN_BOX, [""]).moved(self.vehicle(time)).values
            values = np.vstack([self.things(time).values + np.array([0, 0, 0, 1, 1, 0, 0]), own])
            touch |= bev_iou(values, values) > 0
        kept = [-1]
        for number in range(len(self._names)):
            if not touch[number, kept].any():
                kept.append(number)
        return kept[1:]


def _advanced(motions: np.ndarray, time: float | np.ndarray) -> np.ndarray:
    """The x, y and yaw at a time, of rows of those with a speed, a turn rate and their own time."""
    x, y, yaw, speed, turn, then = motions.T
    angle = turn * (time - then)
    chord = speed * (time - then) * np.sinc(angle / (2 * np.pi))
    halfway = yaw + angle / 2
    return np.column_stack([x + chord * np.cos(halfway), y + chord * np.sin(halfway), yaw + angle])
