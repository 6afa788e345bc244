"""The raw sample of a detection dataset: one scan with its boxes."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pointmill.boxes import Box, Boxes
from pointmill.cloud import PointCloud, joined
from pointmill.config.data import HELD_OUT, PHASES
from pointmill.config.tree import Tree
from pointmill.datasets.entries import on_both_sides, own_entry
from pointmill.datasets.samples import as_cloud
from pointmill.errors import FormatError, PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.boxes.kitti import Camera, Objects
from pointmill.formats.boxes.plain import place_of
from pointmill.formats.source import Hints, Source
from pointmill.progress import log

T = TypeVar("T")


@dataclass(frozen=True)
class Frame:
    name: str
    cloud: Callable[[], PointCloud]  # in metres
    boxes: Boxes
    box_file: Path | None = None  # if any name may stand in it
    camera: Camera | None = None
    objects: Objects | None = None  # the boxes as the camera has them

    def without_cloud(self) -> "Frame":
        """In this form it can pass between processes."""
        return replace(self, cloud=_no_points)

    def require_known(self, known: Collection[str]) -> None:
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
    """A dataset may also give a mapping of `point`, any `feat`, and `boxes`."""
    if isinstance(sample := dataset[index], Frame):
        return sample
    name = f"{type(dataset).__name__}[{index}]"
    try:
        boxes = _boxes_in(sample)
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        raise PointmillError(
            f"{name}: a sample needs `boxes`: a list of Box, or M x 7 with `names` ({error!r})."
        ) from error
    cloud = as_cloud({k: v for k, v in sample.items() if k not in ("boxes", "names")}, name)
    return Frame(f"{index:06}", lambda: cloud, boxes)


def read_scan(path: Path, hints: Hints) -> PointCloud:
    """Bare rows have no header, so an empty `.bin` is a scan with no points."""
    if is_empty_scan(path):
        log.warning("%s is empty (0 bytes), and is taken as a scan with no points.", path)
        return _no_points()
    return whole(open_cloud(path, replace(hints, labelled=False)))


def is_empty_scan(path: Path) -> bool:
    return path.suffix.lower() == ".bin" and path.is_file() and not path.stat().st_size


def whole(source: Source) -> PointCloud:
    """With the fields that a detector uses."""
    names: list[str] = [name for name in ("intensity", "time_lag") if name in source.fields]
    cloud = joined(source.chunks(names, 1))
    return PointCloud(cloud.xyz, {name: cloud.fields[name] for name in names})


def share_for(split: str, items: Sequence[T], cfg: Any) -> Sequence[T]:
    """Of data with no splits. The last part validates, since neighbours in time look alike."""
    if not on_both_sides(Tree.of(cfg), path := own_entry(cfg).path):
        return items
    if len(items) == 1 and split == "val":
        log.warning("%s has too little to split, so it validates on what it trains on.", path)
    end = len(items) - math.ceil(HELD_OUT * len(items))
    return items[: end or 1] if split in PHASES else items[end:] if split == "val" else []


def _no_points() -> PointCloud:
    return PointCloud(np.empty((0, 3)))


def _boxes_in(sample: Mapping[str, Any]) -> Boxes:
    if all(isinstance(box, Box) for box in sample["boxes"]):
        return Boxes.gather(sample["boxes"])
    if len((boxes := Boxes.of(sample["boxes"], map(str, sample["names"]))).names) != len(boxes):
        raise ValueError("not one name for each box")
    return boxes
