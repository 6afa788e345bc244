"""The predictor for segmentation, and its results."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pointmill.cloud import PointCloud, concatenate_clouds, finite_points, subsample
from pointmill.collection.cutting.styles import CodeMap, Style
from pointmill.collection.report import Outcome
from pointmill.collection.scope import AreaOption, GridOption, Scope
from pointmill.collection.targets import OutputGuard, PathLike, names_folder
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.finding import find_clouds
from pointmill.formats.memory import MemoryReader
from pointmill.formats.objects import cloud_of
from pointmill.formats.source import ReadOptions, Source, log_assumptions
from pointmill.outputs import Output
from pointmill.predict.bags import BagInputs, BagJob, save_bags, scan_origin
from pointmill.predict.predictor import Predictor, is_stream
from pointmill.predict.saving import InputOrigin, Saveable
from pointmill.progress import meter
from pointmill.runtime.tensors import Arrays
from pointmill.segmentation.bags import MCAP, SCAN_FORMAT, classify_bag, scans_to_classify
from pointmill.segmentation.batch.command import run_batch
from pointmill.segmentation.batch.job import FileReport
from pointmill.segmentation.batch.jobs import Jobs
from pointmill.segmentation.batch.report import BatchReport
from pointmill.segmentation.batch.run import as_report
from pointmill.segmentation.classification import Classification, run_and_write
from pointmill.segmentation.classifier import Classifier
from pointmill.segmentation.correcting import codes_fit
from pointmill.segmentation.heights import require_classes
from pointmill.segmentation.options import Options
from pointmill.segmentation.postprocessing import ChunkPrediction, gather_scores, with_field
from pointmill.segmentation.provenance import Provenance
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.spill import Spill

if TYPE_CHECKING:
    from PIL.Image import Image

    from pointmill.formats.drives.ros.recording import BagDrive

_POINTS_DRAWN = 2_000_000


class Result(Saveable):
    """The classes of one cloud's points, which are predicted when they are first used.

    `path` is the input file, or None for a cloud in memory. `classes` names the scores.
    """

    def __init__(
        self,
        classifier: Classifier,
        source: Source,
        origin: InputOrigin,
        jobs: Jobs,
        said: set[str],
        on_hits: Callable[[np.ndarray | int], None],
    ) -> None:
        super().__init__(origin)
        self.classes: Sequence[str] = classifier.spec.scheme.names
        self._classifier, self._source, self._jobs = classifier, source, jobs
        self._labels: Spill | None = None
        self._provenance = Provenance()  # of those labels
        self._said, self._on_hits = said, on_hits

    def __repr__(self) -> str:
        return f"Result({self._source.name}, {self._source.count:,} points)"

    @cached_property
    def labels(self) -> np.ndarray:
        """N uint8 class codes in input order. Kept points have their own; NaN points have 0."""
        return self._spilled_labels().read(0, self._source.count)

    @cached_property
    def scores(self) -> np.ndarray:
        """N x classes float32 probabilities. Rows are 0 for kept and NaN points."""
        with self._classify(scores=True) as classification:
            return gather_scores(classification.predictions, self._source.count, len(self.classes))

    @cached_property
    def heights(self) -> np.ndarray:
        """N float32 heights above the ground, in the cloud's vertical unit, or NaN."""
        require_classes(self._classifier.spec.scheme, split=False)
        return self._field(self._classifier.added_fields(self._source, True).height[0], True)

    @cached_property
    def instances(self) -> np.ndarray:
        """N uint32 numbers, one for each object of the predictor's `instances`, and 0 elsewhere."""
        if not (names := self._classifier.added_fields(self._source).instance):
            raise PointmillError(
                "Name the classes first, as in Predictor(..., instances='building')."
            )
        return self._field(names[0], False)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the input with its new classes, in bounded memory, and return the file written.

        The suffix chooses the format. In a folder it has the input's name, if that format will do.
        Without `overwrite`, only an untouched result of ours is replaced.
        """
        target = Path(path)
        if names_folder(path):
            if self.path is None:
                raise PointmillError(f"{path}: this cloud has no name. Give one that ends in .laz.")
            named = Path(f"{self._origin.stem}.{SCAN_FORMAT}") if self.scan else self.path
            target /= self._classifier.options.result_name(named)
        output = self._origin.claim(target, overwrite, Path(path) if names_folder(path) else None)
        if output.suffix != ".csv" or names_folder(path):  # a table is asked for by its name
            output = self._classifier.options.formatted(output)
        self._classifier.check(self._source, output)
        reuse = self._labels is not None and not self._classifier.added_fields(self._source)
        reuse = reuse and codes_fit(self._classifier.options.fixes, self._source)
        run_and_write(self._source, self._replay() if reuse else self._classify(), output)
        return target

    def to_dict(self) -> dict[str, Any]:
        """A summary: the labels themselves belong in a cloud or a table."""
        codes = sum(np.bincount(part, minlength=256) for part in np.array_split(self.labels, 100))
        totals = self._classifier.spec.scheme.totals(np.asarray(codes)).tolist()
        counts = dict(zip(self.classes, totals, strict=True))
        return {"input_path": self.input_path, "points": self._source.count, "class_counts": counts}

    def _picture(self) -> "Image":
        """A view from above, of a sample of the points if they are many."""
        source = self._source
        labels = self._spilled_labels()
        scheme = self._classifier.spec.scheme
        chunks = with_field(source.chunks([], self._classifier.threads), "classification", labels)
        cloud = concatenate_clouds(subsample(chunks, _POINTS_DRAWN / max(source.count, 1)))
        if not len(cloud := cloud[finite_points(cloud.xyz)]):
            raise PointmillError(f"{self._origin}: it has no points to draw.")
        names = dict(zip(scheme.written.tolist(), scheme.names, strict=True))
        from pointmill.visualization.top_view import top_view  # slow to import, and seldom needed

        return top_view(cloud.xyz, cloud.fields["classification"], names)

    def _field(self, name: str, heights: bool) -> np.ndarray:
        with self._classify(heights=heights) as classification:
            return np.concatenate([chunk.added[name] for chunk in classification.predictions])

    def _spilled_labels(self) -> Spill:
        if self._labels is None:
            run_and_write(self._source, self._classify(), None)
        assert self._labels is not None
        return self._labels

    def _write_csv(self, output: Output) -> None:
        self.save(output.path, overwrite=output.overwrite)

    @contextmanager
    def _replay(self) -> Iterator[Classification]:
        """A classification that gives the labels already known, without running the network."""
        reading = self._source.reading([], self._classifier.threads)
        counts = [len(chunk) for chunk in reading.chunks]
        chunks = map(self._spilled_labels().read, np.cumsum(counts) - counts, counts)
        unchanged = (ChunkPrediction(codes, codes, np.empty(0, int), None, {}) for codes in chunks)
        yield Classification(unchanged, reading.write, lambda: None, self._provenance, [])

    @contextmanager
    def _classify(self, scores: bool = False, heights: bool = False) -> Iterator[Classification]:
        """Classify the cloud, and keep its labels so that no later use needs the network."""
        source = self._source
        labels = Spill(np.uint8)
        hits: np.ndarray | int = 0

        def recording(predictions: Iterator[ChunkPrediction]) -> Iterator[ChunkPrediction]:
            nonlocal hits
            for prediction in predictions:
                labels.append(prediction.codes)
                hits = hits + prediction.hits
                yield prediction

        with (
            meter("Classifying", source.count, "points") as bar,
            self._jobs.job(source.path, bar.advance, heights).classify(
                bar.advance, scores, self._said
            ) as classification,
        ):
            yield replace(classification, predictions=recording(classification.predictions))
        if self._labels is None:
            self._on_hits(hits)
        self._labels, self._provenance = labels, classification.provenance


Input = PathLike | PointCloud | np.ndarray


class SegmentationPredictor(Predictor):
    """Gives each point of a cloud a class.

    Each thread takes one tile of a cloud at a time, so the batch size has no effect.
    """

    _HELD = ("model", "_classifier")

    def load(
        self,
        tile_size: float | None = None,
        keep: str | Iterable[int] | None = None,
        units: str | None = None,
        columns: str | Sequence[str] | None = None,
        confidence: bool = False,
        height: bool = False,
        split_vegetation: bool | str | Sequence[float] = False,
        up: str | None = None,
        crs: object = None,
        instances: str | Iterable[str | int] | None = None,
        format: str | None = None,
        fixes: PathLike | None = None,
        water: PathLike | None = None,
        normalize: bool = False,
        topic: str | None = None,
    ) -> None:
        """Open the model with the options for its inputs and outputs.

        `tile_size`, in metres, defaults to what suits the model. Withheld points, noise and
        codes that the model cannot write are left as they are. `keep` adds codes to those, and
        `"none"` leaves only the withheld.

        `units` and `up` overrule what the inputs say of theirs. `crs` and `columns` are for files
        that do not say. With `confidence`, saved files also get the probability of each point's
        class, and with `height` its height above the ground. `split_vegetation` writes codes 3, 4
        and 5; it is True, or the tops of the lower two layers in metres.

        `instances` names the classes whose objects each get a number. `format`, such as `copc` or
        `las`, is that of saved files. `fixes` is a file of corrections, which overrule the model.
        `water` is a file of polygons for the terrain under heights, or `"none"` to flatten none.
        With `normalize`, z is the height in saved files, and the field `elevation` has the old one.
        `topic` is that of the points in ROS bags.
        """
        options = Options.of(
            SegmentationSpec.of(self._artifact.require_bundle()).scheme,
            ReadOptions.of(units, columns, up=up, crs=crs),
            keep=keep,
            confidence=confidence,
            height=height,
            split_vegetation=split_vegetation,
            instances=instances,
            format=format,
            fixes=fixes,
            water=water,
            normalize=normalize,
        )
        device, threads = str(self._setup.device), self._threads
        options = replace(
            options, engine=self._engine, device=device, threads=threads, tile_size=tile_size
        )
        self._classifier, self._topic = Classifier(self._artifact, options), topic
        self.model, self.classes = self._classifier.model, self._classifier.spec.scheme.as_dict()

    def results(
        self, inputs: Input | Iterable[Input], batch_size: int, topic: str | None = None
    ) -> Iterator[Result]:
        """Give a result for each input. Inputs are checked now, and classified when one is used.

        An input is a file, a folder, a glob, a `PointCloud`, laspy's `LasData`, a structured array,
        or a plain array of x, y and z in metres, then intensity or a colour.
        Adjacent files of a list are context for each other. An iterator is taken one input at a
        time, as its results are asked for. So is a ROS bag, which gives a result for each scan.
        """
        call = _Call(self._classifier)

        def of_clouds(clouds: Iterable[object]) -> Iterator[Result]:
            if is_stream(clouds):
                return (result for given in clouds for result in call.results([given]))
            return call.results(clouds)

        return self._inputs(_listed(inputs), topic).results(of_clouds, call.bag_results)

    def warmup(self) -> None:
        self._classifier.warm_up()

    def close(self) -> None:
        if not self._closed:
            self._classifier.end_threads()
        super().close()

    def predict_files(
        self,
        inputs: PathLike | Iterable[PathLike],
        out: PathLike,
        *,
        scheduler: str | None = None,
        suffix: str | None = None,
        overwrite: bool = False,
        area: AreaOption = None,
        grid: GridOption = None,
        to_crs: object = None,
        las_version: str | float | None = None,
        map_codes: CodeMap = None,
        topic: str | None = None,
    ) -> BatchReport:
        """Classify files into `out`. In a folder, outputs that are up to date are skipped.

        `scheduler` is a Dask address, or `local`. Without `overwrite`, a file fails if its output
        is there and is not an untouched one of ours. Inputs may be addresses. In a folder, a ROS
        bag becomes a cloud for each scan, or one file with the `suffix` `mcap`. `topic` is that of
        its points. The other keywords are those of `pointmill.convert`.
        """
        classifier, scope = self._classifier, Scope.of(area, grid, to_crs)
        style = Style.of(classifier.options.format, las_version, map_codes)

        def of_clouds(given: list[PathLike]) -> BatchReport:
            if suffix:
                raise PointmillError("A cloud keeps its format in a folder. Leave out --suffix.")
            return run_batch(classifier, given, out, scheduler, overwrite, scope, style)

        def of_bag(job: BagJob) -> FileReport:
            return classify_bag(classifier, job, suffix and f".{suffix.lstrip('.').lower()}")

        def report(seconds: float, files: list[Outcome], warnings: list[str]) -> BatchReport:
            files = [*map(as_report, files)]
            return BatchReport.of(
                self.model, seconds, files, warnings, classes=classifier.spec.scheme
            )

        unsuited = {"scheduler": scheduler, "area": area, "grid": grid, "to-crs": to_crs}
        unsuited |= {"las-version": las_version, "map-codes": map_codes}
        unsuited |= {"fixes": classifier.options.fixes}
        given = self._inputs(inputs, topic)
        return save_bags(given, out, overwrite, [MCAP], of_clouds, of_bag, report, unsuited)

    def _inputs(self, inputs: Any, topic: str | None) -> BagInputs:
        return BagInputs(inputs, self._classifier.options.hints, topic or self._topic)

    def _trial_inputs(self, path: Path) -> list[Arrays]:
        return self._classifier.sample_tiles(open_cloud(path, self._classifier.options.hints))


class _Call:
    """The inputs of one call, which may come a few at a time."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier, self._claims, self._numbers = (
            classifier,
            OutputGuard(()),
            itertools.count(1),
        )
        self._said = set[str]()

    def results(self, inputs: Iterable[object]) -> Iterator[Result]:
        classifier, hints = self._classifier, self._classifier.options.hints
        items = [item for given in inputs for item in _expand(given, hints)]
        count = len(items)
        files = {item: open_cloud(item, hints) for item in items if isinstance(item, Path)}
        for file in files.values():
            classifier.check(file)
        jobs, results, sources = Jobs(classifier, list(files.values())), [], []
        log_assumptions(item for file in files.values() for item in file.assumptions())
        hits: list[Any] = []

        def note(own: np.ndarray | int) -> None:
            """Once every cloud is classified, warn of the corrections that did nothing."""
            if fixes := classifier.options.fixes:
                hits.append(own)
                if len(hits) == count:
                    fixes.warn_of_idle(np.sum(hits, axis=0))

        for item in items:
            origin = InputOrigin.of(item, next(self._numbers), self._claims)
            source = files[item] if isinstance(item, Path) else Source(MemoryReader(item), hints)
            classifier.check(source)
            sources.append(source)
            own = jobs if origin.path else Jobs(classifier, [source])
            results.append(Result(classifier, source, origin, own, self._said, note))
        classifier.expect(sources)
        results.reverse()
        return (results.pop() for _ in range(len(results)))  # so that each is freed in turn

    def bag_results(self, drive: "BagDrive") -> Iterator[Result]:
        for scan, source, jobs in scans_to_classify(self._classifier, drive):
            origin = scan_origin(drive, scan, self._claims)
            yield Result(self._classifier, source, origin, jobs, self._said, lambda _: None)


def _listed(inputs: Input | Iterable[Input]) -> Iterable[object]:
    single = isinstance(inputs, str | os.PathLike | PointCloud | np.ndarray)
    return inputs if isinstance(inputs, Iterable) and not single else [inputs]


def _expand(given: object, hints: ReadOptions) -> list[Path] | list[PointCloud]:
    if isinstance(given, str | os.PathLike):
        return find_clouds([given])
    return [cloud_of(given, hints.columns)]
