"""Writing simulated drives in nuScenes' layout, so that its own development kit opens them."""

import json
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from pointmill.config.data import HELD_OUT
from pointmill.detection.datasets.nuscenes import MINI_VAL
from pointmill.detection.simulation.traffic import (
    CAMERA_MOUNTS,
    IMAGE_SIZE,
    INTRINSICS,
    LIDAR_MOUNT,
    Traffic,
    turned_by,
)
from pointmill.formats.boxes.nuscenes import ATTRIBUTES, CLASS_OF, LIDAR, Record
from pointmill.geometry.overlap import box_of_points
from pointmill.progress import meter

_TABLES = "attribute calibrated_sensor category ego_pose instance log map sample sample_annotation"
_TABLES += " sample_data scene sensor visibility"
_RATE, _SWEEPS_A_KEYFRAME = 20, 10
_EXPOSURES = np.linspace(-0.04, 0, len(CAMERA_MOUNTS))  # seconds after a keyframe
_EPOCH, _SCENE_STEP = 1_600_000_000, 1000  # seconds
_LABELLED_WITHIN = 60  # metres
_MAP = "maps/simulated.png"


def write_drives(root: Path, scenes: int, seconds: float, seed: int, cameras: bool) -> None:
    """Fill an empty folder. The scenes that validate begin with those of nuScenes' mini set."""
    held = min(max(round(HELD_OUT * scenes), len(MINI_VAL)), scenes - 1)
    names = [*MINI_VAL[:held], *(f"simulated-{number:04}" for number in range(scenes))][:scenes]
    layout = _Layout(root, cameras)
    with meter("Simulating", scenes, "scenes") as bar:
        for number, name in enumerate(names):
            traffic = Traffic(seed * 10**6 + number, seconds)
            layout.add_scene(name, traffic, _EPOCH + number * _SCENE_STEP, seconds)
            bar.advance(1)
    layout.place("ImageSets/val.txt").write_text("".join(f"{name}\n" for name in names[:held]))
    Image.new("L", (8, 8)).save(layout.place(_MAP))
    for name in _TABLES.split():
        layout.place(f"v1.0-mini/{name}.json").write_text(json.dumps(layout.tables[name]))


