"""Classifying a catalog's files: skip what is done, run the rest, and report on each."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from pointmill.collection.cache import Cache, Receipt, cache_key
from pointmill.collection.catalog import Catalog
from pointmill.collection.executor import Executor
from pointmill.collection.report import Outcome
from pointmill.collection.run import Needs
from pointmill.collection.summary import Content
from pointmill.collection.targets import PathLike, folder_of, names_folder
from pointmill.config.classes import Classes
from pointmill.errors import PointmillError
from pointmill.outputs import RECORDS, Output
from pointmill.segmentation.batch.job import FileReport
from pointmill.segmentation.batch.jobs import Jobs
from pointmill.segmentation.batch.report import BatchReport
from pointmill.segmentation.batch.waters import Waters
from pointmill.segmentation.classifier import Classifier
from pointmill.segmentation.instances import is_from_above
from pointmill.segmentation.metrics import TerrainError
from pointmill.segmentation.saved_labels import SavedLabels
from pointmill.segmentation.tiling import fields_to_read

_Code = Annotated[int, Field(ge=0, le=255)]
_OF_RECEIPT = {"fixes", "water", "first_summary"}  # the facts that no report has
_WRITING = 0.3  # of the time on a file whose heights or objects are found first


class _Facts(BaseModel):
    """What a receipt says of a result. `hits` go by the place of a correction in `fixes`."""

    points: int
    changes: list[tuple[_Code, _Code, int]]
    kept: list[tuple[_Code, int]]
    warnings: list[str]
    terrain: TerrainError | None
    overlaps: list[tuple[_Code, int, _Code, int, int]]
    hits: list[tuple[NonNegativeInt, int, int]]
    corrected: int
    plan: list[tuple[float, float]]
    fixes: list[str]
    water: str  # the mark of that which it depends on
    first_summary: tuple[str, str]  # a key for the content, and that of the summary


@dataclass(frozen=True)
class Sequel:
    """The products that are made from a batch's results. They clear the `cache` themselves."""

    cache: Cache
    needs: Sequence[Needs]
    content: Content | None  # of their summaries, if the classifier reads all that those hold
    floods: bool = False  # whether the points on a water body become water


