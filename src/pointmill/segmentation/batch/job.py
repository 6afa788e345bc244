"""One file of a batch, on whichever machine runs it, and the report that comes back."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pointmill.cloud import NOISE_CODES
from pointmill.collection.cache import Cache
from pointmill.collection.executor import Advance, Task, Worker
from pointmill.collection.neighbours import BatchFile
from pointmill.collection.report import Outcome
from pointmill.collection.summary import Content, Summary, summarising
from pointmill.config.classes import WATER
from pointmill.formats import open_cloud
from pointmill.formats.protocol import Update
from pointmill.outputs import Output
from pointmill.progress import collecting_warnings
from pointmill.segmentation.classification import Classification, run_and_write
from pointmill.segmentation.inference import TiledInference
from pointmill.segmentation.metrics import TerrainError
from pointmill.segmentation.panoptic import OverlapCounter, Overlaps, instance_numbers
from pointmill.segmentation.point_fields import FileFields
from pointmill.segmentation.postprocessing import ChunkPrediction
from pointmill.segmentation.saved_labels import SavedLabels
from pointmill.segmentation.tiling import Halo

if TYPE_CHECKING:
    from pointmill.collection.water.bodies import Water


@dataclass(frozen=True)
class FileReport(Outcome):
    """The outcome of one file, with counts of how its codes changed."""

    points: int = 0
    changes: list[list[int]] = field(default_factory=list)  # code before, code after, points
    kept: list[list[int]] = field(default_factory=list)  # code, points
    terrain: TerrainError | None = None
    overlaps: Overlaps = field(default_factory=list)  # of instances, if they are scored
    hits: list[list[int]] = field(default_factory=list)  # a correction's index, and its two counts
    corrected: int = 0  # points
    plan: list[list[float]] = field(default_factory=list)  # its true bounds, as they are stored
    summary: Summary | None = field(default=None, repr=False, compare=False)

    @property
    def pairs(self) -> np.ndarray:
        """256 x 256 counts of the classified points, by code before and after."""
        return pool_pairs([self])


def list_changes(pairs: np.ndarray) -> list[list[int]]:
    """The nonzero cells of 256 x 256 counts, as rows of code before, code after and points."""
    return np.column_stack([*np.nonzero(pairs), pairs[pairs > 0]]).tolist()


def pool_pairs(reports: Iterable[FileReport]) -> np.ndarray:
    """The 256 x 256 counts by code before and after, summed over the files."""
    pairs = np.zeros((256, 256), np.int64)
    for report in reports:
        for before, after, points in report.changes:
            pairs[before, after] += points
    return pairs


@dataclass(frozen=True)
class Job:
    """One file to classify, with all that it takes from others. Calling it does the work."""

    classifier: TiledInference
    input: BatchFile
    halos: Iterable[Halo] = ()
    labels: SavedLabels | None = None
    fields: FileFields | None = None
    layers: FileFields | None = None
    heights: bool = False  # whether they are wanted, beside what the options ask for
    target: Output | None = None  # None to score without saving
    summary: tuple[Content, Cache] | None = None  # of the result, for the second phase
    said: Sequence[str] = ()  # the warnings of an earlier pass over the file
    summary_key: str = ""  # if it is not to be named after the file that it is of
    flood: "Water | None" = None  # whose surface makes water of the points on it
    on_update: Callable[[Update], None] | None = None  # hears of each chunk's new fields

    def classify(
        self, advance: Advance, scores: bool = False, said: set[str] | None = None
    ) -> AbstractContextManager[Classification]:
        fields = self.summary[0].pulse_fields(self.input.file) if self.summary else []
        return self.classifier.classify(
            self.input.file,
            self.halos,
            advance,
            lines=self.input.lines,
            scores=scores,
            heights=self.heights,
            said={*self.said} if said is None or self.said else said,
            labels=self.labels,
            fields=self.fields,
            layers=self.layers,
            point_fields=fields if self.summary or self.flood else None,
        )

    def task(self, subject: Path) -> Task[FileReport]:
        file = self.input.file
        return Task(subject, self, file.count, file.reader.fetches())

    def __call__(self, worker: Worker) -> FileReport:
        file, options, started = self.input.file, self.classifier.options, time.monotonic()
        pairs, before = np.zeros((256, 256), np.int64), np.zeros(256, np.int64)
        hits = np.zeros((len(options.fixes.polygons) if options.fixes else 0, 2), np.int64)
        names, overlaps = self.classifier.added_fields(file).instance, OverlapCounter()
        numbered = options.scores_instances and file.instance_field
        references = file.stored_chunks([numbered], 1) if numbered else None
        corrected, writer = [], None

        def count(prediction: ChunkPrediction) -> None:
            if self.flood:
                _make_water(prediction, self.flood)
            if self.on_update:
                self.on_update(prediction.update())
            if references and names[0] in prediction.added:
                true = instance_numbers(next(references), file.instance_field)
                columns = prediction.before, true, prediction.codes, prediction.added[names[0]]
                overlaps.add(*(column[prediction.classified] for column in columns))
            pairs[:] += prediction.count_changes()
            hits[:] += prediction.hits
            corrected.append(len(prediction.fixed))
            before[:] += np.bincount(prediction.before, minlength=256)
            if writer and self.summary and prediction.points is not None:
                is_guess = bool(self.summary[0].guessed)
                cloud = prediction.as_cloud(prediction.before if is_guess else prediction.codes)
                writer.add(cloud, prediction.codes if is_guess else None)
            worker.advance(0)

        with collecting_warnings(this_thread_only=True) as warnings, ExitStack() as stack:
            if self.summary:
                content, cache = self.summary
                writer = stack.enter_context(summarising(content, file, cache))
            done = run_and_write(file, self.classify(worker.advance), self.target, count)
            path, summary = self.target.path if self.target else None, None
            if writer:
                result = open_cloud(path, file.hints.for_results()) if path else file
                summary = writer.finish(self.summary_key or content.key(result))
        left = before - pairs.sum(axis=1)
        return FileReport(
            file.path,
            path,
            "done",
            time.monotonic() - started,
            points=file.count,
            changes=list_changes(pairs),
            kept=[[int(code), int(left[code])] for code in np.flatnonzero(left)],
            terrain=done.terrain,
            overlaps=overlaps.rows(),
            hits=[[int(index), *hits[index].tolist()] for index in np.flatnonzero(hits[:, 0])],
            corrected=sum(corrected),
            plan=done.plan,
            summary=summary,
            warnings=[*self.said, *warnings],
        )


def _make_water(prediction: ChunkPrediction, water: "Water") -> None:
    """Recode the points on the water's surface in place, but for noise and corrected ones."""
    assert prediction.points is not None
    free = prediction.classified[: len(prediction.classified) - len(prediction.fixed)]
    free = free[~np.isin(prediction.codes[free], (WATER, *NOISE_CODES))]
    prediction.codes[free[water.floats(prediction.points.xyz[free])]] = WATER
