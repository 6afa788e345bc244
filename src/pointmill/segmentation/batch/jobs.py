"""The jobs of some files that may be context for each other, for a batch and for a predictor."""

import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pointmill.collection.cache import Cache, cache_key
from pointmill.collection.codes import Codes
from pointmill.collection.executor import Advance, Executor, Task
from pointmill.collection.neighbours import BatchFile, find_neighbours, surfaces_of
from pointmill.collection.run import Needs
from pointmill.collection.summary import Content, Summary
from pointmill.collection.survey import Survey
from pointmill.config.classes import VEGETATION_LAYERS
from pointmill.errors import PointmillError
from pointmill.formats.source import Source
from pointmill.geometry.tiled_tin import LONGEST_EDGE
from pointmill.segmentation.batch.halos import HaloCache
from pointmill.segmentation.batch.job import FileReport, Job
from pointmill.segmentation.batch.waters import Waters
from pointmill.segmentation.inference import TiledInference
from pointmill.segmentation.instances import classes_from_above, is_from_above
from pointmill.segmentation.point_fields import FileFields, PointFields, find_point_fields
from pointmill.segmentation.saved_labels import SavedLabels

if TYPE_CHECKING:
    from pointmill.collection.water.bodies import Water

_MEASURING = 0.15  # of the time that classifying takes


