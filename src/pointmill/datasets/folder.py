"""A folder of labelled files, and its split into training and validation data."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointmill.errors import PointmillError
from pointmill.formats.finding import clouds_in, find_clouds
from pointmill.formats.source import Source
from pointmill.progress import log

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_HELD_OUT = 0.15
_FEWEST_FOR_WHOLE_FILES = 5


@dataclass(frozen=True)
class Part:
    """A file, or the share of its ground from `start` to `stop`, counted from west to east."""

    file: Source
    start: float = 0.0
    stop: float = 1.0

    def __str__(self) -> str:
        whole = self.stop - self.start == 1
        return self.file.name + ("" if whole else f" ({self.start:.0%} to {self.stop:.0%})")


@dataclass(frozen=True)
class Split:
    train: list[Part]
    val: list[Part]
    rule: str


def split_folders(root: Path) -> dict[str, Path]:
    """Those of `train`, `val` and `test` that `root` has as folders, in any usual spelling."""
    inner = {p.name.lower(): p for p in root.iterdir() if p.is_dir()} if root.is_dir() else {}
    return {
        split: inner[name]
        for split, names in _SPLIT_NAMES.items()
        for name in names
        if name in inner
    }


def training_files(root: Path) -> tuple[list[Path], list[Path]]:
    """The files to train on, and those set aside for validation, if any."""
    if not root.exists():
        raise PointmillError(f"{root}: no such folder. Give a folder of labelled files.")
    folders = split_folders(root)
    if "train" not in folders:
        return find_clouds([root]), []
    return find_clouds([folders["train"]]), clouds_in(folders["val"]) if "val" in folders else []


def evaluation_files(root: Path) -> list[Path]:
    """The files given or, of a dataset with splits, those of `val`."""
    folders = split_folders(root)
    if "val" in folders and not clouds_in(root):
        log.info("Scoring the validation split, %s", folders["val"])
        return find_clouds([folders["val"]])
    return find_clouds([root])


def split_by_place(files: list[Source], class_points: Mapping[Path, np.ndarray]) -> Split:
    """Hold out the east, so that validation never sees the ground that training saw.

    `class_points` has the points of each class in the files read so far. A file stays in training
    if validation would otherwise take most of a class.
    """
    everywhere = np.sum(list(class_points.values()), axis=0)
    taken, points = np.zeros_like(everywhere), 0
    wanted = _HELD_OUT * sum(file.count for file in files)
    held: list[Source] = []
    if len(files) >= _FEWEST_FOR_WHOLE_FILES:
        for file in sorted(files, key=lambda file: -file.claimed_bounds[:, 0].mean()):
            more = taken + class_points.get(file.path, 0)
            if (
                points < wanted
                and points + file.count <= 2 * wanted
                and all(2 * more <= everywhere)
            ):
                taken, points = more, points + file.count
                held.append(file)
    if points >= wanted / 3:
        train = [Part(file) for file in files if file not in held]
        return Split(train, [Part(file) for file in held], "the easternmost files validate")
    return Split(
        [Part(file, stop=1 - _HELD_OUT) for file in files],
        [Part(file, start=1 - _HELD_OUT) for file in files],
        f"the eastern {_HELD_OUT:.0%} of each file validates",
    )
