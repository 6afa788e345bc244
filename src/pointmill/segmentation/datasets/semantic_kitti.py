"""SemanticKITTI (Behley et al., 2019): its classes and its splits by sequence."""

from pathlib import Path
from typing import Any, ClassVar

from pointmill.config.data import PHASES
from pointmill.config.settings import Settings, validate
from pointmill.datasets.entries import DatasetConfig, root_of
from pointmill.datasets.samples import Part
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.semantic_kitti import scans_of, sequences_in
from pointmill.progress import log

SEQUENCES = {"train": [0, 1, 2, 3, 4, 5, 6, 7, 9, 10], "val": [8], "test": list(range(11, 22))}

# The benchmark's 19 classes. The reader has already given moving things the codes of still ones.
CLASSES = {
    "car": [10],
    "bicycle": [11],
    "motorcycle": [15],
    "truck": [18],
    "other-vehicle": [20, 13, 16],
    "person": [30],
    "bicyclist": [31],
    "motorcyclist": [32],
    "road": [40, 60],
    "parking": [44],
    "sidewalk": [48],
    "other-ground": [49],
    "building": [50],
    "fence": [51],
    "vegetation": [70],
    "trunk": [71],
    "terrain": [72],
    "pole": [80],
    "traffic-sign": [81],
}


class _Options(Settings):
    sequences: list[int] | None = None  # in place of the split's usual ones


class SemanticKITTI:
    """The scans of a split's sequences."""

    name = "SemanticKITTI"
    defaults: ClassVar = {"data": {"classes": CLASSES, "sensor": "spinning"}}

    def __init__(self, cfg: Any, split: str) -> None:
        self.entry = DatasetConfig.of(cfg).entry
        usual = SEQUENCES["train" if split in PHASES else split]
        wanted = validate(_Options, self.entry.options).sequences or usual
        self._paths = scans_in_sequences(root_of(self.entry), wanted)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Part:
        return Part(open_cloud(self._paths[index], self.entry.hints))

    @property
    def names(self) -> list[str]:
        return list(map(str, self._paths))


def scans_in_sequences(root: Path, wanted: list[int]) -> list[Path]:
    """The scans of those sequences that `root` has. It warns if only some are there."""
    if not (folders := sequences_in(root)):
        raise PointmillError(
            f"{root}: there is no sequences/00/velodyne here. Give the folder that has `dataset` "
            "or `sequences` in it."
        )
    absent = [f"{number:02}" for number in wanted if number not in folders]
    if 0 < len(absent) < len(wanted):
        log.warning("%s lacks the sequences %s.", root, ", ".join(absent))
    return [scan for number in wanted if number in folders for scan in scans_of(folders[number])]