class Jobs:
    """Makes the job of each file. Heights and objects first need the classes of all those around.

    `cache` takes what that leaves, and is a temporary folder if none is given. The terrain is left
    there for stages with the `later` needs, and the files are then one survey, as for those.
    `content` is that of the results' summaries. With `floods`, the points on water become water.
    `prepare` hears of the files that the network is about to run on.
    """

    def __init__(
        self,
        classifier: TiledInference,
        files: Sequence[Source],
        cache: Cache | None = None,
        later: Sequence[Needs] = (),
        content: Content | None = None,
        floods: bool = False,
        prepare: Callable[[list[Path], Executor], None] = lambda *_: None,
    ) -> None:
        self.classifier, self._given, self._later = classifier, cache, later
        spec = classifier.spec
        self.places: dict[Path, BatchFile] = find_neighbours(
            files, spec.sensor, spec.margin, spec.widest_margin, classifier.threads
        )
        self.halos = HaloCache(classifier, self.places)
        self._prepare, self._content, water = prepare, content, classifier.options.water
        self._has_water = is_from_above(spec) and spec.scheme.follows_las and not water.is_off
        self.waters = Waters(water, self.places, floods and self._has_water)
        self.labels: dict[Path, SavedLabels] = {}
        self.first_reports: dict[Path, FileReport] = {}  # of the runs that `measure` made
        self._layers: dict[Path, FileFields] = {}  # the heights before any correction
        self._fields: dict[tuple[Path, bool], FileFields | PointmillError] = {}

    def job(self, path: Path, advance: Advance = lambda _: None, heights: bool = False) -> Job:
        """The job of one file. Whatever it needs of others and lacks is worked out here."""
        place, fields = self.places[path], None
        if self.needs_survey(path, heights):
            key = path, self._needs_heights(path, heights)
            if key not in self._fields:
                self.measure([path], Executor(None, self.classifier.threads, advance), 0, heights)
            if isinstance(found := self._fields[key], PointmillError):
                raise found
            fields = found
        halos = self.halos.of(path, advance)
        said = self.first_reports[path].warnings if path in self.first_reports else ()
        saved = self.labels.get(path), fields, self._layers.get(path)
        return Job(
            self.classifier,
            place,
            halos,
            *saved,
            heights,
            said=said,
            flood=self.waters.flooding(path),
        )

    def needs_survey(self, path: Path, heights: bool = False) -> bool:
        """Whether a file's result depends on the classes of others."""
        return self._needs_heights(path, heights) or any(self._objects)

    def around(self, path: Path) -> list[Path]:
        """The files that it depends on then. Objects are numbered over its whole surface."""
        paths, boxes = self._surfaces[path]
        low, high = self.places[path].box
        is_near = ((boxes[:, 0] - high <= LONGEST_EDGE) & (low - boxes[:, 1] <= LONGEST_EDGE)).all(
            1
        )
        is_near |= any(self._objects)
        return [own for own, near in zip(paths, is_near, strict=True) if near or own == path]

    def measure(
        self,
        paths: Collection[Path],
        executor: Executor,
        share: float,
        heights: bool = False,
    ) -> None:
        """Classify these files and those around them, and find their heights and objects."""
        needed = list(dict.fromkeys(other for path in paths for other in self.around(path)))
        for number, path in enumerate(self.places):
            self.labels.setdefault(
                path, SavedLabels(self._cache.folder / f"labels {number}", "", None)
            )
        self._prepare(needed, executor)
        wants, options = {self._needs_heights(p, heights) for p in paths}, self.classifier.options
        if self._corrects_layers:
            uncorrected = self.classifier.with_options(replace(options, fixes=None))
            found = self._survey(uncorrected, needed, True, executor, share := share / 2)
            self._layers |= {p: own for p, own in found.items() if isinstance(own, FileFields)}
        found = self._survey(self.classifier, needed, any(wants), executor, share)
        for path, own in found.items():
            if isinstance(own, PointmillError) or set(self.around(path)) <= {*needed}:
                self._fields |= {(path, wanted): own for wanted in wants}

    def _survey(
        self,
        classifier: TiledInference,
        paths: Sequence[Path],
        heights: bool,
        executor: Executor,
        share: float,
    ) -> dict[Path, FileFields | PointmillError]:
        content, summaries, tasks = self._numbered, {}, []
        for path in paths:
            job = Job(classifier, self.places[path], self.halos.of(path), self.labels[path])
            layers = self._layers.get(path) if classifier.options.fixes else None
            job = replace(job, layers=layers, summary=(content, self._cache))
            tasks.append(job.task(path))
        found: dict[Path, FileFields | PointmillError] = {}
        for path, report in executor.map(tasks, share / (1 + _MEASURING)):
            if isinstance(report, PointmillError):
                found[path] = report
            elif report.summary:
                summaries[path] = report.summary
                self.first_reports.setdefault(path, report)
        failed = {*found}
        surfaces = {id(self._surfaces[path]): self._surfaces[path][0] for path in paths}
        for surface in surfaces.values():
            survey = Survey({p: summaries[p] for p in surface if p in summaries}, self._cache)
            cell = classifier.spec.at_density(survey.density).voxel_size
            stage = PointFields(heights, *self._objects, cell, classifier.options.normalize)
            part = share / len(surfaces) * _MEASURING / (1 + _MEASURING)
            water = None
            if self._has_water and stage.needs.terrain is not None:
                waters = self.waters if classifier is self.classifier else self.waters.afresh()
                waters.keys |= {path: own.key for path, own in survey.summaries.items()}
                water = self.find_water(waters, [p for p in surface if p not in failed], executor)
            found |= find_point_fields(survey, stage, executor, part, self._later, water)
        return found

    def find_water(
        self, waters: Waters, paths: Sequence[Path], executor: Executor
    ) -> "Water | None":
        """The water of the files that make a surface."""

        def read(paths: list[Path]) -> dict[Path, Summary]:
            self._prepare(paths, executor)
            tasks, summary = [], (self.first_content, self._cache)
            for path in paths:
                labels, place = self.labels[path], self.places[path]
                key = waters.keys.setdefault(path, cache_key(path))
                said = [f"{place.file.name} {ending}" for ending in labels.warnings() or ()]
                job = Job(self.classifier, place, self.halos.of(path), labels, said=said)
                tasks.append(Task(path, replace(job, summary=summary, summary_key=key)))
            done = ((p, own) for p, own in executor.map(tasks) if isinstance(own, FileReport))
            return {path: report.summary for path, report in done if report.summary}

        return waters.find(paths, self._cache, read, executor) if paths else None

    def water_mark(self, path: Path) -> str:
        return self.waters.mark(path, self.needs_survey(path))

    @cached_property
    def first_content(self) -> Content:
        """That of the first summary of a file, which has the model's own classes."""
        if self._content and not any(map(self.needs_survey, self.places)):
            return self._content
        return self._numbered

    @property
    def _numbered(self) -> Content:
        return Content(self._codes, numbers=True)

    def close(self) -> None:
        self.halos.close()
        if "_scratch" in vars(self):
            self._scratch.cleanup()

    def _needs_heights(self, path: Path, heights: bool) -> bool:
        added = self.classifier.added_fields(self.places[path].file, heights)
        return bool(added.height or self.classifier.options.vegetation_limits)

    @property
    def _corrects_layers(self) -> bool:
        """Whether a correction is for some layers of vegetation, which it must then see."""
        options, layers = self.classifier.options, {*VEGETATION_LAYERS}
        polygons = options.fixes.polygons if options.fixes and options.vegetation_limits else ()
        return any(set() < layers & {*fix.from_codes} < layers for fix in polygons)

    @cached_property
    def _objects(self) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
        return classes_from_above(self.classifier.spec, self.classifier.options.instances)

    @cached_property
    def _codes(self) -> Codes:
        scheme, own = self.classifier.spec.scheme, self.classifier.options.codes
        terrain = {*own.terrain, *scheme.written[scheme.terrain].tolist()} - {*own.ignore}
        return replace(own, terrain=tuple(sorted(terrain)), follows_las=scheme.follows_las)

    @cached_property
    def _surfaces(self) -> dict[Path, tuple[list[Path], np.ndarray]]:
        """For each file, those that make one surface with it, and their bounds."""
        reach = LONGEST_EDGE if is_from_above(self.classifier.spec) else None
        groups = (
            [list(self.places)]
            if self._later or self.waters.floods
            else surfaces_of(self.places, reach)
        )
        found = [(own, np.array([self.places[p].box for p in own])) for own in groups]
        return {path: surface for surface in found for path in surface[0]}

    @cached_property
    def _scratch(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(prefix="pointmill-")

    @cached_property
    def _cache(self) -> Cache:
        return self._given or Cache(Path(self._scratch.name))
