"""The scores of a segmentation: IoU by class, and the error of its terrain."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.config.classes import IGNORED, Classes
from pointmill.segmentation.panoptic import PanopticQuality

_SLIVER = 2000  # points
_MOST_NAMED = 5  # classes in a headline


@dataclass(frozen=True)
class TerrainError:
    """The difference in height between the predicted and the reference terrain.

    In metres, between the two triangulated surfaces, on a 1 m grid over the reference's.
    """

    rmse: float
    p95: float  # of the absolute error

    @classmethod
    def mean(cls, errors: Iterable["TerrainError | None"]) -> "TerrainError | None":
        known = [(error.rmse, error.p95) for error in errors if error]
        return cls(*np.mean(known, axis=0).tolist()) if known else None


def count_pairs(reference: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """256 x 256 counts, with reference codes as rows."""
    pairs = reference.astype(np.intp) << 8 | predicted
    return np.bincount(pairs, minlength=256 * 256).reshape(256, 256)


@dataclass(frozen=True)
class Scores:
    """IoU and other scores, in percent, over the points whose reference code is in a class.

    A class that the reference lacks has no IoU, and stays out of the mean.
    """

    classes: Classes
    confusion: np.ndarray  # C x (C + 1): reference classes by predicted ones, then any other code
    ignored: dict[int, np.ndarray]  # such a row for each reference code that no class names

    @classmethod
    def of(cls, pairs: np.ndarray, reference: Classes, predicted: Classes) -> "Scores":
        """Make the confusion matrix from 256 x 256 counts of codes.

        The two schemes have the same names in the same order, and may differ in codes.
        """
        named = predicted.totals(pairs.T).T
        by_code = np.column_stack([named, pairs.sum(axis=1) - named.sum(axis=1)])
        codes = np.flatnonzero((reference.index_of_code == IGNORED) & by_code.any(axis=1))
        return cls(reference, reference.totals(by_code), {int(c): by_code[c] for c in codes})

    @property
    def points(self) -> int:
        return int(self.confusion.sum())

    @property
    def iou(self) -> dict[str, float | None]:
        present = self.confusion.sum(axis=1)
        predicted = self.confusion.sum(axis=0)[:-1]
        return self._hits_over(np.where(present, present + predicted - np.diag(self.confusion), 0))

    @property
    def precision(self) -> dict[str, float | None]:
        return self._hits_over(self.confusion.sum(axis=0)[:-1])

    @property
    def recall(self) -> dict[str, float | None]:
        return self._hits_over(self.confusion.sum(axis=1))

    @property
    def miou(self) -> float | None:
        known = [iou for iou in self.iou.values() if iou is not None]
        return sum(known) / len(known) if known else None

    @property
    def absent(self) -> list[str]:
        """The classes that the reference lacks, but for noise and those that have no code in it."""
        noise, iou = set(self.classes.noise_codes), self.iou
        listed = zip(self.classes.names, self.classes.codes, strict=True)
        return [name for name, codes in listed if iou[name] is None and set(codes) - noise]

    @property
    def caveat(self) -> str:
        """Words that follow the mIoU and name the classes which it leaves out; empty if none."""
        absent, scored = self.absent, np.count_nonzero(self.confusion.sum(axis=1))
        more = f" and {len(absent) - _MOST_NAMED} more" if absent[_MOST_NAMED:] else ""
        counts = f"{scored} of {scored + len(absent)} classes"
        return f"over {counts}, without {', '.join(absent[:_MOST_NAMED])}{more}" if absent else ""

    @property
    def accuracy(self) -> float | None:
        return float(100 * np.trace(self.confusion) / self.points) if self.points else None

    @property
    def badness(self) -> float:
        """The fraction of wrong points, by which tiles are ranked. A sliver's is scaled down."""
        return float(self.points - np.trace(self.confusion)) / max(self.points, _SLIVER)

    def to_dict(self) -> dict[str, Any]:
        return {
            "miou": self.miou,
            "iou": self.iou,
            "accuracy": self.accuracy,
            "points": self.points,
            "classes": self.classes.as_dict(),
            "confusion": self.confusion.tolist(),
            "ignored": {str(code): row.tolist() for code, row in self.ignored.items()},
        }

    def _hits_over(self, totals: np.ndarray) -> dict[str, float | None]:
        columns = zip(self.classes.names, np.diag(self.confusion), totals, strict=True)
        return {name: float(100 * hits / total) if total else None for name, hits, total in columns}


@dataclass(frozen=True)
class Evaluation(Scores):
    """Scores pooled over the points of all files, with those of each file beside them."""

    files: dict[Path, Scores]
    failed: dict[Path, str]
    terrains: dict[Path, TerrainError] = field(default_factory=dict)
    warnings: dict[Path, Sequence[str]] = field(default_factory=dict)
    panoptic: PanopticQuality | None = None  # where the data has instances

    @property
    def terrain(self) -> TerrainError | None:
        """The mean over the files that have ground."""
        return TerrainError.mean(self.terrains.values())

    def to_dict(self) -> dict[str, Any]:
        files = {
            str(path): {"miou": scores.miou, "iou": scores.iou, "points": scores.points}
            | {
                "terrain": _plain(self.terrains.get(path)),
                "warnings": list(self.warnings.get(path, ())),
            }
            for path, scores in self.files.items()
        }
        failed = {str(path): error for path, error in self.failed.items()}
        terrain = _plain(self.terrain)
        more = {"terrain": terrain, "panoptic": self.panoptic and self.panoptic.to_dict()}
        return {**super().to_dict(), **more, "files": files, "failed": failed}


def _plain(error: TerrainError | None) -> dict[str, float] | None:
    return asdict(error) if error else None
