"""A user's own clouds, each with a file of boxes."""

from functools import partial
from typing import Any

from pointmill.config.data import PHASES
from pointmill.datasets.entries import DatasetConfig, root_of, split_folders
from pointmill.detection.datasets.frames import Frame, split_items
from pointmill.errors import FormatError, PointmillError
from pointmill.formats.boxes.folder import boxed_clouds, frame_name
from pointmill.formats.boxes.plain import listed_frames, read_boxes
from pointmill.formats.scans import read_scan


class BoxFolder:
    """A folder of clouds, each with a file of boxes.

    Its splits are folders, or lists in `ImageSets`, or else it is split in order of name.
    """

    name, task = "BoxFolder", "detection"

    def __init__(self, cfg: Any, split: str) -> None:
        config = DatasetConfig.of(cfg)
        self.entry = config.entry
        root, side = root_of(self.entry), "train" if split in PHASES else split
        folders = split_folders(root)
        self._boxes = boxed_clouds(folders.get(side, folders.get("train", root)))
        self._paths = list(self._boxes)
        if (listed := listed_frames(root, side)) is not None:
            by_name = {name: path for path in self._paths for name in (frame_name(path), path.name)}
            if absent := [name for name in listed if name not in by_name]:
                raise PointmillError(f"{root}: ImageSets lists {absent[0]}, which has no cloud.")
            self._paths = [by_name[name] for name in listed]
        elif side == "test":
            self._paths = self._paths if side in folders else []
        elif others := listed_frames(root, "val" if side == "train" else "train"):
            self._paths = [p for p in self._paths if not {frame_name(p), p.name} & {*others}]
        elif "val" not in folders:
            if len(self._paths) == 1 and side == "train" and (only := self._boxes[self._paths[0]]):
                read_boxes(only)  # a fault in the file is named before the want of more frames
            self._paths = list(split_items(split, self._paths, config))
        self.names = list(map(str, self._paths))
        self.paths = [*self._paths, *filter(None, map(self._boxes.get, self._paths))]

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Frame:
        name = frame_name(path := self._paths[index])
        if (box_file := self._boxes[path]) is None:
            raise FormatError(
                f"{path}: it has no box file. Add {name}.txt, which is empty if it has no objects."
            )
        cloud = partial(read_scan, path, self.entry.hints)
        return Frame(name, cloud, read_boxes(box_file), box_file, scan_file=path)
