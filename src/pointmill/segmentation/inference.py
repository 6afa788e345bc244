"""Classifying one cloud of any size: read it into tiles, run them, and put the answers in order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pointmill.cloud import CONFIDENCE, HEIGHT, NOISE_CODES
from pointmill.errors import FormatError, PointmillError
from pointmill.formats.protocol import Update, Writer
from pointmill.formats.source import Hints, Source
from pointmill.geometry.squares import Square
from pointmill.outputs import Output
from pointmill.progress import log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.runner import Runner
from pointmill.runtime.tensors import Arrays, size_of
from pointmill.segmentation import heights
from pointmill.segmentation.assumptions import unfamiliar, vetted
from pointmill.segmentation.confusion import count_pairs
from pointmill.segmentation.features import OUTPUT, check_graph, feature_widths, network_inputs
from pointmill.segmentation.fields import FieldLayout
from pointmill.segmentation.keeping import Keep, KeptCodes, close_ground
from pointmill.segmentation.spec import SegmentationSpec, spec_for
from pointmill.segmentation.terrain_error import TerrainComparison, TerrainError
from pointmill.segmentation.tiling import Chunk, Halo, TiledCloud, fields_to_read
from pointmill.spill import Spill, require_scratch
from pointmill.threads import map_ahead, thread_count

Advance = Callable[[float], None]


_READING_SHARE = 0.3  # of the time on a cloud, for the progress bar
_CERTAIN = 1e4  # a logit
_TILE_POINTS, _MOST_HALVINGS = 250_000, 2


@dataclass(frozen=True)
class Options:
    """All that a classifier is made from but its model, small enough to send to a worker."""

    engine: str = "auto"
    device: str | None = None
    threads: int | None = None
    tile_size: float | None = None
    keep: Keep = field(default_factory=Keep)
    hints: Hints = field(default_factory=Hints)
    confidence: bool = False
    height: bool = False
    vegetation_limits: tuple[float, float] | None = None
    reference_ground: tuple[int, ...] = ()  # the input's codes for ground, to compare terrain with


@dataclass(frozen=True)
class AddedFields:
    """The names under which one file gets each of these. There may be none."""

    confidence: list[str]
    height: list[str]

    def __bool__(self) -> bool:
        return bool(self.confidence or self.height)


@dataclass(frozen=True)
class ChunkPrediction:
    """For one chunk of the source, in its order."""

    before: np.ndarray  # the codes that the points came with
    codes: np.ndarray
    classified: np.ndarray  # indices of the points that were given a class
    scores: np.ndarray | None  # one row for each of `classified`
    added: Update  # the fields that the options ask for

    def update(self) -> Update:
        return {"classification": self.codes, **self.added}

    def count_changes(self) -> np.ndarray:
        return count_pairs(self.before[self.classified], self.codes[self.classified])


@dataclass(frozen=True)
class Classification:
    answers: Iterator[ChunkPrediction]  # each comes as soon as its tiles are done
    write: Writer
    terrain_error: Callable[[], TerrainError | None]  # once the answers have run out


def gather_scores(answers: Iterable[ChunkPrediction], points: int, classes: int) -> np.ndarray:
    """Rows are 0 for the points that were left alone."""
    scores, start = np.zeros((points, classes), np.float32), 0
    for answer in answers:
        scores[start + answer.classified.astype(np.intp)] = answer.scores
        start += len(answer.codes)
    return scores


class TiledInference:
    """Its threads each take whole tiles, geometry and network alike, so none waits for another."""

    def __init__(
        self, spec: SegmentationSpec, run: Callable[[Arrays], Arrays], options: Options
    ) -> None:
        self.options, self.threads = options, thread_count(options.threads)
        self.spec, self._run = spec, run
        self.layout = FieldLayout(self.spec.fields)
        self.kept = KeptCodes.of(options.keep, spec.scheme)
        spec.tile_size(options.tile_size)  # refuses one that does not suit
        if options.height or options.vegetation_limits:
            heights.require_classes(spec.scheme, bool(options.vegetation_limits))
        self.pool = ThreadPoolExecutor(self.threads, "pointmill-tile")

    def check(self, source: Source, target: Output | None = None) -> None:
        """Refuse what the header shows to be hopeless. A file with no extent in it is measured."""
        self.layout.require(self.layout.available(source.fields), source.name)
        source.require_known_units()
        source.claimed_bounds  # noqa: B018 (raises if the file cannot be measured)
        if target is not None:
            source.check_output(target, self.spec.scheme.written.tolist())

    def added_fields(self, source: Source) -> AddedFields:
        """Those that the options ask for, and those of an earlier result, which would be stale."""

        def names(ours: str, asked: bool) -> list[str]:
            if asked:
                return source.fields_named(ours) or [ours]
            return [name for name in source.fields if name == ours]

        height = names(HEIGHT, self.options.height) if self.spec.scheme.ground is not None else []
        return AddedFields(names(CONFIDENCE, self.options.confidence), height)

    @contextmanager
    def classify(
        self,
        source: Source,
        loans: Iterable[Halo],
        advance: Advance,
        *,
        lines: Sequence[Source] = (),
        scores: bool = False,
    ) -> Iterator[Classification]:
        """`advance` hears of `source.count` points in all, and may raise to stop the work.

        `loans` come from adjacent files, and `lines` are the flight lines that overlap this one.
        """
        fields, hidden = fields_to_read(self.spec), self.kept.hidden
        reading = source.reading(fields, self.threads)
        chunks = vetted(reading.chunks, source, self.spec)
        added = self.added_fields(source)
        scores |= bool(added.confidence)
        spec = spec_for(source, self.spec, self.threads, lines)
        survey = TiledCloud(spec, self._tile_size_for(source, spec), spec.margin)
        results = Spill(np.float32, len(self.spec.classes)) if scores else Spill(np.uint8)
        size = survey.scratch_bytes(source.count) + source.reader.scratch_bytes()
        require_scratch(size + source.count * results.row_bytes, f"Classifying {source.name}")
        with closing(survey), closing(results):
            for points in survey.load(chunks, hidden, self.pool, self.threads):
                advance(points * _READING_SHARE)
            survey.require_fields(source.name)
            for line in lines:
                with suppress(FormatError):  # reported when that file's own turn comes
                    theirs, box = line.chunks(fields, self.threads), source.claimed_bounds[:, :2]
                    for _ in survey.borrow_overlap(theirs, hidden, box):
                        advance(0)
            self._warn_of_input(source, survey)
            for loan in loans:
                survey.borrow(loan)
            advance((source.count - len(survey.positions)) * (1 - _READING_SHARE))

            work = partial(self._classify_tile, survey, results, scores, advance)
            ahead = 4 * self.threads - 3  # with one thread, no tile runs beside the writer
            with closing(map_ahead(self.pool, work, survey.tiles(), ahead)) as done:
                yield Classification(
                    self._in_order(source, added, survey, results, done, advance),
                    reading.write,
                    partial(self._terrain_error, survey, results),
                )

    def _warn_of_input(self, source: Source, survey: TiledCloud) -> None:
        if len(survey.positions):
            self.layout.warn_of_missing(survey.filled_fields, source.name)
        if oddity := unfamiliar(survey):
            log.warning("%s %s. Check the result, or fine-tune with --init.", source.name, oddity)

    def scores(self, source: Source) -> np.ndarray:
        """For a cloud with no neighbours."""
        with self.classify(source, (), lambda _: None, scores=True) as classification:
            return gather_scores(classification.answers, source.count, len(self.spec.classes))

    def _tile_size_for(self, source: Source, spec: SegmentationSpec) -> float:
        """Smaller for a dense cloud. Never larger for a sparse one, which strays can imitate."""
        if self.options.tile_size is not None:
            return spec.tile_size(max(self.options.tile_size, 8 * spec.voxel_size))
        (left, front, _), (right, back, _) = source.claimed_bounds.tolist()
        size = spec.tile_size()
        width = right - left
        depth = back - front
        for _ in range(_MOST_HALVINGS):
            if source.count * size**2 > _TILE_POINTS * max(width, size) * max(depth, size):
                size = spec.tile_size(size / 2)
        return size

    def _classify_tile(
        self, survey: TiledCloud, results: Spill, scores: bool, advance: Advance, tile: Square
    ) -> None:
        runs, parts = survey.store.cores.runs[tile], survey.parts(tile)
        rows = results.empty(runs[:, 1].sum())
        for part in range(parts):
            patch, origin = survey.patch(tile, part, parts)
            logits = self._run(network_inputs(patch, survey.spec))[OUTPUT]
            if (noise := self.spec.scheme.low_noise) is not None:
                logits[survey.clumped(patch, origin), noise] = _CERTAIN
            if survey.code_counts[list(self.kept.closed_ground)].any():
                close_ground(logits, self.spec.scheme)
            rows[part::parts] = _softmax(logits) if scores else logits.argmax(axis=1)
            advance(patch.core * (1 - _READING_SHARE))
        results.scatter(runs, rows)

    def _in_order(
        self,
        source: Source,
        added: AddedFields,
        survey: TiledCloud,
        results: Spill,
        done: Iterator[None],
        advance: Advance,
    ) -> Iterator[ChunkPrediction]:
        """Tiles run in order of their first point, so early chunks are complete early.

        Heights must wait for all of the ground.
        """
        first_slots = [runs[0, 0] for runs in survey.store.cores.runs.values()]
        finished = 0
        with closing(Spill(np.float32)) as above:
            if added.height or self.options.vegetation_limits:
                finished, tick = len(list(done)), partial(advance, 0)
                heights.measure_heights(survey, results, self.kept, above, self.pool, tick)
            for chunk in survey.chunks:
                needed = int(np.searchsorted(first_slots, chunk.first_slot + chunk.slots))
                for _ in range(finished, needed):
                    next(done)
                finished = max(finished, needed)
                yield self._answer(source, added, survey, results, above, chunk)

    def _answer(
        self,
        source: Source,
        added: AddedFields,
        survey: TiledCloud,
        results: Spill,
        above: Spill,
        chunk: Chunk,
    ) -> ChunkPrediction:
        scheme, slots = self.spec.scheme, (chunk.first_slot, chunk.slots)
        before = survey.codes.read(chunk.first_point, chunk.points)
        seen, rows = survey.positions.read(*slots), results.read(*slots)
        stays = self.kept.stays[before[seen]]
        free = np.flatnonzero(~stays) if stays.any() else slice(None)
        positions, rows = seen[free], rows[free]

        def everywhere(places: np.ndarray, values: np.ndarray, rest: float) -> np.ndarray:
            field = np.full(chunk.points, rest, np.float32)
            field[places] = values
            return field

        written, (low_noise, high_noise) = scheme.written, NOISE_CODES
        if scheme.follows_las and not source.reader.has_high_noise:
            written[written == high_noise] = low_noise
        found, fields = written[heights.class_indices(rows)], {}
        if limits := self.options.vegetation_limits:
            found = heights.split_vegetation(found, above.read(*slots)[free], limits)
        for name in added.confidence:
            fields[name] = everywhere(positions, rows.max(axis=1, initial=0), 0)
        for name in added.height:
            unit = source.units.vertical.metres
            fields[name] = everywhere(seen, above.read(*slots) / unit, np.nan)
        codes = before.copy()
        codes[positions] = found
        return ChunkPrediction(before, codes, positions, rows if rows.ndim > 1 else None, fields)

    def _terrain_error(self, survey: TiledCloud, results: Spill) -> TerrainError | None:
        if not self.options.reference_ground or (ground := self.spec.scheme.ground) is None:
            return None
        cores = survey.store.cores
        with closing(TerrainComparison(self.options.reference_ground, [ground])) as terrains:
            for runs in cores.pieces():
                found = heights.class_indices(results.gather(runs))
                terrains.add(cores.xyz.gather(runs), cores.values.gather(runs)[:, -1], found)
            return terrains.error(self.pool)


class Classifier(TiledInference):
    """A bundle, on the engine and device that the options name."""

    def __init__(self, artifact: Artifact, options: Options) -> None:
        self.bundle = artifact.require_bundle()
        check_graph(self.bundle, spec := SegmentationSpec.of(self.bundle))
        setup = Setup(Device.parse(options.device), 1, callers=thread_count(options.threads))
        self.model = Runner(artifact, options.engine, setup)
        super().__init__(spec, self.model.run, options)

    def expect(self, points: int) -> None:
        """Counts only their own features, since the voxels that they fill are not yet known."""
        self.model.expect(points * feature_widths(self.spec)[0] * np.dtype(np.float32).itemsize)

    def sample(self, source: Source) -> Arrays:
        """The network's inputs for the largest of a cloud's first tiles."""
        largest: list[Arrays] = [{}]

        def note(inputs: Arrays) -> Arrays:
            largest[0] = max(largest[0], inputs, key=size_of)
            return {OUTPUT: np.zeros((len(inputs["points"]), len(self.spec.classes)))}

        self.check(source)
        with TiledInference(self.spec, note, self.options).classify(
            source, (), lambda _: None
        ) as run:
            next(run.answers, None)
        if not largest[0]:
            raise PointmillError(f"{source.name}: it has no points to classify. Give another file.")
        return largest[0]


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
