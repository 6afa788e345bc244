"""Counting agreement between labelled files and copies that another tool classified."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from pointmill.cloud import FARTHEST, PointCloud, class_codes
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.finding import clouds_in
from pointmill.formats.source import Hints, Source
from pointmill.metrics.confusion import count_pairs
from pointmill.metrics.terrain import TerrainComparison
from pointmill.predict.job import FileReport, list_changes
from pointmill.progress import log, meter


def compare_folder(
    classified: Path, references: list[Path], hints: Hints, threads: int, ground: Sequence[int]
) -> list[FileReport]:
    """`ground` has the codes that make the terrain, if any."""
    reports = []
    with meter("Comparing", len(references)) as bar:
        for path, match in partners(classified, references).items():
            try:
                if match is None:
                    raise PointmillError(f"{path}: {classified} has no file of this name. Add it.")
                files = open_cloud(path, hints), open_answers(match, hints)
                with closing(TerrainComparison(ground, ground)) as terrains:
                    reports.append(_compare(*files, terrains, threads))
            except PointmillError as error:
                log.error("%s", error)
                reports.append(FileReport.failure(path, error))
            bar.advance(1)
    return reports


def partners(classified: Path, references: list[Path]) -> dict[Path, Path | None]:
    """The classified copy of each: the one of its name, or of its stem in another format."""
    if not classified.is_dir() and len(references) == 1:
        return {references[0]: classified}
    candidates = clouds_in(classified) if classified.is_dir() else [classified]
    by_name = {path.stem.casefold(): path for path in candidates} | {p.name: p for p in candidates}
    return {path: by_name.get(path.name, by_name.get(path.stem.casefold())) for path in references}


def open_answers(path: Path, hints: Hints) -> Source:
    """A copy may still have the true labels, beside the classes that it was given."""
    with suppress(PointmillError):
        if (file := open_cloud(path)).label_field:
            return file
    if (file := open_cloud(path, hints)).label_field:
        return file
    raise PointmillError(f"{path}: it has no field of classes. Give a classified file.")


def _compare(
    reference: Source, classified: Source, terrains: TerrainComparison, threads: int
) -> FileReport:
    remedy = "Score a file with the same points in the same order."
    if classified.count != reference.count:
        raise PointmillError(
            f"{classified.name}: it has {classified.count:,} points, but {reference.name} has "
            f"{reference.count:,}. {remedy}"
        )
    pairs = np.zeros((256, 256), np.int64)
    fields, near = ["classification", "withheld"], 0.02 / reference.units.horizontal.metres
    for ours, theirs in _side_by_side(
        reference.stored_chunks(fields, threads), classified.stored_chunks(fields, threads)
    ):
        if not np.allclose(ours.xyz[:, :2], theirs.xyz[:, :2], rtol=0, atol=near, equal_nan=True):
            raise PointmillError(
                f"{classified.name}: its points are not those of {reference.name}. {remedy}"
            )
        scored = (np.abs(ours.xyz) < FARTHEST).all(axis=1) & (ours.fields.get("withheld", 0) == 0)
        codes = class_codes(ours)[scored], class_codes(theirs)[scored]
        pairs += count_pairs(*codes)
        terrains.add(reference.to_metres(ours.xyz[scored]), *codes)
    with ThreadPoolExecutor(threads) as pool:
        terrain = terrains.error(pool)
    return FileReport(
        reference.path, None, "done", 0, reference.count, list_changes(pairs), terrain=terrain
    )


def _side_by_side(
    left: Iterator[PointCloud], right: Iterator[PointCloud]
) -> Iterator[tuple[PointCloud, PointCloud]]:
    """Pieces of equal length from two streams of equally many points."""
    spare = next(right)
    for chunk in left:
        while len(chunk):
            spare = spare or next(right)
            count = min(len(chunk), len(spare))
            yield chunk[:count], spare[:count]
            chunk, spare = chunk[count:], spare[count:]
