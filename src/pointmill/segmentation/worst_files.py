"""The worst files of an evaluation, read again for the pictures of its report."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud, class_codes, finite_points
from pointmill.config.classes import IGNORED, Classes
from pointmill.datasets.samples import Strips, within
from pointmill.formats import open_cloud
from pointmill.formats.pairing import paired_chunks
from pointmill.formats.source import ReadOptions, Source
from pointmill.progress import meter
from pointmill.segmentation.batch.job import Job
from pointmill.segmentation.batch.jobs import Jobs
from pointmill.segmentation.classifier import Classifier
from pointmill.segmentation.comparison import Ground, open_classified
from pointmill.segmentation.metrics import Evaluation, Scores
from pointmill.segmentation.postprocessing import with_field
from pointmill.segmentation.report import POINTS_DRAWN, PointReportData, Terrain, Tile
from pointmill.segmentation.terrain_error import TerrainComparison
from pointmill.spill import Spill
from pointmill.visualization.report import MOST_PICTURED

Chunks = Callable[[], Iterator[PointCloud]]


def point_report_data(
    evaluation: Evaluation,
    predicted: Classes,
    classifier: Classifier | None,
    classified: dict[Path, Path | None],
    strips: Mapping[Path, Strips],
    hints: ReadOptions,
    threads: int,
) -> PointReportData:
    """Gather what the report shows.

    `classified` has the classified copy of each file, unless the `classifier` saved none. Of a file
    that is in `strips`, only those were scored.
    """
    files, terrains = worst_first(evaluation.files), evaluation.terrains
    worst = [path for path, scores in files[:MOST_PICTURED] if scores.points]
    roughest = sorted(terrains, key=lambda path: -terrains[path].rmse)
    pictured = list(dict.fromkeys(worst + roughest[:1]))
    copies = {path: copy for path in pictured if (copy := classified[path])}
    if classifier and not copies:
        codes = classify_again(classifier, pictured, list(evaluation.files))
    else:
        codes = [
            codes_in(open_classified(copy, path, hints), open_cloud(path, hints), threads)
            for path, copy in copies.items()
        ]
    ground = evaluation.classes.ground_codes, predicted.ground_codes
    tiles, terrain = {}, None
    for path, own in zip(pictured, codes, strict=True):
        file = open_cloud(path, hints)
        chunks = partial(_compared_chunks, file, own, strips.get(path), threads)
        tiles[path] = tile_of(file, evaluation.files[path], chunks, predicted)
        if path in roughest[:1] and terrains[path].rmse:
            terrain = Terrain(tiles[path], partial(terrain_grid, chunks, ground))
    return PointReportData(
        evaluation,
        [tiles[path] for path in worst],
        [(path.name, scores) for path, scores in files],
        [(path.name, terrains[path]) for path in roughest],
        terrain,
        list(evaluation.failed.values()),
        evaluation.panoptic,
    )


def worst_first(files: Mapping[Path, Scores]) -> list[tuple[Path, Scores]]:
    return sorted(files.items(), key=lambda file: (not file[1].points, -file[1].badness))


def codes_in(copy: Source, reference: Source, threads: int) -> Spill:
    """The codes of a classified copy, in the order of the reference's points."""
    codes = Spill(np.uint8)
    for _, chunk in paired_chunks(reference, [], copy, ["classification"], threads):
        codes.append(class_codes(chunk))
    return codes


def classify_again(classifier: Classifier, chosen: list[Path], among: list[Path]) -> list[Spill]:
    """Predict the codes of the `chosen` files again, with the others as context.

    Which files are the worst is known only at the end, and their codes were not kept.
    """
    files = {path: open_cloud(path, classifier.options.hints) for path in among}
    all_codes = []
    with (
        closing(Jobs(classifier, list(files.values()))) as jobs,
        meter("Classifying the worst again", sum(files[p].count for p in chosen), "points") as bar,
    ):
        for path in chosen:
            all_codes.append(codes := Spill(np.uint8))
            job = Job(classifier, jobs.places[path], jobs.halos.of(path, bar.advance))
            with job.classify(bar.advance) as classification:
                for prediction in classification.predictions:
                    codes.append(prediction.codes)
    return all_codes


def _compared_chunks(
    file: Source, codes: Spill, strips: Strips | None, threads: int
) -> Iterator[PointCloud]:
    """A file's chunks, with the fields `classification`, `predicted` (`codes`) and `scored`."""
    labelled = file.chunks(["classification", "withheld"], threads)
    for chunk in with_field(labelled, "predicted", codes):
        scored = chunk.fields.get("withheld", np.zeros(len(chunk))) == 0
        if strips:
            scored &= within(strips, chunk.xyz[:, 0])
        yield PointCloud(chunk.xyz, {**chunk.fields, "scored": scored})


def tile_of(file: Source, scores: Scores, compared: Chunks, predicted: Classes) -> Tile:
    """A scored file for the report, with the true and the predicted class of each point."""

    def chunks() -> Iterator[PointCloud]:
        for chunk in compared():
            true = scores.classes.index_of_code[class_codes(chunk)]
            true = np.where(chunk.fields["scored"], true, IGNORED)
            classes = predicted.index_of_code[chunk.fields["predicted"]]
            yield PointCloud(chunk.xyz, {"true": true, "predicted": classes})

    return Tile(file.path.name, scores, file.count, chunks)


def terrain_grid(compared: Chunks, ground: Ground) -> Iterator[PointCloud]:
    """The file's reference terrain, with the field `error`."""
    with closing(TerrainComparison(*ground)) as terrains:
        for chunk in compared():
            chunk = chunk[finite_points(chunk.xyz)]
            chunk = chunk[chunk.fields["scored"]]
            terrains.add(chunk.xyz, class_codes(chunk), chunk.fields["predicted"])
        for nodes in terrains.cells(1, POINTS_DRAWN):
            yield PointCloud(nodes[:, :3], {"error": nodes[:, 3]})
