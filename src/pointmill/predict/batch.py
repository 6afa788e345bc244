"""Many files: check them all, skip what is done, run the rest, and account for each."""

import time
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pointmill import extras
from pointmill.config.classes import IGNORED, UNLABELLED_CODES, Classes
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.source import tell_assumptions
from pointmill.formats.table import result_name
from pointmill.outputs import Output
from pointmill.predict.adjacency import Place, find_places
from pointmill.predict.classifier import Classifier
from pointmill.predict.job import FileReport, Job
from pointmill.predict.local import run_locally
from pointmill.predict.outcomes import Report
from pointmill.predict.receipts import Receipt
from pointmill.predict.targets import PathLike, names_folder, plan_targets
from pointmill.progress import Meter, counted, log, meter
from pointmill.storage import remove_drafts, require_folder


@dataclass(frozen=True)
class BatchReport(Report):
    classes: Classes

    def to_dict(self) -> dict[str, Any]:
        points = sum(file.points for file in self.files)
        return super().to_dict() | {"points": points, "files": [*map(self._describe, self.files)]}

    def _work(self, files: str, out: object) -> str:
        points = sum(file.points for file in self.files if file.status == "done")
        return (
            f"Classified {files} into {out}: {counted(points, 'point')} in {self.seconds:.1f} s, "
            f"{points / self.seconds:,.0f} a second."
        )

    def _describe(self, file: FileReport) -> dict[str, Any]:
        pairs = file.pairs
        after = pairs.sum(axis=0)
        counts = self.classes.totals(after).tolist()
        return {
            **file.to_dict(),
            "points": file.points,
            "class_counts": dict(zip(self.classes.names, counts, strict=True)),
            "code_counts": {str(code): int(after[code]) for code in np.flatnonzero(after)},
            "kept": file.points - int(after.sum()),
            "lost_codes": {str(c): n for c, n in lost_codes(pairs, self.classes).items()},
        }


def lost_codes(pairs: np.ndarray, classes: Classes) -> dict[int, int]:
    """The points that had a real label which the model does not know, by that label."""
    before = pairs.sum(axis=1) * (classes.index_of_code == IGNORED)
    return {int(c): int(before[c]) for c in np.flatnonzero(before) if c not in UNLABELLED_CODES}


def warn_of_lost_codes(pairs: np.ndarray, classes: Classes) -> None:
    if lost := lost_codes(pairs, classes):
        log.warning(
            "%s points lost a code that the model does not know (%s). "
            "To leave them as they are, add those codes to --keep.",
            f"{sum(lost.values()):,}",
            ", ".join(f"{points:,} of code {code}" for code, points in lost.items()),
        )


def warn_of_input(
    classifier: Classifier, name: str, filled_fields: Collection[str], oddity: str | None
) -> None:
    classifier.layout.warn_of_missing(filled_fields, name)
    if oddity:
        log.warning(
            "%s %s. Check its units and the result, or fine-tune with --init.", name, oddity
        )


def run_batch(
    classifier: Classifier, paths: Sequence[Path], out: PathLike | None, scheduler: str | None
) -> BatchReport:
    """With no `out`, the files are classified for their reports alone."""
    started = time.monotonic()
    if scheduler:
        extras.require("dask", "A batch on a scheduler")
    targets = {} if out is None else plan_targets(paths, out, result_name)
    reports: dict[Path, FileReport] = {}

    def record(report: FileReport) -> None:
        reports[report.input] = report
        if report.error:
            log.error("%s", report.error)
        elif report.status == "done" and report.changes:
            warn_of_input(classifier, str(report.input), report.filled_fields, report.oddity)

    files = []
    for path in paths:
        try:
            classifier.check(file := open_cloud(path, classifier.options.hints), targets.get(path))
            files.append(file)
        except PointmillError as error:
            record(FileReport.failure(path, error))

    tell_assumptions(assumption for file in files for assumption in file.assumptions())
    places = find_places(files, classifier.spec)
    jobs = []
    receipts = {}
    for file in files:
        target = targets.get(file.path)
        job = Job(places[file.path], target and Output.claim(target, overwrite=True))
        if out is not None and job.target and names_folder(out):
            receipts[file.path] = Receipt(classifier, job.place, job.target.path, Path(out))
        if file.path in receipts and (earlier := receipts[file.path].redeem()):
            record(earlier)
        else:
            jobs.append(job)

    if jobs:
        if jobs[0].target:
            require_folder(jobs[0].target.path.parent)
        with (
            meter("Classifying", sum(job.place.file.count for job in jobs), "points") as bar,
            closing(_run(classifier, jobs, places, bar, scheduler)) as finished,
        ):
            for report in finished:
                if report.status == "done" and report.input in receipts:
                    receipts[report.input].issue(report)
                if report.input in targets:
                    remove_drafts(targets[report.input])
                record(report)

    seconds = time.monotonic() - started
    in_order = [reports[path] for path in paths]
    return BatchReport.of(classifier.model, seconds, in_order, classifier.spec.scheme)


def _run(
    classifier: Classifier,
    jobs: list[Job],
    places: dict[Path, Place],
    bar: Meter,
    scheduler: str | None,
) -> Generator[FileReport, None, None]:
    if not scheduler:
        return run_locally(classifier, jobs, places, bar)
    from pointmill.predict.cluster import run_on_cluster

    return run_on_cluster(classifier, jobs, places, bar, scheduler)
