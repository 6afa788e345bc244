"""The raw sample of a detection dataset: one scan with its boxes."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pointmill.boxes import Box, Boxes
from pointmill.cloud import PointCloud
from pointmill.config.data import HELD_OUT, PHASES
from pointmill.datasets.entries import DatasetConfig
from pointmill.datasets.samples import as_cloud
from pointmill.detection.nds import MapFrame
from pointmill.errors import FormatError, PointmillError
from pointmill.formats.boxes.kitti import Camera, Objects
from pointmill.formats.boxes.plain import place_of
from pointmill.formats.cameras import View, views_of

T = TypeVar("T")

_NOT_OF_POINTS = ("boxes", "names", "cameras")


class NoSplitError(PointmillError):
    """Data that is to train and to validate, but cannot be divided fairly."""


@dataclass(frozen=True)
class Frame:
    """One scan with its true boxes. The points are read only when `cloud` is called."""

    name: str
    cloud: Callable[[], PointCloud]  # in metres
    boxes: Boxes
    box_file: Path | None = None  # if any name may stand in it
    camera: Camera | None = None
    objects: Objects | None = None  # the boxes as the camera has them
    scan_file: Path | None = None
    on_map: MapFrame | None = None  # for nuScenes' scores
    views: Sequence[View] = ()
    sweep_files: Sequence[Path] = ()  # of those before it, which may be missing
    starts_drive: bool = False  # so that no sweep comes before it

    def without_cloud(self) -> "Frame":
        """The frame without its points, in which form it can pass between processes."""
        return replace(self, cloud=_no_points)

    def require_known(self, known: Collection[str]) -> None:
        """Raise if the box file has a name that is not among `known`, in any letter case."""
        if self.box_file is None:
            return
        folded = {name.casefold() for name in known}
        for name in self.boxes.names.tolist():
            if name.casefold() not in folded:
                raise FormatError(
                    f"{place_of(name, self.box_file)}: unknown class {name!r}. Use one of "
                    f"{', '.join(known)} or, to ignore it, name the others with --class."
                )


def frame_of(dataset: Any, index: int) -> Frame:
    """A dataset's sample as a `Frame`.

    A dataset may also give a mapping of `point`, any `feat`, `boxes`, and any `cameras`.
    """
    if isinstance(sample := dataset[index], Frame):
        return sample
    name = f"{type(dataset).__name__}[{index}]"
    try:
        boxes = _boxes_in(sample)
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        raise PointmillError(
            f"{name}: a sample needs `boxes`: a list of Box, or M x 7 with `names` ({error!r})."
        ) from error
    cloud = as_cloud({k: v for k, v in sample.items() if k not in _NOT_OF_POINTS}, name)
    return Frame(f"{index:06}", lambda: cloud, boxes, views=views_of(sample.get("cameras", ())))


def split_items(split: str, items: Sequence[T], config: DatasetConfig) -> Sequence[T]:
    """The split's part of frames that come with no split.

    The last ones validate, since neighbours look alike.
    """
    if not config.shared:
        return items
    if len(items) == 1 and split in PHASES:
        raise NoSplitError(
            f"{config.entry.path} has too little to split, so it would validate on what it "
            "trains on. Add more, or name other data in data.val."
        )
    end = len(items) - math.ceil(HELD_OUT * len(items))
    return items[:end] if split in PHASES else items[end:] if split == "val" else []


def _no_points() -> PointCloud:
    return PointCloud(np.empty((0, 3)))


def _boxes_in(sample: Mapping[str, Any]) -> Boxes:
    if all(isinstance(box, Box) for box in sample["boxes"]):
        return Boxes.gather(sample["boxes"])
    if len((boxes := Boxes.of(sample["boxes"], map(str, sample["names"]))).names) != len(boxes):
        raise ValueError("not one name for each box")
    return boxes
