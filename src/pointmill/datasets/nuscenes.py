"""nuScenes (Caesar et al., 2020): keyframes of the lidar, with the sweeps before them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt

from pointmill.boxes import Boxes
from pointmill.cloud import PointCloud
from pointmill.config.data import PHASES
from pointmill.config.settings import Settings, validate
from pointmill.datasets.entries import own_entry, root_of
from pointmill.datasets.frames import Frame, read_scan, share_for
from pointmill.errors import PointmillError
from pointmill.formats.boxes.folder import frame_name
from pointmill.formats.boxes.nuscenes import Sweep, open_tables, tables_in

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
_MINI_VAL = ["scene-0103", "scene-0916"]
_OWN_ROOF = 1.0  # metres around the lidar


class _Options(Settings):
    sweeps: PositiveInt = 10
    scenes: list[str] | None = None  # in place of the split's usual ones


class NuScenes:
    """Its frame is the lidar's, in which y is forward."""

    name = "NuScenes"
    task = "detection"
    usual_classes = tuple(dict.fromkeys(_CLASS_OF.values()))
    defaults: ClassVar = {
        "data": {"range": [-51.2, -51.2, -5, 51.2, 51.2, 3]},
        "training": {"augmentation": {"paste": 3, "reverse": True}},
    }

    def __init__(self, cfg: Any, split: str) -> None:
        self.entry = own_entry(cfg)
        if (folder := tables_in(root := root_of(self.entry))) is None:
            raise PointmillError(f"{root}: there is no v1.0-trainval here. Give nuScenes' root.")
        options = validate(_Options, self.entry.options)
        changed = folder.glob("*.json")
        self._tables = open_tables(folder, tuple(path.stat().st_mtime_ns for path in changed))
        keyframes, self._sweeps = self._tables.keyframes, options.sweeps
        if unknown := [scene for scene in options.scenes or () if scene not in keyframes]:
            raise PointmillError(f"{folder}: it has no {unknown[0]}. Correct the option scenes.")
        scenes = options.scenes or _scenes_for(split, sorted(keyframes), cfg)
        self._keys = [key for scene in scenes for key in keyframes[scene]]
        self.names = [key["filename"] for key in self._keys]

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Frame:
        boxes = self._tables.boxes(key := self._keys[index])
        named = Boxes.of(boxes.values, (_CLASS_OF.get(n, n) for n in boxes.names.tolist()))
        sweeps = self._tables.sweeps(key, self._sweeps)
        return Frame(frame_name(sweeps[0].path), partial(self._gather, sweeps), named)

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


def _scenes_for(split: str, scenes: list[str], cfg: Any) -> Sequence[str]:
    """The tables do not say which validate. Of the whole dataset, the last ones do here."""
    if split == "test":
        return []
    if len(scenes) <= 10 and set(_MINI_VAL) < set(scenes):
        return [scene for scene in scenes if (scene in _MINI_VAL) != (split in PHASES)]
    return share_for(split, scenes, {"data": {"path": own_entry(cfg).path}})
