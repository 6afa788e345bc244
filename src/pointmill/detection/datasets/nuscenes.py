"""nuScenes (Caesar et al., 2020): keyframes of the lidar, with the sweeps before them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt

from pointmill.boxes import Boxes
from pointmill.cloud import PointCloud
from pointmill.config.data import PHASES
from pointmill.config.settings import Settings, validate
from pointmill.datasets.entries import DatasetConfig, root_of
from pointmill.detection.datasets.frames import (
    Frame,
    NoSplitError,
    read_scan,
    split_items,
)
from pointmill.errors import PointmillError
from pointmill.formats.boxes.folder import frame_name
from pointmill.formats.boxes.nuscenes import Sweep, open_tables, tables_in
from pointmill.formats.boxes.plain import listed_frames
from pointmill.geometry.overlap import box_of_points

# The benchmark's ten classes, by the categories that they gather.
_CLASS_OF = {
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
# Metres from the vehicle within which a class is scored.
_RANGES = {"pedestrian": 40, "motorcycle": 40, "bicycle": 40, "traffic_cone": 30, "barrier": 30}
_OTHERS_RANGE = 50
_RACK, _IN_RACKS = "static_object.bicycle_rack", ("bicycle", "motorcycle")
_MINI_VAL = ["scene-0103", "scene-0916"]
_OWN_ROOF = 1.0  # metres around the lidar


class _Options(Settings):
    sweeps: PositiveInt = 10
    scenes: list[str] | None = None  # in place of the split's usual ones


@dataclass(frozen=True, eq=False)
class _DevkitFilter:
    """The boxes that nuScenes' devkit scores: in range, in no bicycle rack and, if true, seen."""

    from_vehicle: np.ndarray  # 2 x 4
    racks: np.ndarray  # M x 7
    have_points: np.ndarray  # for each true box

    def true(self, boxes: Boxes) -> np.ndarray:
        return np.asarray(self.found(boxes) & self.have_points)

    def found(self, boxes: Boxes) -> np.ndarray:
        names = [_CLASS_OF.get(name, name) for name in map(str.casefold, boxes.names.tolist())]
        centres = boxes.values[:, :3]
        offsets = centres @ self.from_vehicle[:, :3].T + self.from_vehicle[:, 3]
        near = np.hypot(*offsets.T) < [_RANGES.get(name, _OTHERS_RANGE) for name in names]
        parked = np.isin(names, _IN_RACKS) & (box_of_points(centres, self.racks) >= 0)
        return np.asarray(near & ~parked)


class NuScenes:
    """The keyframes of a nuScenes split, in the lidar's coordinates, where y is forward."""

    name = "NuScenes"
    task = "detection"
    usual_classes = tuple(dict.fromkeys(_CLASS_OF.values()))
    defaults: ClassVar = {
        "data": {"range": [-51.2, -51.2, -5, 51.2, 51.2, 3]},
        "training": {"augmentation": {"paste": 3, "reverse": True}},
    }

    def __init__(self, cfg: Any, split: str) -> None:
        config = DatasetConfig.of(cfg)
        self.entry = config.entry
        if (folder := tables_in(root := root_of(self.entry))) is None:
            raise PointmillError(f"{root}: there is no v1.0-trainval here. Give nuScenes' root.")
        options = validate(_Options, self.entry.options)
        changed = folder.glob("*.json")
        self._tables = open_tables(folder, tuple(path.stat().st_mtime_ns for path in changed))
        keyframes, self._sweeps = self._tables.keyframes, options.sweeps
        listed = options.scenes or _standard_scenes(split, sorted(keyframes), root)
        self.has_split = listed is not None
        scenes = _unsplit_scenes(split, sorted(keyframes), config) if listed is None else listed
        if unknown := [scene for scene in scenes if scene not in keyframes]:
            raise PointmillError(f"{folder}: it has no {unknown[0]}. Correct the option scenes.")
        self._keys = [key for scene in scenes for key in keyframes[scene]]
        self.names = [key["filename"] for key in self._keys]

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Frame:
        boxes = self._tables.boxes(key := self._keys[index])
        named = Boxes.of(boxes.values, (_CLASS_OF.get(n, n) for n in boxes.names.tolist()))
        sweeps = self._tables.sweeps(key, self._sweeps)
        racks = boxes.values[boxes.names == _RACK]
        scored = _DevkitFilter(self._tables.from_vehicle(key), racks, self._tables.have_points(key))
        path, cloud = sweeps[0].path, partial(self._gather, sweeps)
        return Frame(frame_name(path), cloud, named, scan_file=path, scored=scored)

    def _gather(self, sweeps: list[Sweep]) -> PointCloud:
        parts = []
        for sweep in sweeps:
            if sweep.lag and not sweep.path.exists():
                continue  # the keyframes come as a download of their own
            scan = read_scan(sweep.path, self.entry.hints)
            scan = scan[(np.abs(scan.xyz[:, :2]) >= _OWN_ROOF).any(axis=1) | (not sweep.lag)]
            xyz = scan.xyz @ sweep.to_key[:3, :3].T + sweep.to_key[:3, 3]
            extra = scan.fields.get("intensity", np.zeros(len(xyz))), np.full(len(xyz), sweep.lag)
            parts.append(np.column_stack([xyz, *extra]))
        rows = np.concatenate(parts)
        return PointCloud(rows[:, :3], {"intensity": rows[:, 3], "time_lag": rows[:, 4]})


def _standard_scenes(split: str, scenes: list[str], root: Path) -> list[str] | None:
    """The split's scenes by `ImageSets/val.txt`, or by the mini set's own split."""
    if split == "test":
        return []
    if (val := listed_frames(root, "val")) is not None:
        if not set(val) & set(scenes):
            raise PointmillError(
                f"{root}: ImageSets/val.txt lists none of its scenes. Write one name on each "
                "line, such as scene-0003."
            )
    elif len(scenes) <= 10 and set(_MINI_VAL) <= set(scenes):
        val = _MINI_VAL
    else:
        return None
    return [scene for scene in scenes if (scene in val) != (split in PHASES)]


def _unsplit_scenes(split: str, scenes: list[str], config: DatasetConfig) -> Sequence[str]:
    if len(scenes) > 1 and config.shared:
        raise NoSplitError(
            f"{config.entry.path}: nuScenes' tables do not say which scenes validate. List them "
            "in ImageSets/val.txt, one on each line. The official ones are "
            "nuscenes.utils.splits.val, in the package nuscenes-devkit."
        )
    return split_items(split, scenes, config)
