"""KITTI's object benchmark (Geiger et al., 2012)."""

from pathlib import Path
from typing import Any, ClassVar

from pointmill.cloud import PointCloud
from pointmill.config.data import PHASES
from pointmill.config.settings import Settings, validate
from pointmill.datasets.entries import DatasetConfig, root_of
from pointmill.detection.config import box_classes
from pointmill.detection.datasets.frames import Frame, NoSplitError
from pointmill.errors import PointmillError
from pointmill.formats.boxes.kitti import (
    LABELS,
    SCORED,
    Camera,
    Objects,
    labelled_folder,
    scans_folder,
)
from pointmill.formats.boxes.plain import listed_frames
from pointmill.formats.scans import read_scan


class _Options(Settings):
    frames: str | list[int] | None = None  # a list in ImageSets, or numbers, for the usual split


class KITTI:
    """The labelled frames of a KITTI split.

    Scans are cut to the camera's view, since nothing else is labelled.
    """

    name, task, usual_classes = "KITTI", "detection", SCORED
    defaults: ClassVar = {"data": {"range": [0, -40.96, -3, 71.68, 40.96, 1]}}

    def __init__(self, cfg: Any, split: str) -> None:
        config = DatasetConfig.of(cfg)
        self.entry = config.entry
        if (folder := labelled_folder(root := root_of(self.entry))) is None:
            raise PointmillError(f"{root}: there is no training/{LABELS} here. Give KITTI's root.")
        self._folder, self._scans = folder, scans_folder(folder)
        classes = box_classes(config.classes)
        self._types = [label for name, own in classes.items() for label in (name, *own)]
        wanted = validate(_Options, self.entry.options).frames
        if isinstance(wanted, list):
            self.names, self.has_split = [f"{number:06}" for number in wanted], True
            return
        name = wanted or ("train" if split in PHASES else split)
        homes = [
            home for home in (folder, folder.absolute().parent) if (home / "ImageSets").is_dir()
        ]
        self.has_split = bool(homes or wanted)
        if split == "test" and not wanted:  # KITTI keeps those labels to itself
            self.names = []
        elif not self.has_split:
            if config.shared:
                raise NoSplitError(
                    f"{root}: there is no ImageSets folder, and KITTI's frames are shuffled, so a "
                    "split by name would validate on the drives that it trains on. Add "
                    "ImageSets/train.txt and val.txt. The standard lists are in data/kitti/"
                    "ImageSets of https://github.com/open-mmlab/OpenPCDet."
                )
            self.names = sorted(path.stem for path in (folder / LABELS).glob("[!.]*.txt"))
        elif homes and (listed := listed_frames(homes[0], name)) is not None:
            self.names = [Path(frame).stem.zfill(6) for frame in listed]
        else:
            raise PointmillError(f"{root}: there is no ImageSets/{name}.txt. Add that list.")

    @property
    def paths(self) -> list[Path]:
        return [self._folder / LABELS / f"{name}.txt" for name in self.names]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Frame:
        name, objects = self.names[index], self.objects(index)
        camera = Camera.read(self._folder / "calib" / f"{name}.txt")
        path = (self._scans or self._folder / "velodyne") / f"{name}.bin"

        def cloud() -> PointCloud:
            scan = read_scan(path, self.entry.hints)
            return scan[camera.sees(scan.xyz)]

        return Frame(name, cloud, camera.boxes(objects), None, camera, objects, path)

    def objects(self, index: int) -> Objects:
        """A frame's labels as the camera has them, which is all that scoring results needs."""
        return Objects.read(self._folder / LABELS / f"{self.names[index]}.txt", self._types)
