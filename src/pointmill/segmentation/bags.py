"""Classifying the scans of a ROS bag, into one MCAP file or a cloud for each."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from pointmill.cloud import ELEVATION, NEW_Z, PointCloud
from pointmill.collection.cache import Receipt, cache_key
from pointmill.collection.executor import Worker
from pointmill.collection.targets import names_folder
from pointmill.errors import PointmillError
from pointmill.formats.drives.mcap import McapWriter
from pointmill.formats.drives.scan import TimedScan
from pointmill.formats.memory import MemoryReader
from pointmill.formats.protocol import Update
from pointmill.formats.source import Source
from pointmill.formats.table import RESULT_FORMATS
from pointmill.outputs import Output
from pointmill.predict.bags import BagJob
from pointmill.progress import counted, log, meter
from pointmill.segmentation.batch.job import FileReport, list_changes, pool_pairs
from pointmill.segmentation.batch.jobs import Jobs
from pointmill.segmentation.classifier import Classifier
from pointmill.segmentation.inference import TiledInference
from pointmill.storage import file_stamp
from pointmill.threads import map_ahead
from pointmill.visualization.colours import colours_of

if TYPE_CHECKING:
    from pointmill.formats.drives.ros.recording import BagDrive

T = TypeVar("T")
R = TypeVar("R")
Reports = Generator[FileReport, None, None]

MCAP, SCAN_FORMAT = ".mcap", "pcd"


class _Counts(BaseModel):
    """What a scan's receipt keeps of its report."""

    points: int
    changes: list[list[int]]
    kept: list[list[int]]


def scans_to_classify(
    classifier: Classifier, drive: "BagDrive"
) -> Iterator[tuple[TimedScan, Source, Jobs]]:
    """Each scan as it is stored, with the jobs that classify it alone.

    Units, axes and fields are the same throughout a bag. So only the first scan that has points is
    checked for them, and it alone is warned of.
    """
    if classifier.options.fixes:
        raise PointmillError(
            f"{drive.path}: corrections are for places on a map, and the scans of a bag move with "
            "their sensor. Leave out --fixes."
        )
    own: TiledInference = classifier
    trusting = classifier.with_options(replace(classifier.options, is_checked=False))
    for scan in drive.stored():
        source = Source(MemoryReader(scan.cloud, scan.name), classifier.options.hints)
        if source.count:
            classifier.check(source)
            classifier.expect([source] * (drive.count or 1) if own is classifier else ())
        yield scan, source, Jobs(own, [source])
        own = trusting if source.count else own


def classify_bag(classifier: Classifier, job: BagJob, suffix: str | None) -> FileReport:
    """Classify a bag into the place that the job names, and count the classes of all its scans."""
    drive, format = job.drive, classifier.options.format
    if suffix not in (None, MCAP):
        raise PointmillError(
            f"{drive.path}: give --suffix mcap for one file, or --format for a cloud for each scan."
        )
    if is_one_file := bool(suffix) or not names_folder(job.out):
        output = classifier.options.formatted(job.output(MCAP))
        place, reports = output.path, _into_mcap(classifier, drive, output)
    else:
        outputs = job.scan_outputs(RESULT_FORMATS[format or SCAN_FORMAT])
        place, reports = Path(job.out), _into_folder(classifier, drive, outputs)
    pairs, kept, points, done = np.zeros((256, 256), np.int64), Counter[int](), 0, 0
    with meter("Classifying", drive.count or 0, "scans", whole=True) as bar, closing(reports):
        for report in reports:
            pairs += pool_pairs([report])
            kept.update({row[0]: row[1] for row in report.kept})
            points, done = points + report.points, done + (report.status == "done")
            (bar.advance if report.status == "done" else bar.skip)(1)
    if not is_one_file and done and (skipped := (drive.count or 0) - done):
        log.info("%s: skipped %s already up to date.", drive.path, counted(skipped, "scan"))
    counts: dict[str, Any] = {"changes": list_changes(pairs), "kept": [*map(list, kept.items())]}
    return FileReport(drive.path, place, "done" if done else "skipped", points=points, **counts)


def _into_mcap(classifier: Classifier, drive: "BagDrive", output: Output) -> Reports:
    def classify(item: tuple[TimedScan, Source, Jobs]) -> tuple[TimedScan, FileReport]:
        scan, source, jobs = item
        updates: list[Update] = []
        with closing(jobs):
            report = replace(jobs.job(source.path), on_update=updates.append)(Worker())
        return drive.upright(replace(scan, cloud=_updated(scan.cloud, updates))), report

    with McapWriter(output) as writer:
        for scan, report in _in_order(classifier, classify, scans_to_classify(classifier, drive)):
            codes = scan.cloud.fields["classification"]
            writer.write(scan, colours=colours_of(codes, classifier.spec.scheme))
            yield report


def _into_folder(classifier: Classifier, drive: "BagDrive", outputs: Sequence[Output]) -> Reports:
    options, scheme = classifier.options, classifier.spec.scheme
    key = cache_key(
        classifier.bundle.digest,
        (replace(options, device=None, threads=None), classifier.model.device),
        (drive.topic, [file_stamp(file) for file in drive.recording.files]),
    )

    def classify(item: tuple[Output, tuple[TimedScan, Source, Jobs]]) -> FileReport:
        output, (_, source, jobs) = item
        receipt = Receipt(output.path, output.path.parent, key)
        with suppress(ValidationError):
            counts = _Counts.model_validate(receipt.read()).model_dump()
            return FileReport(source.path, output.path, "skipped", **counts)
        source.check_output(output := options.formatted(output), scheme.written.tolist())
        with closing(jobs):
            report = replace(jobs.job(source.path), target=output)(Worker())
        counts = {name: getattr(report, name) for name in _Counts.model_fields}
        receipt.write_of([drive.path], **counts, classes=scheme.as_dict(), indoor=scheme.indoor)
        return report

    scans = zip(outputs, scans_to_classify(classifier, drive), strict=True)
    yield from _in_order(classifier, classify, scans)


def _in_order(classifier: Classifier, work: Callable[[T], R], scans: Iterator[T]) -> Iterator[R]:
    """Work on several scans at once, since one has too few tiles to keep all threads busy.

    The first goes alone, so that nothing is written of a bag whose units or axes are refused.
    """
    yield from map(work, islice(scans, 1))
    with ThreadPoolExecutor(classifier.threads, "pointmill-scan") as pool:
        yield from map_ahead(pool, work, scans, 2 * classifier.threads - 1)


def _updated(cloud: PointCloud, updates: Sequence[Update]) -> PointCloud:
    added = {name: np.concatenate([update[name] for update in updates]) for name in updates[0]}
    if NEW_Z not in added:
        return PointCloud(cloud.xyz, {**cloud.fields, **added})
    xyz = np.column_stack([cloud.xyz[:, :2], added.pop(NEW_Z)])
    return PointCloud(xyz, {**cloud.fields, **added, ELEVATION: cloud.xyz[:, 2]})
