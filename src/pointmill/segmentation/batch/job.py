"""One file of a batch, on whichever machine runs it, and the report that comes back."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pointmill.errors import PointmillError
from pointmill.formats.protocol import Update
from pointmill.formats.source import Source
from pointmill.outputs import Output
from pointmill.predict.batch_report import Outcome
from pointmill.progress import collecting_warnings
from pointmill.segmentation.batch.halos import Place
from pointmill.segmentation.inference import Advance, TiledInference
from pointmill.segmentation.terrain_error import TerrainError
from pointmill.segmentation.tiling import Halo
from pointmill.storage import require_space


@dataclass(frozen=True)
class Job:
    place: Place
    target: Output | None  # None to score without saving


@dataclass(frozen=True)
class FileReport(Outcome):
    points: int = 0
    changes: list[list[int]] = field(default_factory=list)  # code before, code after, points
    kept: list[list[int]] = field(default_factory=list)  # code, points
    terrain: TerrainError | None = None

    @property
    def pairs(self) -> np.ndarray:
        """256 x 256 counts of the classified points, by code before and after."""
        return pool_pairs([self])


def list_changes(pairs: np.ndarray) -> list[list[int]]:
    return np.column_stack([*np.nonzero(pairs), pairs[pairs > 0]]).tolist()


def pool_pairs(reports: Iterable[FileReport]) -> np.ndarray:
    pairs = np.zeros((256, 256), np.int64)
    for report in reports:
        for before, after, points in report.changes:
            pairs[before, after] += points
    return pairs


def run_job(
    classifier: TiledInference, job: Job, loans: Iterable[Halo], advance: Advance
) -> FileReport:
    """Bad input comes back as a failed report."""
    file = job.place.file
    started = time.monotonic()
    pairs, before = np.zeros((256, 256), np.int64), np.zeros(256, np.int64)

    def counted() -> Iterator[Update]:
        for answer in classification.answers:
            pairs[:] += answer.count_changes()
            before[:] += np.bincount(answer.before, minlength=256)
            advance(0)
            yield answer.update()

    try:
        if job.target is not None:
            path = job.target.path
            require_space(path.parent, _least_bytes(file, path), f"Writing {path}")
        with (
            collecting_warnings(this_thread_only=True) as warnings,
            classifier.classify(file, loans, advance, lines=job.place.lines) as classification,
        ):
            if job.target is not None:
                classification.write(job.target, counted())
            else:
                for _ in counted():
                    pass
            terrain = classification.terrain_error()
    except PointmillError as error:
        return FileReport.failure(file.path, error)
    except MemoryError:
        return FileReport.failure(
            file.path, "out of memory. Use fewer --threads or a lower --tile-size."
        )
    left = before - pairs.sum(axis=1)
    return FileReport(
        file.path,
        job.target.path if job.target else None,
        "done",
        time.monotonic() - started,
        points=file.count,
        changes=list_changes(pairs),
        kept=[[int(code), int(left[code])] for code in np.flatnonzero(left)],
        terrain=terrain,
        warnings=warnings,
    )


def _least_bytes(file: Source, target: Path) -> int:
    """A file's size is known only once it is written, so this errs low."""
    if target.suffix.lower() == file.path.suffix.lower():
        return file.path.stat().st_size if file.path.exists() else 0
    return file.count * (2 if target.suffix.lower() == ".laz" else 12 + len(file.fields))
