"""The JSON tables of nuScenes (Caesar et al., 2020): its lidar, its cameras and its boxes."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.boxes import NO_TRACK, Boxes, pose_matrix, transformed
from pointmill.errors import FormatError, reading_path
from pointmill.formats.cameras import View

Record = dict[str, Any]

LIDAR = "LIDAR_TOP"
# The benchmark's ten classes, by the categories that they gather.
CLASS_OF = {
    "vehicle.car": "car",
    "vehicle.truck": "truck",
    "vehicle.construction": "construction_vehicle",
    "vehicle.bus.rigid": "bus",
    "vehicle.bus.bendy": "bus",
    "vehicle.trailer": "trailer",
    "movable_object.barrier": "barrier",
    "vehicle.motorcycle": "motorcycle",
    "vehicle.bicycle": "bicycle",
    "human.pedestrian.adult": "pedestrian",
    "human.pedestrian.child": "pedestrian",
    "human.pedestrian.construction_worker": "pedestrian",
    "human.pedestrian.police_officer": "pedestrian",
    "movable_object.trafficcone": "traffic_cone",
}
CLASSES = tuple(dict.fromkeys(CLASS_OF.values()))
# The usual attribute of each class, at rest and in motion.
ATTRIBUTES = {
    **dict.fromkeys(CLASSES[:5], ("vehicle.parked", "vehicle.moving")),
    "bus": ("vehicle.stopped", "vehicle.moving"),
    **dict.fromkeys(("motorcycle", "bicycle"), ("cycle.without_rider", "cycle.with_rider")),
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
}
SWEEPS, SWEEP_SECONDS = 10, 0.45  # that the benchmark allows, and from the first to the last

_VERSIONS = ("v1.0-trainval", "v1.0-mini")
_LONGEST_STEP = 1.5  # seconds between two boxes of an object that still give its velocity


@dataclass(frozen=True)
class Sweep:
    """One turn of the lidar."""

    path: Path
    time: float  # seconds
    pose: np.ndarray  # 4 x 4, from the lidar to the map


def tables_in(root: Path) -> Path | None:
    """The `v1.0-*` folder that holds the tables, given that folder or the one above it."""
    own = [root] if root.name.startswith("v1.0-") else []
    folders = [*own, *(root / name for name in _VERSIONS), *sorted(root.glob("v1.0-*"))]
    return next((folder for folder in folders if (folder / "sample.json").is_file()), None)


def benchmark_names(names: np.ndarray) -> list[str]:
    """The names in lower case, with each category under its class."""
    return [CLASS_OF.get(name, name) for name in map(str.casefold, names.tolist())]


def boxes_of(records: Sequence[Record], to_frame: np.ndarray, *more: Any) -> Boxes:
    """Boxes on the map, in another frame. `more` are the names, and what follows in `Boxes.of`."""
    centres, sizes, turns = (
        np.array([box[key] for box in records], float).reshape(len(records), width)
        for key, width in (("translation", 3), ("size", 3), ("rotation", 4))
    )
    w, x, y, z = turns.T / np.linalg.norm(turns, axis=1)
    ahead = to_frame[:2, :3] @ [0.5 - y * y - z * z, x * y + w * z, x * z - w * y]
    values = transformed(centres, to_frame), sizes[:, [1, 0, 2]], np.arctan2(ahead[1], ahead[0])
    return Boxes.of(np.column_stack(values), *more)


class Tables:
    """The tables of a nuScenes version. `keyframes` has each scene's lidar keyframes by time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._explaining():
            sensors, self._mounts = self._load("sensor"), self._load("calibrated_sensor")
            self._scans, self._images = {}, defaultdict(list)
            for token, data in self._load("sample_data").items():
                mount = self._mounts[data["calibrated_sensor_token"]]
                if sensors[mount["sensor_token"]]["channel"] == LIDAR:
                    self._scans[token] = data
                elif mount.get("camera_intrinsic") and data["is_key_frame"]:
                    self._images[data["sample_token"]].append(data)
            poses = self._load("ego_pose")
            for group in (self._scans.values(), *self._images.values()):
                for data in group:
                    data["ego_pose"] = poses[data["ego_pose_token"]]
            self._samples, scenes = self._load("sample"), self._load("scene")
            self.keyframes: dict[str, list[Record]] = defaultdict(list)
            for scan in sorted(self._scans.values(), key=lambda scan: scan["timestamp"]):
                if scan["is_key_frame"]:
                    scene = scenes[self._samples[scan["sample_token"]]["scene_token"]]
                    self.keyframes[scene["name"]].append(scan)
            categories, instances = self._load("category"), self._load("instance")
            attributes, self._boxes = self._load("attribute"), self._load("sample_annotation")
            self._objects = defaultdict(list)
            for box in self._boxes.values():
                box["name"] = categories[instances[box["instance_token"]]["category_token"]]["name"]
                tokens = box.get("attribute_tokens")
                box["attribute"] = attributes[tokens[0]]["name"] if tokens else ""
                self._objects[box["sample_token"]].append(box)

    def boxes(self, scan: Record, *, on_map: bool = False) -> Boxes:
        """A keyframe's boxes, under the names of their categories, in the lidar's frame or not."""
        with self._explaining():
            frame = np.eye(4) if on_map else np.linalg.inv(self.pose(scan))
            objects = self._objects[scan["sample_token"]]
            velocities = np.reshape([*map(self._velocity, objects)], (-1, 2)) @ frame[:2, :2].T
            names, attributes = ([box[key] for box in objects] for key in ("name", "attribute"))
            return boxes_of(objects, frame, names, 1.0, velocities, NO_TRACK, attributes)

    def have_points(self, scan: Record) -> np.ndarray:
        """For each of `boxes`, whether the lidar or a radar has a point in it."""
        with self._explaining():
            objects = self._objects[scan["sample_token"]]
            counts = [box.get("num_lidar_pts", 1) + box.get("num_radar_pts", 0) for box in objects]
            return np.array(counts) != 0

    def sweeps(self, key: Record, most: int) -> list[Sweep]:
        """Up to `most` sweeps: the keyframe's own, then those before it."""
        with self._explaining():
            scans = [key]
            while len(scans) < most and scans[-1]["prev"] in self._scans:
                scans.append(self._scans[scans[-1]["prev"]])
            return [Sweep(self.path(s), s["timestamp"] / 1e6, self.pose(s)) for s in scans]

    def views(self, key: Record) -> list[View]:
        """A keyframe's images. The vehicle's motion up to each exposure is taken out."""
        with self._explaining():
            return [
                View(
                    self.path(image),
                    np.array(self._mounts[image["calibrated_sensor_token"]]["camera_intrinsic"])
                    @ np.linalg.solve(self.pose(image), self.pose(key))[:3],
                )
                for image in self._images[key["sample_token"]]
            ]

    def path(self, data: Record) -> Path:
        return self.folder.parent / str(data["filename"])

    def pose(self, data: Record) -> np.ndarray:
        """The 4 x 4 transform from the sensor of a scan or an image to the map."""
        with self._explaining():
            mount = self._mounts[data["calibrated_sensor_token"]]
            return np.asarray(_pose_of(data["ego_pose"]) @ _pose_of(mount))

    def _velocity(self, box: Record) -> list[float]:
        """From the object's boxes before and after, as the benchmark defines it."""
        ends = [self._boxes.get(box.get(side, ""), box) for side in ("prev", "next")]
        first, last = (1e-6 * self._samples[end["sample_token"]]["timestamp"] for end in ends)
        if not 0 < last - first <= _LONGEST_STEP * sum(end is not box for end in ends):
            return [np.nan, np.nan]
        before, after = (end["translation"] for end in ends)
        return [(after[axis] - before[axis]) / (last - first) for axis in (0, 1)]

    def _load(self, name: str) -> dict[str, Record]:
        return {record["token"]: record for record in read_json(self.folder / f"{name}.json")}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(
                f"{self.folder}: its tables do not fit together ({error!r}). Copy them all again."
            ) from error


def open_tables(folder: Path) -> Tables:
    """Load the tables once for all splits, as they are slow."""
    return _cached(folder, tuple(path.stat().st_mtime_ns for path in folder.glob("*.json")))


def read_json(path: Path) -> Any:
    with reading_path(path):
        try:
            return json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            raise FormatError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        except RecursionError:
            raise FormatError(
                f"{path}: it is nested too deeply for a file of nuScenes. Copy it again."
            ) from None


@lru_cache(1)
def _cached(folder: Path, changed: tuple[int, ...]) -> Tables:
    return Tables(folder)


def _pose_of(record: Record) -> np.ndarray:
    return pose_matrix(record["translation"], record["rotation"])
