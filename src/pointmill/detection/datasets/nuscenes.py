"""nuScenes (Caesar et al., 2020): keyframes of the lidar, with their sweeps and their images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt

from pointmill.config.data import PHASES
from pointmill.config.settings import Settings, validate
from pointmill.datasets.entries import DatasetConfig, root_of
from pointmill.detection.datasets.frames import Frame, NoSplitError, split_items
from pointmill.detection.nds import MapFrame
from pointmill.errors import PointmillError
from pointmill.formats.boxes.folder import frame_name
from pointmill.formats.boxes.nuscenes import (
    ATTRIBUTES,
    CLASS_OF,
    CLASSES,
    SWEEPS,
    Record,
    Tables,
    open_tables,
    tables_in,
)
from pointmill.formats.boxes.plain import listed_frames
from pointmill.formats.drives.scene import read_sweeps
from pointmill.formats.source import ReadOptions

MINI_VAL = ["scene-0103", "scene-0916"]


class _Options(Settings):
    sweeps: PositiveInt = SWEEPS
    scenes: list[str] | None = None  # in place of the split's usual ones


class NuScenes:
    """The keyframes of a nuScenes split, in the lidar's coordinates, where y is forward."""

    name = "NuScenes"
    task = "detection"
    usual_classes = CLASSES
    defaults: ClassVar = {
        "data": {"range": [-51.2, -51.2, -5, 51.2, 51.2, 3], "attributes": ATTRIBUTES},
        "network": {"most_boxes": 200},
        "training": {"augmentation": {"paste": 3, "reverse": True}},
    }

    def __init__(self, cfg: Any, split: str) -> None:
        config = DatasetConfig.of(cfg)
        self.entry = config.entry
        if (folder := tables_in(root := root_of(self.entry))) is None:
            raise PointmillError(f"{root}: there is no v1.0-trainval here. Give nuScenes' root.")
        options = validate(_Options, self.entry.options)
        self._tables = open_tables(folder)
        keyframes, self._sweeps = self._tables.keyframes, options.sweeps
        listed = options.scenes or standard_scenes(self._tables, split)
        self.has_split = listed is not None
        scenes = _unsplit_scenes(split, sorted(keyframes), config) if listed is None else listed
        if unknown := [scene for scene in scenes if scene not in keyframes]:
            raise PointmillError(f"{folder}: it has no {unknown[0]}. Correct the option scenes.")
        self._keys = [key for scene in scenes for key in keyframes[scene]]
        self.names = [key["filename"] for key in self._keys]
        self.tokens = [key["sample_token"] for key in self._keys]

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Frame:
        return keyframe(self._tables, self._keys[index], self._sweeps, self.entry.hints)


def keyframe(tables: Tables, key: Record, sweeps: int, hints: ReadOptions) -> Frame:
    boxes, listed = tables.boxes(key), tables.sweeps(key, sweeps)
    named = replace(boxes, names=np.array([CLASS_OF.get(n, n) for n in boxes.names.tolist()], str))
    on_map = MapFrame(
        key["sample_token"],
        listed[0].pose,
        np.array(key["ego_pose"]["translation"][:2]),
        tables.boxes(key, on_map=True),
        tables.have_points(key),
    )
    return Frame(
        frame_name(listed[0].path),
        partial(read_sweeps, listed, hints),
        named,
        scan_file=listed[0].path,
        on_map=on_map,
        views=tables.views(key),
        sweep_files=[sweep.path for sweep in listed[1:]],
        starts_drive=not key["prev"] and bool(key.get("next")),
    )


def standard_scenes(tables: Tables, split: str) -> list[str] | None:
    """The split's scenes by `ImageSets/val.txt`, or by the mini set's own split."""
    scenes, root = sorted(tables.keyframes), tables.folder.parent
    if split == "test":
        return []
    if tables.folder.name.endswith("-test"):
        return None
    if (val := listed_frames(root, "val")) is not None:
        if not set(val) & set(scenes):
            raise PointmillError(
                f"{root}: ImageSets/val.txt lists none of its scenes. Write one name on each "
                "line, such as scene-0003."
            )
    elif len(scenes) <= 10 and set(MINI_VAL) <= set(scenes):
        val = MINI_VAL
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
