"""Classifying one cloud of any size: read it into tiles, run them, and put the answers in order."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from pointmill.cloud import NOISE_CODES
from pointmill.errors import PointmillError
from pointmill.formats.protocol import Update, Writer
from pointmill.formats.source import Hints, Source
from pointmill.geometry.squares import Square
from pointmill.metrics.confusion import count_pairs
from pointmill.runtime.bundle import Arrays, Bundle
from pointmill.runtime.model import Model
from pointmill.storage import Spill, require_scratch
from pointmill.tasks.segmentation.fields import FieldLayout
from pointmill.tasks.segmentation.inputs import OUTPUT, check_graph, network_inputs
from pointmill.tasks.segmentation.spec import SegmentationSpec
from pointmill.tasks.segmentation.survey import Chunk, Loan, Survey, fields_to_read
from pointmill.threads import allowed_cores, map_ahead

Advance = Callable[[float], None]

CONFIDENCE = "class_confidence"

_READING_SHARE = 0.3  # of the time on a cloud, for the progress bar
_TILE_POINTS, _MOST_HALVINGS = 250_000, 2


@dataclass(frozen=True)
class Options:
    """All that a classifier is made from but its model, small enough to send to a worker."""

    engine: str = "auto"
    device: str | None = None
    threads: int | None = None
    tile_size: float | None = None
    keep: tuple[int, ...] = NOISE_CODES
    hints: Hints = field(default_factory=Hints)
    confidence: bool = False


@dataclass(frozen=True)
class Answer:
    """For one chunk of the source, in its order."""

    before: np.ndarray  # the codes that the points came with
    codes: np.ndarray
    classified: np.ndarray  # indices of the points that went through the network
    scores: np.ndarray | None  # one row for each of `classified`

    def update(self, confidence: bool) -> Update:
        """The confidence is the probability of the class written, and 0 for a point left alone."""
        if not confidence or self.scores is None:
            return {"classification": self.codes}
        best = np.zeros(len(self.codes), np.float32)
        best[self.classified] = self.scores.max(axis=1)
        return {"classification": self.codes, CONFIDENCE: best}

    def count_changes(self) -> np.ndarray:
        return count_pairs(self.before[self.classified], self.codes[self.classified])


@dataclass(frozen=True)
class Classification:
    answers: Iterator[Answer]  # each comes as soon as its tiles are done
    write: Writer
    filled_fields: set[str]


def gather_scores(answers: Iterable[Answer], points: int, classes: int) -> np.ndarray:
    """Rows are 0 for the points that were left alone."""
    scores, start = np.zeros((points, classes), np.float32), 0
    for answer in answers:
        scores[start + answer.classified.astype(np.intp)] = answer.scores
        start += len(answer.codes)
    return scores


class Labeller:
    """Its threads each take whole tiles, geometry and network alike, so none waits for another."""

    def __init__(
        self, spec: SegmentationSpec, run: Callable[[Arrays], Arrays], options: Options
    ) -> None:
        if options.threads is not None and options.threads < 1:
            raise PointmillError(f"Cannot run on {options.threads} threads. Give 1 or more.")
        self.options, self.threads = options, options.threads or allowed_cores()
        self.spec, self._run = spec, run
        self.layout = FieldLayout(self.spec.fields)
        self.tile_size = self.spec.tile_size(options.tile_size)
        self.pool = ThreadPoolExecutor(self.threads, "pointmill-tile")

    def check(self, source: Source, target: Path | None = None) -> None:
        """Refuse what the header shows to be hopeless. A file with no extent in it is measured."""
        self.layout.require(self.layout.available(source.fields), source.name)
        if target is not None:
            source.check_output(target, self.spec.scheme.written.tolist())
        source.claimed_bounds  # noqa: B018

    @contextmanager
    def classify(
        self, source: Source, loans: Iterable[Loan], advance: Advance, *, scores: bool = False
    ) -> Iterator[Classification]:
        """`advance` hears of `source.count` points in all, and may raise to stop the work."""
        scores |= self.options.confidence
        survey = Survey(self.spec, self._tile_size_for(source), self.spec.margin)
        results = Spill(np.float32, len(self.spec.classes)) if scores else Spill(np.uint8)
        size = survey.scratch_bytes(source.count) + source.reader.scratch_bytes()
        require_scratch(size + source.count * results.row_bytes, f"Classifying {source.name}")
        with closing(survey), closing(results):
            reading = source.reading(fields_to_read(self.spec), self.threads)
            for points in survey.load(reading.chunks, self.options.keep, self.pool, self.threads):
                advance(points * _READING_SHARE)
            survey.require_fields(source.name)
            for loan in loans:
                survey.borrow(loan)
            advance((source.count - len(survey.positions)) * (1 - _READING_SHARE))

            work = partial(self._classify_tile, survey, results, scores, advance)
            ahead = 4 * self.threads - 3  # with one thread, no tile runs beside the writer
            with closing(map_ahead(self.pool, work, survey.tiles(), ahead)) as done:
                answers = self._in_order(survey, results, done)
                yield Classification(answers, reading.write, survey.filled_fields)

    def scores(self, source: Source) -> np.ndarray:
        """For a cloud with no neighbours."""
        with self.classify(source, (), lambda _: None, scores=True) as classification:
            return gather_scores(classification.answers, source.count, len(self.spec.classes))

    def _tile_size_for(self, source: Source) -> float:
        """Smaller for a dense cloud. Never larger for a sparse one, which strays can imitate."""
        size = self.tile_size
        if self.options.tile_size is None:
            (left, front, _), (right, back, _) = source.claimed_bounds.tolist()
            width, depth = right - left, back - front
            for _ in range(_MOST_HALVINGS):
                if source.count * size**2 > _TILE_POINTS * max(width, size) * max(depth, size):
                    size = self.spec.tile_size(size / 2)
        return size

    def _classify_tile(
        self, survey: Survey, results: Spill, scores: bool, advance: Advance, tile: Square
    ) -> None:
        runs, parts = survey.store.cores.runs[tile], survey.parts(tile)
        rows = results.empty(runs[:, 1].sum())
        for part in range(parts):
            patch, _ = survey.patch(tile, part, parts)
            logits = self._run(network_inputs(patch, self.spec))[OUTPUT]
            rows[part::parts] = _softmax(logits) if scores else logits.argmax(axis=1)
            advance(patch.core * (1 - _READING_SHARE))
        results.scatter(runs, rows)

    def _in_order(self, survey: Survey, results: Spill, done: Iterator[None]) -> Iterator[Answer]:
        """Tiles run in order of their first point, so early chunks are complete early."""
        first_slots = [runs[0, 0] for runs in survey.store.cores.runs.values()]
        finished = 0
        for chunk in survey.chunks:
            needed = int(np.searchsorted(first_slots, chunk.first_slot + chunk.slots))
            for _ in range(finished, needed):
                next(done)
            finished = needed
            yield self._answer(survey, results, chunk)

    def _answer(self, survey: Survey, results: Spill, chunk: Chunk) -> Answer:
        before = survey.codes.read(chunk.first_point, chunk.points)
        positions = survey.positions.read(chunk.first_slot, chunk.slots)
        rows = results.read(chunk.first_slot, chunk.slots)
        codes = before.copy()
        codes[positions] = self.spec.scheme.written[rows.argmax(axis=1) if rows.ndim > 1 else rows]
        return Answer(before, codes, positions, rows if rows.ndim > 1 else None)


class Classifier(Labeller):
    """A bundle, on the engine and device that the options name."""

    def __init__(self, model: Path, options: Options) -> None:
        self.bundle = Bundle.open(model)
        check_graph(self.bundle, spec := SegmentationSpec.of(self.bundle))
        self.model = Model(self.bundle, options.engine, options.device, threads=1)
        super().__init__(spec, self.model.run, options)


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
