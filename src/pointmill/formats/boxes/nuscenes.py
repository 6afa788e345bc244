"""The JSON tables of nuScenes (Caesar et al., 2020), as far as its lidar needs them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.boxes import Boxes, pose_matrix
from pointmill.errors import FormatError, reading_path

Record = dict[str, Any]

_VERSIONS = ("v1.0-trainval", "v1.0-mini")


@dataclass(frozen=True)
class Sweep:
    """One lidar sweep, placed relative to a keyframe."""

    path: Path
    to_key: np.ndarray  # 4 x 4, into the lidar's frame at the keyframe
    lag: float  # seconds before it


def tables_in(root: Path) -> Path | None:
    """The `v1.0-*` folder that holds the tables, if there is one."""
    folders = [*(root / name for name in _VERSIONS), *sorted(root.glob("v1.0-*"))]
    return next((folder for folder in folders if (folder / "sample.json").is_file()), None)


class Tables:
    """The tables of a nuScenes version. `keyframes` has each scene's lidar keyframes by time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._explaining():
            lidars = {t for t, r in self._load("sensor").items() if r["channel"] == "LIDAR_TOP"}
            self._mounts = self._load("calibrated_sensor")
            self._scans = {
                token: scan
                for token, scan in self._load("sample_data").items()
                if self._mounts[scan["calibrated_sensor_token"]]["sensor_token"] in lidars
            }
            poses = self._load("ego_pose")
            self._poses = {t: poses[scan["ego_pose_token"]] for t, scan in self._scans.items()}
            samples, scenes = self._load("sample"), self._load("scene")
            self.keyframes: dict[str, list[Record]] = defaultdict(list)
            for scan in sorted(self._scans.values(), key=lambda scan: scan["timestamp"]):
                if scan["is_key_frame"]:
                    scene = scenes[samples[scan["sample_token"]]["scene_token"]]
                    self.keyframes[scene["name"]].append(scan)
            categories, instances = self._load("category"), self._load("instance")
            self._objects = defaultdict(list)
            for box in self._load("sample_annotation").values():
                box["name"] = categories[instances[box["instance_token"]]["category_token"]]["name"]
                self._objects[box["sample_token"]].append(box)

    def boxes(self, scan: Record) -> Boxes:
        """A keyframe's boxes in the lidar's frame, under the names of their categories."""
        with self._explaining():
            to_lidar, rows = np.linalg.inv(self._to_world(scan)), []
            for box in (objects := self._objects[scan["sample_token"]]):
                pose, (width, length, height) = to_lidar @ _pose_matrix(box), box["size"]
                yaw = np.arctan2(pose[1, 0], pose[0, 0])
                rows.append([*pose[:3, 3], length, width, height, yaw])
            return Boxes.of(rows, (box["name"] for box in objects))

    def have_points(self, scan: Record) -> np.ndarray:
        """For each of `boxes`, whether the lidar or a radar has a point in it."""
        with self._explaining():
            objects = self._objects[scan["sample_token"]]
            counts = [box.get("num_lidar_pts", 1) + box.get("num_radar_pts", 0) for box in objects]
            return np.array(counts) != 0

    def from_vehicle(self, scan: Record) -> np.ndarray:
        """The 2 x 4 transform from the lidar's frame to map x and y, centred on the vehicle."""
        with self._explaining():
            matrix = self._to_world(scan)[:2]
            matrix[:, 3] -= self._poses[scan["token"]]["translation"][:2]
            return matrix

    def sweeps(self, key: Record, most: int) -> list[Sweep]:
        """Up to `most` sweeps: the keyframe's own, then those before it."""
        with self._explaining():
            to_key, scans = np.linalg.inv(self._to_world(key)), [key]
            while len(scans) < most and scans[-1]["prev"] in self._scans:
                scans.append(self._scans[scans[-1]["prev"]])
            return [
                Sweep(
                    self.folder.parent / scan["filename"],
                    to_key @ self._to_world(scan),
                    (key["timestamp"] - scan["timestamp"]) / 1e6,
                )
                for scan in scans
            ]

    def _to_world(self, scan: Record) -> np.ndarray:
        mount = self._mounts[scan["calibrated_sensor_token"]]
        return np.asarray(_pose_matrix(self._poses[scan["token"]]) @ _pose_matrix(mount))

    def _load(self, name: str) -> dict[str, Record]:
        with reading_path(path := self.folder / f"{name}.json"):
            try:
                return {record["token"]: record for record in json.loads(path.read_bytes())}
            except json.JSONDecodeError as error:
                raise FormatError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
            except RecursionError:
                raise FormatError(
                    f"{path}: it is nested too deeply for a table of nuScenes. Copy it again."
                ) from None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(
                f"{self.folder}: its tables do not fit together ({error!r}). Copy them all again."
            ) from error


@lru_cache(1)
def open_tables(folder: Path, changed: tuple[int, ...]) -> Tables:
    """Load the tables once for all splits, as they are slow. `changed` keys the cache by date."""
    return Tables(folder)


def _pose_matrix(pose: Record) -> np.ndarray:
    return pose_matrix(pose["translation"], pose["rotation"])
