"""One file of a batch, on whichever machine runs it, and the report that comes back."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.predict.adjacency import Place
from pointmill.predict.classifier import Advance, Classifier
from pointmill.storage import require_space
from pointmill.tasks.segmentation.survey import Loan


@dataclass(frozen=True)
class Job:
    place: Place
    points: int
    target: Path | None  # None to score without saving


@dataclass(frozen=True)
class FileReport:
    input: Path
    output: Path | None
    status: Literal["done", "skipped", "failed"]
    seconds: float = 0.0
    points: int = 0
    changes: list[list[int]] = field(default_factory=list)  # code before, code after, points
    filled_fields: list[str] = field(default_factory=list)
    error: str | None = None

    @classmethod
    def failure(cls, path: Path, error: object) -> "FileReport":
        message = str(error) if path.name in str(error) else f"{path}: {error}"
        return cls(path, None, "failed", error=message)

    @property
    def pairs(self) -> np.ndarray:
        """256 x 256 counts of the classified points, by code before and after."""
        pairs = np.zeros((256, 256), np.int64)
        for before, after, points in self.changes:
            pairs[before, after] = points
        return pairs


def list_changes(pairs: np.ndarray) -> list[list[int]]:
    return np.column_stack([*np.nonzero(pairs), pairs[pairs > 0]]).tolist()


def run_job(
    classifier: Classifier, job: Job, loans: Iterable[Loan], advance: Advance
) -> FileReport:
    """Bad input comes back as a failed report."""
    path, started, pairs = job.place.path, time.monotonic(), np.zeros((256, 256), np.int64)

    def counted() -> Iterator[np.ndarray]:
        for answer in classification.answers:
            pairs[:] += answer.count_changes()
            advance(0)
            yield answer.codes

    try:
        file = open_cloud(path)
        if job.target is not None:
            require_space(job.target.parent, path.stat().st_size, f"Writing {job.target}")
        with classifier.classify(file, loans, advance) as classification:
            if job.target is not None:
                classification.write(job.target, counted())
            else:
                for _ in counted():
                    pass
    except PointmillError as error:
        return FileReport.failure(path, error)
    except MemoryError:
        return FileReport.failure(
            path, "out of memory. Use fewer --threads or a lower --tile-size."
        )
    seconds, filled = time.monotonic() - started, sorted(classification.filled_fields)
    return FileReport(path, job.target, "done", seconds, file.count, list_changes(pairs), filled)