class Batch:
    """Classifies a catalog's files. Making one claims its `targets`, which lie inside `out`.

    A file with no target is only context. If products follow, each report has a summary for them,
    and any terrain is shared with them.
    """

    def __init__(
        self,
        classifier: Classifier,
        catalog: Catalog,
        out: PathLike | None,
        targets: Mapping[Path, Path],
        overwrite: bool,
        sequel: Sequel | None = None,
    ) -> None:
        self._classifier, self._catalog, self._due = (
            classifier,
            catalog,
            dict[Path, Output | None](),
        )
        self._folder = None if out is None else folder_of(out)
        self._summary = (sequel.content, sequel.cache) if sequel and sequel.content else None
        self._work = None
        if out is not None and not sequel:
            name = "" if names_folder(out) else Path(out).name
            self._work = Cache(folder_of(out) / RECORDS / f"{name}.work", catalog.files)
        work, later = (sequel.cache, sequel.needs) if sequel else (self._work, ())
        more = (sequel.content, sequel.floods) if sequel else (None, False)
        self._jobs = Jobs(
            classifier, list(catalog.files.values()), work, later, *more, self._prepare
        )
        self._targets, self._overwrite, self._marks = targets, overwrite, dict[Path, str]()
        self._receipts: dict[Path, Receipt] = {}
        if out is None or self._folder is None:
            self._due = dict.fromkeys(catalog.files)
            return
        keys = {path: self._labels_key(path) for path in catalog.files}
        fixes_in = cache(lambda p: self._fixes_within(p, catalog.files[p].stored_plan.tolist())[1])
        for path, file in ((p, own) for p, own in catalog.files.items() if p in targets):
            with catalog.isolating(path):
                target, options = targets[path], classifier.options
                causes = [
                    keys[path],
                    replace(options, engine="", device=None, threads=None, fixes=None),
                ]
                if self._jobs.needs_survey(path):
                    causes += [(keys[p], fixes_in(p)) for p in self._jobs.around(path)]
                receipt = self._receipts[path] = Receipt(target, self._folder, cache_key(*causes))
                first = cache_key(receipt.cache_key, fixes_in(path), self._jobs.first_content)
                self._jobs.waters.keys[path] = first
                if names_folder(out):
                    labels = receipt.path.with_suffix(".labels").absolute()
                    self._jobs.labels[path] = SavedLabels(labels, keys[path], file.absolute_path)
                    if earlier := self._earlier_report(path):
                        catalog.finish(earlier)
                        continue
                self._claim(path)

    @property
    def points(self) -> int:
        """The number of points in the files that are not up to date."""
        return sum(self._catalog.files[path].count for path in self._due)

    @property
    def waters(self) -> Waters:
        return self._jobs.waters

    def run(self, executor: Executor, share: float) -> None:
        """Do the work, and advance the meter by `share`."""
        jobs, catalog = self._jobs, self._catalog
        for path in () if executor.scheduler else self._due:
            if jobs.places[path].neighbours or jobs.needs_survey(path):
                file = catalog.files[path]
                pulses = self._summary[0].pulse_fields(file) if self._summary else []
                file.hold([*fields_to_read(self._classifier.spec), *pulses])
        share *= _WRITING if self._measure(self._due, executor, share * (1 - _WRITING)) else 1
        self._redo_for_water(executor)
        self._write(executor, share)
        if jobs.waters.floods and not jobs.waters.found:
            # Few files have points to flood, so each was written as if it had none.
            jobs.find_water(jobs.waters, [p for p in catalog.files if p in self._marks], executor)
            self._due.clear()
            self._redo_for_water(executor)
            self._write(executor, 0)
        self._warn_of_idle_fixes()

    def _claim(self, path: Path) -> None:
        target, options = self._targets[path], self._classifier.options
        output = Output.claim(target, overwrite=self._overwrite, source=path, folder=self._folder)
        self._classifier.check(self._catalog.files[path], output := options.formatted(output))
        self._due[path] = output

    def _measure(self, paths: Iterable[Path], executor: Executor, share: float) -> bool:
        """Find the heights and the objects of those files that need them, if any do."""
        if first := [path for path in paths if self._jobs.needs_survey(path)]:
            self._jobs.measure(first, executor, share)
        return bool(first)

    def _redo_for_water(self, executor: Executor) -> None:
        """Make due the results that were written with other water than is now known."""
        jobs, stale = self._jobs, []
        for path, mark in self._marks.items():
            if path in jobs.waters.found and mark != jobs.water_mark(path):
                with self._catalog.isolating(path):
                    self._claim(path)
                    self._receipts[path].remove()
                    jobs.first_reports.setdefault(path, as_report(self._catalog.outcomes[path]))
                    stale.append(path)
        self._measure(stale, executor, 0)

    def _write(self, executor: Executor, share: float) -> None:
        jobs, catalog, tasks = self._jobs, self._catalog, []
        self._prepare(list(self._due), executor)
        for path, target in self._due.items():
            with catalog.isolating(path):
                job = replace(
                    jobs.job(path), target=target and target.absolute(), summary=self._summary
                )
                tasks.append(job.task(path))
        with closing(executor.map(tasks, share)) as finished:
            for path, result in finished:
                self._finish(path, result)
        for path in (path for path in self._due if path in self._receipts):
            place = jobs.places[path]  # a file that failed may have given it no halo
            if any(p in self._due and catalog.has_failed(p) for p in place.context):
                self._receipts[path].remove()
                if path in jobs.labels:
                    jobs.labels[path].remove()

    def report(self, warnings: Iterable[str]) -> BatchReport:
        outcomes = self._catalog.outcomes
        files = [as_report(outcomes[path]) for path in self._catalog.paths if path in outcomes]
        said = [
            *warnings,
            *(w for file in files if file.status == "skipped" for w in file.warnings),
        ]
        model, scheme = self._classifier.model, self._classifier.spec.scheme
        return BatchReport.of(model, self._catalog.seconds, files, said, classes=scheme)

    def close(self) -> None:
        self._jobs.close()
        if self._work:
            self._work.keep_only()

    def _prepare(self, paths: list[Path], executor: Executor) -> None:
        """Settle the engine for those files that have no saved labels, and plan their halos."""
        labels = self._jobs.labels
        if paths := [p for p in paths if p not in labels or labels[p].warnings() is None]:
            self._classifier.prepare_for([self._catalog.files[path] for path in paths], executor)
            self._jobs.halos.expect(paths, executor)

    def _finish(self, path: Path, result: FileReport | PointmillError) -> None:
        self._catalog.files[path].hold(None)
        if isinstance(result, PointmillError):
            self._catalog.fail(path, result)
            return
        if first := self._jobs.first_reports.get(path):
            result = replace(result, terrain=first.terrain, seconds=first.seconds + result.seconds)
        target = self._due[path]  # a worker has the absolute path, and this the one that was given
        report = self._catalog.finish(replace(result, output=target.path if target else None))
        if path in self._receipts:
            indices, keys = self._fixes_within(path, result.plan)
            facts = {name: getattr(report, name, None) for name in _Facts.model_fields}
            facts |= {"hits": [[indices.index(index), *hits] for index, *hits in result.hits]}
            facts |= {"terrain": result.terrain and vars(result.terrain), "fixes": keys}
            scheme, jobs = self._classifier.spec.scheme, self._jobs
            if result.summary and not jobs.waters.found and not jobs.needs_survey(path):
                jobs.waters.keys[path] = result.summary.key
            facts["water"] = self._marks[path] = jobs.water_mark(path)
            facts["first_summary"] = cache_key(jobs.first_content), jobs.waters.keys[path]
            self._receipts[path].write(
                self._catalog.files[path],
                **facts,
                classes=scheme.as_dict(),
                indoor=scheme.indoor,
            )

    def _labels_key(self, path: Path) -> str:
        """A key for all that the network's answers for a file depend on."""
        classifier, options, place = (
            self._classifier,
            self._classifier.options,
            self._jobs.places[path],
        )
        added = classifier.added_fields(place.file)
        clusters = (
            added.instance
            and not is_from_above(classifier.spec)
            and (options.instances, options.fixes)
        )
        return cache_key(
            classifier.bundle.digest,
            (options.engine, classifier.model.device),  # `auto` may choose another engine later
            (options.tile_size, options.keep, options.hints, options.reference_ground),
            (
                added.confidence,
                clusters,
                place.file.identity(),
                sorted(self._jobs.places[own].file.reader.identity() for own in place.context),
            ),
        )

    def _earlier_report(self, path: Path) -> FileReport | None:
        """The report of the earlier run, if its output still stands and would not differ."""
        with suppress(ValueError, IndexError):
            facts = _Facts.model_validate(self._receipts[path].read())
            indices, keys = self._fixes_within(path, facts.plan)
            if keys == facts.fixes:
                saved: dict[str, Any] = facts.model_dump(mode="json", exclude=_OF_RECEIPT)
                saved |= {"hits": [[indices[at], *hits] for at, *hits in facts.hits]}
                saved |= {"terrain": facts.terrain}
                output, self._marks[path] = self._receipts[path].output, facts.water
                content, key = facts.first_summary
                if content == cache_key(self._jobs.first_content):
                    self._jobs.waters.keys[path] = key
                return FileReport(path, output, "skipped", **saved)
        return None

    def _fixes_within(self, path: Path, plan: Any) -> tuple[list[int], list[str]]:
        """The indices and the keys of the corrections that reach a file's true bounds."""
        if not ((fixes := self._classifier.options.fixes) and plan):
            return [], []
        placed = fixes.placed_on(self._catalog.files[path])
        indices = placed.within(np.array(plan))
        return indices, [placed.polygons[index].key for index in indices]

    def _warn_of_idle_fixes(self) -> None:
        reports, fixes = (
            [*map(as_report, self._catalog.outcomes.values())],
            self._classifier.options.fixes,
        )
        if fixes and not any(report.error for report in reports):  # it may be what they touch
            hits = np.zeros((len(fixes.polygons), 2), np.int64)
            for index, *counts in (row for report in reports for row in report.hits):
                hits[index] += counts
            fixes.warn_of_idle(hits)


def as_report(outcome: Outcome) -> FileReport:
    return outcome if isinstance(outcome, FileReport) else FileReport(**vars(outcome))


def classes_behind(result: Path) -> Classes | None:
    """The classes of the model that wrote a result, if its receipt lies beside it."""
    for folder in result.absolute().parents[:4]:  # a `.label` lies deep in its folder
        with suppress(PointmillError, LookupError, TypeError, ValueError, AttributeError):
            saved = Receipt(result.absolute(), folder).saved()
            return Classes.of(saved["classes"], saved["indoor"])
    return None