class _Layout:
    """The tables as they grow. Whatever has a name has that for its token."""

    def __init__(self, root: Path, cameras: bool) -> None:
        self._root, self._cameras = root, CAMERA_MOUNTS if cameras else {}
        self.tables: dict[str, list[Record]] = defaultdict(list)
        attributes = dict.fromkeys(name for pair in ATTRIBUTES.values() for name in pair)
        for table, names in (("category", CLASS_OF), ("attribute", attributes)):
            for name in names:
                self._add(table, token=name, name=name, description="")
        for channel, mount in {LIDAR: LIDAR_MOUNT, **self._cameras}.items():
            kind = "lidar" if channel == LIDAR else "camera"
            self._add("sensor", token=channel, channel=channel, modality=kind)
            lens = {"camera_intrinsic": [] if channel == LIDAR else INTRINSICS.tolist()}
            self._add(
                "calibrated_sensor", token=channel, sensor_token=channel, **lens | _pose(mount)
            )
        self._add("log", token="simulated", logfile="simulated", location="simulated")
        self._add("map", filename=_MAP, category="semantic_prior", log_tokens=["simulated"])

    def place(self, name: str) -> Path:
        (path := self._root / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def add_scene(self, name: str, traffic: Traffic, start: int, seconds: float) -> None:
        scene = self._add("scene", name=name, description="Simulated", log_token="simulated")
        samples, chains, objects = list[Record](), defaultdict(list), defaultdict(list)

        def record(channel: str, time: float, is_key: bool, suffix: str) -> Path:
            stamp = round((start + time) * 1e6)
            file = (
                f"{'samples' if is_key else 'sweeps'}/{channel}/{name}__{channel}__{stamp}{suffix}"
            )
            width, height = (0, 0) if channel == LIDAR else IMAGE_SIZE
            pose = self._add("ego_pose", timestamp=stamp, **_pose(traffic.vehicle(time)))
            tokens = {"sample_token": samples[-1]["token"], "ego_pose_token": pose["token"]}
            facts: Record = {
                "timestamp": stamp,
                "is_key_frame": is_key,
                "width": width,
                "height": height,
            }
            facts |= {
                "filename": file,
                "fileformat": suffix[1:4],
                "calibrated_sensor_token": channel,
            }
            chains[channel].append(self._add("sample_data", **tokens, **facts))
            return self.place(file)

        last = int(seconds * _RATE) // _SWEEPS_A_KEYFRAME * _SWEEPS_A_KEYFRAME
        for turn in range(1 - _SWEEPS_A_KEYFRAME, last + 1):  # every keyframe has all its sweeps
            cloud, is_key = traffic.scan(time := turn / _RATE), not turn % _SWEEPS_A_KEYFRAME
            if turn % _SWEEPS_A_KEYFRAME == 1:  # a sweep belongs to the keyframe after it
                stamp = round((start + (turn + _SWEEPS_A_KEYFRAME - 1) / _RATE) * 1e6)
                samples.append(self._add("sample", timestamp=stamp, scene_token=scene["token"]))
            if is_key:
                for camera, delay in zip(self._cameras, _EXPOSURES, strict=False):
                    image = Image.fromarray(traffic.image(time + delay, camera))
                    image.save(record(camera, time + delay, True, ".jpg"), quality=85)
                for key, box in self._boxes(traffic, time, cloud.xyz).items():
                    box["sample_token"] = samples[-1]["token"]
                    objects[key].append(self._add("sample_annotation", **box))
            rows = np.column_stack([cloud.xyz, cloud.fields["intensity"], cloud.fields["ring"]])
            rows.astype("<f4").tofile(record(LIDAR, time, is_key, ".pcd.bin"))

        scene |= {"nbr_samples": len(samples), **_ends(samples, "sample")}
        for (category, _), boxes in objects.items():
            facts = {"nbr_annotations": len(boxes), **_ends(boxes, "annotation")}
            token = self._add("instance", category_token=category, **facts)["token"]
            for box in boxes:
                box["instance_token"] = token
        for chain in (samples, *chains.values(), *objects.values()):
            chain[0]["prev"] = chain[-1]["next"] = ""
            for before, after in pairwise(chain):
                before["next"], after["prev"] = after["token"], before["token"]

    def _boxes(self, traffic: Traffic, time: float, xyz: np.ndarray) -> dict[Any, Record]:
        """The records of a keyframe's boxes, by their category and their number."""
        things = traffic.things(time)
        seen = things.moved(np.linalg.inv(traffic.vehicle(time) @ LIDAR_MOUNT)).values
        owners = box_of_points(xyz, seen + np.array([0, 0, 0.06, 0.1, 0.1, 0, 0]))
        counts = np.bincount(owners + 1, minlength=len(seen) + 1)[1:].tolist()
        records = {}
        for box, count, distance in zip(things, counts, np.hypot(*seen.T[:2]), strict=True):
            if box.class_name in CLASS_OF and distance < _LABELLED_WITHIN:
                states = ATTRIBUTES.get(CLASS_OF[box.class_name])
                records[box.class_name, box.track_id] = {
                    "translation": box.center,
                    "size": [box.size[1], box.size[0], box.size[2]],
                    "rotation": turned_by(box.yaw),
                    "attribute_tokens": [states[any(box.velocity or ())]] if states else [],
                    "visibility_token": "",
                    "num_lidar_pts": count,
                    "num_radar_pts": 0,
                }
        return records

    def _add(self, table: str, **fields: Any) -> Record:
        self.tables[table].append(
            record := {"token": f"{table}-{len(self.tables[table])}"} | fields
        )
        return record


def _pose(matrix: np.ndarray) -> Record:
    x, y, z, w = Rotation.from_matrix(matrix[:3, :3]).as_quat().tolist()
    return {"translation": matrix[:3, 3].tolist(), "rotation": [w, x, y, z]}


def _ends(chain: list[Record], noun: str) -> Record:
    return {f"first_{noun}_token": chain[0]["token"], f"last_{noun}_token": chain[-1]["token"]}
