"""Counting agreement between labelled files and copies that another tool classified."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pointmill.cloud import FARTHEST, INSTANCE, class_codes
from pointmill.config.classes import VEGETATION_LAYERS, Classes, classes_in
from pointmill.datasets.samples import Strips, within
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.finding import clouds_in, is_cloud
from pointmill.formats.pairing import paired_chunks
from pointmill.formats.protocol import InputFile
from pointmill.formats.semantic_kitti import (
    LABEL_SUFFIX,
    label_result_of,
    label_results_in,
    sequence_of,
)
from pointmill.formats.source import ReadOptions, Source
from pointmill.formats.sweep import SweepFile
from pointmill.formats.table import converted_name, is_copc_name, result_name
from pointmill.progress import log, meter
from pointmill.segmentation.batch.job import FileReport, list_changes
from pointmill.segmentation.batch.run import classes_behind
from pointmill.segmentation.datasets.benchmarks import benchmark_classes
from pointmill.segmentation.datasets.semantic_kitti import CLASSES as SEMANTIC_KITTI
from pointmill.segmentation.metrics import count_pairs
from pointmill.segmentation.panoptic import OverlapCounter, Overlaps, instance_numbers
from pointmill.segmentation.terrain_error import TerrainComparison

Ground = tuple[Sequence[int], Sequence[int]]  # its codes in the reference, and in the prediction


def compare_folder(
    classified: Path,
    copies: dict[Path, Path | None],
    hints: ReadOptions,
    threads: int,
    ground: Sequence[int],
) -> list[FileReport]:
    """Compare each labelled file with its classified copy, going on past bad files.

    `copies` is from `classified_copies`. `ground` has the codes that make the terrain, if any.
    """
    reports = []
    with meter("Comparing", len(copies)) as bar:
        for path, match in copies.items():
            if match is None:
                log.error("%s", error := f"{path}: {classified} has no file of this name. Add it.")
                reports.append(FileReport.failure(path, error))
            else:
                reports.append(compare_file(path, match, hints, threads, (ground, ground)))
            bar.advance(1)
    return reports


def compare_file(
    path: Path,
    copy: Path,
    hints: ReadOptions,
    threads: int,
    ground: Ground,
    strips: Strips | None = None,
) -> FileReport:
    """Compare a labelled file, or only some `strips` of it, with its classified copy.

    Bad input is logged, and comes back as a failed report.
    """
    try:
        files = open_cloud(path, hints), open_classified(copy, path, hints)
        with closing(TerrainComparison(*ground)) as terrains:
            return _compare(*files, terrains, strips, threads)
    except PointmillError as error:
        log.error("%s", error)
        return FileReport.failure(path, error)


def holds_results(path: Path) -> bool:
    """Whether a path is a classified file, or a folder that has some."""
    if not path.is_dir():
        return is_cloud(path) or path.suffix.lower() == LABEL_SUFFIX
    return bool(clouds_in(path) or label_results_in(path))


def classified_copies(classified: Path, references: list[Path]) -> dict[Path, Path | None]:
    """The copy of each reference: the file of its name, or of its stem in another format."""
    if not classified.is_dir() and len(references) == 1:
        return {references[0]: classified}
    candidates = clouds_in(classified, results=True) if classified.is_dir() else [classified]
    by_stem = {_stem(path): path for path in sorted(candidates, key=is_copc_name, reverse=True)}
    by_name = {path.name: path for path in candidates}
    labels = label_results_in(classified)

    def copy_of(path: Path) -> Path | None:
        if labels_file := label_result_of(path, labels):
            return labels_file
        namesake = by_name.get(path.name) or by_name.get(result_name(path))
        return namesake or by_stem.get(_stem(path)) or by_stem.get(path.stem.casefold())

    return {path: copy_of(path) for path in references}


def _stem(path: Path) -> str:
    """The name that a cloud has in every format, COPC included."""
    return Path(converted_name(path, "las")).stem.casefold()


def classes_for(copies: dict[Path, Path | None], root: Path, hints: ReadOptions) -> Classes | None:
    """The classes of the one model that wrote these results or else of the benchmark."""
    results = [result for result in copies.values() if result]
    schemes = {classes_behind(result) for result in results}
    if len(schemes) == 1 and (classes := schemes.pop()):
        return classes
    if classes := benchmark_classes(root, hints.label_field):
        return classes
    return Classes.of(SEMANTIC_KITTI) if all(map(sequence_of, copies)) else None


def classes_in_pairs(pairs: np.ndarray, las: bool) -> Classes:
    """One class for each code of the reference.

    Vegetation is one class, unless both sides have its layers.
    """
    classes = classes_in(pairs.sum(axis=1), las).as_dict()
    layers = [np.count_nonzero(pairs.sum(axis=side)[[*VEGETATION_LAYERS]]) for side in (0, 1)]
    if not las or min(layers) > 1 or not layers[1]:
        return Classes.of(classes)
    others = {name: codes for name, codes in classes.items() if codes[0] not in VEGETATION_LAYERS}
    merged = others | {"vegetation": [*reversed(VEGETATION_LAYERS)]}
    return Classes.of(dict(sorted(merged.items(), key=lambda item: item[1][0])))


def open_classified(path: Path, reference: Path, hints: ReadOptions) -> Source:
    """Open a classified copy, to read the classes that it was given.

    A copy may still have the true labels, beside the classes that it was given.
    """
    if path.suffix.lower() == LABEL_SUFFIX:
        scan = SweepFile(InputFile(reference), hints.columns, labels=path)
        return Source(scan, replace(hints, label_field="label"))
    with suppress(PointmillError):
        if (file := open_cloud(path)).label_field:
            return file
    if (file := open_cloud(path, hints)).label_field:
        return file
    raise PointmillError(f"{path}: it has no field of classes. Give a classified file.")


def _compare(
    reference: Source,
    classified: Source,
    terrains: TerrainComparison,
    strips: Strips | None,
    threads: int,
) -> FileReport:
    pairs, fields = np.zeros((256, 256), np.int64), ["classification", "withheld"]
    true_field = reference.instance_field
    found_field = true_field and (*classified.fields_named(INSTANCE), classified.instance_field)[0]
    overlaps = OverlapCounter()
    true_fields = [*fields, *filter(None, [true_field])]
    found_fields = ["classification", *filter(None, [found_field])]
    for ours, theirs in paired_chunks(reference, true_fields, classified, found_fields, threads):
        scored = (np.abs(ours.xyz) < FARTHEST).all(axis=1) & (ours.fields.get("withheld", 0) == 0)
        if strips:
            scored[scored] = within(strips, reference.to_metres(ours.xyz[scored])[:, 0])
        codes = class_codes(ours)[scored], class_codes(theirs)[scored]
        pairs += count_pairs(*codes)
        if found_field:
            true, found = instance_numbers(ours, true_field), instance_numbers(theirs, found_field)
            overlaps.add(codes[0], true[scored], codes[1], found[scored])
        terrains.add(reference.to_metres(ours.xyz[scored]), *codes)
    terrain, rows = terrains.error(threads), overlaps.rows()
    if not isinstance(classified.reader, SweepFile) and _only_carried_along(rows):
        rows = []
    counts = reference.count, list_changes(pairs)
    return FileReport(reference.path, None, "done", 0, *counts, terrain=terrain, overlaps=rows)


def _only_carried_along(rows: Overlaps) -> bool:
    """Whether a copy with new classes has only the reference's own instances."""
    return all(row[1] == row[3] for row in rows) and any(row[0] != row[2] for row in rows)
