"""Scoring a segmentation model, or files that any tool classified, against labelled files."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pointmill.cloud import class_codes
from pointmill.collection.targets import PathLike
from pointmill.config.classes import GROUND, Classes, ClassesLike, label_codes
from pointmill.config.data import DatasetEntry
from pointmill.datasets.samples import Strips
from pointmill.errors import AlreadyReportedError, PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.semantic_kitti import sequence_of
from pointmill.formats.source import ReadOptions
from pointmill.progress import log, meter
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.bundle import find_bundle, is_built_in
from pointmill.runtime.engines.table import engine_name
from pointmill.segmentation.batch.command import run_batch
from pointmill.segmentation.batch.job import FileReport, pool_pairs
from pointmill.segmentation.classifier import Classifier
from pointmill.segmentation.comparison import (
    classes_for,
    classes_in_pairs,
    classified_copies,
    compare_file,
    compare_folder,
    holds_results,
)
from pointmill.segmentation.datasets.benchmarks import benchmark_classes
from pointmill.segmentation.datasets.run_split import files_to_score
from pointmill.segmentation.datasets.strips import Columns, Extent, strips_of
from pointmill.segmentation.keeping import Keep
from pointmill.segmentation.metrics import Evaluation, Scores
from pointmill.segmentation.options import Options
from pointmill.segmentation.panoptic import PanopticQuality, codes_with_instances, things_among
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.worst_files import point_report_data
from pointmill.threads import allowed_cores
from pointmill.visualization.report import Page


def evaluate_points(
    model: PathLike,
    data: PathLike,
    *,
    classes: ClassesLike | None = None,
    save: PathLike | None = None,
    report: Page | None = None,
    device: str | None = None,
    engine: str = "auto",
    threads: int | None = None,
    tile_size: float | None = None,
    keep: str | Iterable[int] | None = None,
    scheduler: str | None = None,
    label_field: str | None = None,
    units: str | None = None,
    columns: str | Sequence[str] | None = None,
    up: str | None = None,
    crs: object = None,
    overwrite: bool = False,
) -> Evaluation:
    """Score every labelled point of `data` that is not withheld.

    `model` is a bundle, a run folder, or a folder of classified files with the names of those in
    `data`. `classes` gives the codes that `data` uses for each class, where they are not the
    model's. A bad file is logged and listed in `failed`, and the others are still scored.
    """
    path = Path(model)
    extents = files_to_score(path, Path(data))
    paths, strips = list(extents), dict[Path, Strips]()
    given = Classes.of(classes) if classes else None
    required = [name.casefold() for name in given.names] if given else []
    hints = ReadOptions.of(units, columns, label_field, labelled=True, up=up, crs=crs)
    cores = threads or allowed_cores()
    on_disk = find_bundle(path) is None or (is_built_in(path) and os.fspath(model) != path.name)
    if on_disk and holds_results(path):  # compare the files as they are
        if save is not None:
            raise PointmillError(f"{path}: these files are classified already. Leave out --save.")
        classifier, classified = None, classified_copies(path, paths)
        known, las = (
            given or classes_for(classified, Path(data), hints),
            _has_las_codes(paths[0], hints),
        )
        ground = known.ground_codes if known else [GROUND] if las else []
        reports = compare_folder(path, classified, hints, cores, ground)
        predicted = known or classes_in_pairs(pool_pairs(reports), las)
        reference = given or _as_numbered_at(Path(data), hints, predicted)
        rows = [row for file in reports for row in file.overlaps]
        has_found_any = any(row[3] for row in rows)
        things = things_among(reference, {row[0] for row in rows if row[1] and has_found_any})
    else:  # classify them as `predict` does, and count how their codes change
        artifact = Artifact.open(path)
        predicted = SegmentationSpec.of(artifact.require_bundle()).scheme
        reference = (
            _align(given, predicted) if given else _as_numbered_at(Path(data), hints, predicted)
        )
        _check_labels_first(data, paths, hints, cores, reference, required)
        ground = () if predicted.ground is None else reference.codes[predicted.ground]
        things = _things_in(paths, hints, cores, reference)
        options = Options(
            instances=things,
            scores_instances=bool(things),
            keep=_unscored_only(Keep.of(keep), reference),
            engine=engine_name(engine),
            device=device,
            threads=threads,
            tile_size=tile_size,
            hints=hints,
            reference_ground=tuple(ground),
        )
        classifier = Classifier(artifact, options)
        strips = _strips_to_score(extents, classifier.spec, hints, cores)
        reports = _classify(classifier, paths, strips, save, scheduler, overwrite)
        classified = {file.input: file.output for file in reports}

    evaluation = _pool_scores(data, reports, reference, predicted, required)
    if things:
        files = ((file.overlaps, bool(sequence_of(file.input))) for file in reports)
        panoptic = PanopticQuality.of(files, reference, predicted, things)
        evaluation = replace(evaluation, panoptic=panoptic)
    if report:
        report.write(
            point_report_data(evaluation, predicted, classifier, classified, strips, hints, cores)
        )
    return evaluation


def _classify(
    classifier: Classifier,
    paths: list[Path],
    strips: dict[Path, Strips],
    save: PathLike | None,
    scheduler: str | None,
    overwrite: bool,
) -> list[FileReport]:
    """Classify the files whole. Those with `strips` are then counted again, from their results."""
    if not strips:
        return list(run_batch(classifier, paths, save, scheduler, overwrite).files)
    if save is None and scheduler not in (None, "", "local"):
        raise PointmillError(
            "The run validates on strips of files, which are scored from saved results. Give "
            "--save a folder that the workers can reach, or leave out --scheduler."
        )
    options, reports = classifier.options, []
    grounds = options.reference_ground, classifier.spec.scheme.ground_codes
    with tempfile.TemporaryDirectory(prefix="pointmill-") as scratch:
        out = f"{scratch}{os.sep}" if save is None else save
        for file in run_batch(classifier, paths, out, scheduler, overwrite).files:
            if file.output and not file.error and (own := strips.get(file.input)):
                part = compare_file(
                    file.input, file.output, options.hints, classifier.threads, grounds, own
                )
                file = replace(part, output=file.output, warnings=file.warnings)
            reports.append(replace(file, output=None) if save is None else file)
    return reports


def _strips_to_score(
    extents: dict[Path, Extent], spec: SegmentationSpec, hints: ReadOptions, threads: int
) -> dict[Path, Strips]:
    """The ranges of x that are scored, in each file of which training had the rest."""
    strips = {path: own.strips for path, own in extents.items() if own.strips}
    for path in (path for path, own in extents.items() if not (own.is_whole or own.strips)):
        with suppress(PointmillError):  # the batch reports it
            columns = Columns.count(open_cloud(path, hints), spec, DatasetEntry(), threads)
            strips[path] = strips_of(extents[path], columns.cells, columns.size)
    return strips


def _as_numbered_at(root: Path, hints: ReadOptions, model: Classes) -> Classes:
    """The model's classes, with a benchmark's codes if this copy of it has another numbering."""
    own = benchmark_classes(root, hints.label_field)
    renumbered = own and own.names == model.names and (own.written != model.written).any()
    return own if own and renumbered else model


def _things_in(
    paths: list[Path], hints: ReadOptions, threads: int, classes: Classes
) -> tuple[int, ...]:
    """The classes that have numbered objects in these files."""
    codes = set[int]()
    with meter("Looking for instances", len(paths)) as bar:
        for path in paths:
            with suppress(PointmillError):  # the batch reports it
                codes |= codes_with_instances(open_cloud(path, hints), threads)
            bar.advance(1)
    return things_among(classes, codes)


def _pool_scores(
    data: PathLike,
    reports: list[FileReport],
    reference: Classes,
    predicted: Classes,
    required: list[str],
) -> Evaluation:
    """Score each file and all of them together, and warn of what the means leave out."""
    failed = {report.input: report.error for report in reports if report.error}
    if len(failed) == len(reports):
        raise AlreadyReportedError(next(iter(failed.values())))
    pairs = pool_pairs(reports)
    code_counts = pairs.sum(axis=1)
    _require_labels(data, code_counts, _missing_labels(code_counts, reference, required))
    pooled = Scores.of(pairs, reference, predicted)
    if pooled.absent:
        log.warning("%s has no %s, which the mean leaves out.", data, ", ".join(pooled.absent))
    files = {r.input: Scores.of(r.pairs, reference, predicted) for r in reports if not r.error}
    terrains = {report.input: report.terrain for report in reports if report.terrain}
    for name, scores in files.items():
        row, counts = reference.ground, scores.confusion
        if row is not None and counts[row].any() and not counts[:, row].any():
            log.warning("%s: no ground was found, so the terrain error leaves it out.", name)
    return Evaluation(
        **vars(pooled),
        files=files,
        failed=failed,
        terrains=terrains,
        warnings={r.input: r.warnings for r in reports},
    )


def _unscored_only(keep: Keep, reference: Classes) -> Keep:
    """The codes to keep, less the scored ones, which would hand the model its answers."""
    codes = {*keep.codes, *(reference.noise_codes if keep.usual else ())}
    return Keep(tuple(sorted(c for c in codes if reference.index_of_code[c] < 0)), usual=False)


def _has_las_codes(path: Path, hints: ReadOptions) -> bool:
    with suppress(PointmillError):  # the comparison reports it
        return open_cloud(path, hints).has_las_codes
    return True


def _missing_labels(code_counts: np.ndarray, classes: Classes, required: list[str]) -> str | None:
    """What data with these counts by code lacks for being scored, if anything."""
    totals = dict(zip(classes.names, classes.totals(code_counts), strict=True))
    if not any(totals.values()) or not (
        label_codes(code_counts, classes.follows_las) or all(totals.values())
    ):
        return "no point has a label to score"
    absent = (name for name in totals if name.casefold() in required and not totals[name])
    return next((f"no point is in class {name}" for name in absent), None)


def _require_labels(data: PathLike, code_counts: np.ndarray, missing: str | None) -> None:
    if missing:
        codes = ", ".join(map(str, np.flatnonzero(code_counts))) or "none"
        raise PointmillError(
            f"{data}: {missing} (codes found: {codes}). "
            "Give labelled files. Name their codes with --class NAME=CODE, and an unusual field "
            "with --label-field."
        )


def _check_labels_first(
    data: PathLike,
    paths: list[Path],
    hints: ReadOptions,
    threads: int,
    classes: Classes,
    required: list[str],
) -> None:
    """Refuse unlabelled data before classifying any of it.

    It reads only until labels turn up, and each class that the user gave codes for.
    """
    code_counts, missing = np.zeros(256, np.int64), None
    for path in paths:
        with suppress(PointmillError):  # the batch reports it
            for chunk in open_cloud(path, hints).chunks(["classification"], threads):
                code_counts += np.bincount(class_codes(chunk), minlength=256)
                if not (missing := _missing_labels(code_counts, classes, required)):
                    return
    _require_labels(data, code_counts, missing)


def _align(given: Classes, model: Classes) -> Classes:
    """The given codes under the model's names, in its order."""
    known = [name.casefold() for name in model.names]
    codes = {name.casefold(): codes for name, codes in zip(given.names, given.codes, strict=True)}
    if unknown := [name for name in given.names if name.casefold() not in known]:
        raise PointmillError(
            f"The model has no class {unknown[0]!r}. Use its names: {', '.join(model.names)}."
        )
    return Classes(model.names, tuple(codes.get(name, ()) for name in known), model.indoor)
