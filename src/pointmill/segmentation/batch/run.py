"""Many files: check them all, skip what is done, run the rest, and account for each."""

import time
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pointmill import extras
from pointmill.config.classes import IGNORED, UNLABELLED_CODES, Classes, code_name
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.finding import find_clouds
from pointmill.formats.source import Source, tell_assumptions
from pointmill.formats.table import result_name
from pointmill.outputs import Output
from pointmill.predict.batch_report import Report
from pointmill.predict.targets import PathLike, folder_of, names_folder, plan_targets, reserving
from pointmill.progress import Meter, collecting_warnings, counted, log, meter
from pointmill.segmentation.batch.halos import Place, find_places
from pointmill.segmentation.batch.job import FileReport, Job
from pointmill.segmentation.batch.local import run_locally
from pointmill.segmentation.batch.receipts import Receipt
from pointmill.segmentation.inference import Classifier


@dataclass(frozen=True)
class BatchReport(Report):
    classes: Classes

    def to_dict(self) -> dict[str, Any]:
        points = sum(file.points for file in self.files)
        return super().to_dict() | {"points": points, "files": [*map(self._describe, self.files)]}

    def summary(self, out: object) -> str:
        kept = Counter[int]()
        for file in self.files:
            kept.update(dict(file.kept) if file.status == "done" else {})
        if not kept:
            return super().summary(out)
        las = self.classes.follows_las
        parts = (f"{points:,} {code_name(c, las)} ({c})" for c, points in sorted(kept.items()))
        return f"{super().summary(out)}\nKept as they were: {', '.join(parts)}."

    def _work(self, files: str, out: object) -> str:
        points = sum(file.points for file in self.files if file.status == "done")
        return (
            f"Classified {files} into {out}: {counted(points, 'point')} in {self.seconds:.1f} s, "
            f"{points / self.seconds:,.0f} a second."
        )

    def _describe(self, file: FileReport) -> dict[str, Any]:
        before, after = np.zeros((2, 256), np.int64)
        for old, new, points in file.changes:
            before[old] += points
            after[new] += points
        counts = self.classes.totals(after).tolist()
        before[self.classes.index_of_code != IGNORED] = before[list(UNLABELLED_CODES)] = 0
        return {
            **file.to_dict(),
            "points": file.points,
            "class_counts": dict(zip(self.classes.names, counts, strict=True)),
            "code_counts": _by_code(after),
            "kept": file.points - int(after.sum()),
            "kept_codes": {str(code): points for code, points in file.kept},
            "lost_codes": _by_code(before),
        }


def _by_code(points: np.ndarray) -> dict[str, int]:
    return {str(code): int(points[code]) for code in np.flatnonzero(points)}


def run_batch(
    classifier: Classifier,
    inputs: Iterable[PathLike],
    out: PathLike | None,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> BatchReport:
    """With no `out`, the files are classified for their reports alone."""
    started = time.monotonic()
    if scheduler not in (None, "", "local"):
        extras.require("dask", "A batch on a scheduler")
    with collecting_warnings() as warnings:
        paths = find_clouds(inputs)
        batch = _Batch(classifier, paths, out)
        with nullcontext() if out is None else reserving(out, batch.targets.values()):
            places = find_places(batch.open_files(), classifier.spec, classifier.threads)
            if jobs := batch.plan_jobs(places, overwrite):
                with (
                    meter("Classifying", sum(j.place.file.count for j in jobs), "points") as bar,
                    closing(_run(classifier, jobs, places, bar, scheduler)) as finished,
                ):
                    for report in finished:
                        for warning in report.warnings if scheduler else ():
                            log.warning("%s", warning)
                        batch.finish(report)
                batch.void_neighbours_of_failures(jobs)
    seconds, reports = time.monotonic() - started, [batch.reports[path] for path in paths]
    warnings += [w for file in reports if file.status == "skipped" for w in file.warnings]
    return BatchReport.of(classifier.model, seconds, reports, warnings, classifier.spec.scheme)


class _Batch:
    """The account of each file, from its opening to its receipt."""

    def __init__(self, classifier: Classifier, paths: list[Path], out: PathLike | None) -> None:
        self._classifier, self._paths, self._out = classifier, paths, out
        self.targets = {} if out is None else plan_targets(paths, out, result_name)
        self.reports: dict[Path, FileReport] = {}
        self._receipts: dict[Path, Receipt] = {}
        self._warnings: dict[Path, list[str]] = defaultdict(list)

    def open_files(self) -> list[Source]:
        files = []
        with meter("Opening", len(self._paths)) as bar:
            for path in self._paths:
                with self._attempting(path):
                    file = open_cloud(path, self._classifier.options.hints)
                    self._classifier.check(file)
                    self._warnings[path] += [f"{n}: {text}" for n, text in file.assumptions()]
                    files.append(file)
                bar.advance(1)
        tell_assumptions(assumption for file in files for assumption in file.assumptions())
        return files

    def plan_jobs(self, places: dict[Path, Place], overwrite: bool) -> list[Job]:
        """For the files that are neither up to date nor refused."""
        if self._out is None:
            return [Job(place, None) for place in places.values()]
        jobs, folder, may_skip = [], folder_of(self._out), names_folder(self._out)
        for path, place in places.items():
            with self._attempting(path):
                target = self.targets[path]
                self._receipts[path] = Receipt.of(self._classifier, place, target, folder)
                if may_skip and (earlier := self._receipts[path].redeem()):
                    self.reports[path] = earlier
                    continue
                output = Output.claim(target, overwrite=overwrite, source=path, folder=folder)
                self._classifier.check(place.file, output)
                jobs.append(Job(place, output))
        return jobs

    def finish(self, report: FileReport) -> None:
        report = replace(report, warnings=[*self._warnings[report.input], *report.warnings])
        self.reports[report.input] = report
        if report.error:
            log.error("%s", report.error)
        elif report.input in self._receipts:
            self._receipts[report.input].issue(report)

    def void_neighbours_of_failures(self, jobs: list[Job]) -> None:
        """A file that failed may have lent nothing, so a rerun does its neighbours again."""
        failed = {job.place.path for job in jobs if self.reports[job.place.path].error}
        for place in (job.place for job in jobs if job.place.path in self._receipts):
            if not failed.isdisjoint([*place.neighbours, *(line.path for line in place.lines)]):
                self._receipts[place.path].void()

    @contextmanager
    def _attempting(self, path: Path) -> Iterator[None]:
        """Bad input fails this file alone."""
        try:
            with collecting_warnings(this_thread_only=True) as warnings:
                yield
            self._warnings[path] += warnings
        except PointmillError as error:
            self.finish(FileReport.failure(path, error))


def _run(
    classifier: Classifier,
    jobs: list[Job],
    places: dict[Path, Place],
    bar: Meter,
    scheduler: str | None,
) -> Generator[FileReport, None, None]:
    if not scheduler:
        return run_locally(classifier, jobs, places, bar)
    from pointmill.segmentation.batch.cluster import run_on_cluster

    return run_on_cluster(classifier, jobs, places, bar, scheduler)
