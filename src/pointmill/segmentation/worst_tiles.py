"""From scored files to the tiles that a report pictures."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud, class_codes
from pointmill.config.classes import IGNORED, Classes
from pointmill.formats import open_cloud
from pointmill.formats.source import Source
from pointmill.progress import meter
from pointmill.segmentation.batch.halos import HaloCache, find_places
from pointmill.segmentation.confusion import Scores
from pointmill.segmentation.inference import Classifier
from pointmill.segmentation.report import Tile
from pointmill.spill import Spill


def worst_first(files: Mapping[Path, Scores]) -> list[tuple[Path, Scores]]:
    return sorted(files.items(), key=lambda file: (file[1].miou is None, file[1].miou))


def with_field(chunks: Iterable[PointCloud], name: str, values: Spill) -> Iterator[PointCloud]:
    start = 0
    for chunk in chunks:
        yield PointCloud(chunk.xyz, {**chunk.fields, name: values.read(start, len(chunk))})
        start += len(chunk)


def codes_in(file: Source, threads: int) -> Spill:
    codes = Spill(np.uint8)
    for chunk in file.stored_chunks(["classification"], threads):
        codes.append(class_codes(chunk))
    return codes


def classify_again(classifier: Classifier, chosen: list[Path], among: list[Path]) -> list[Spill]:
    """Which files are the worst is known only at the end, and their codes were not kept."""
    files = {path: open_cloud(path, classifier.options.hints) for path in among}
    places, found = find_places(list(files.values()), classifier.spec), []
    with (
        closing(HaloCache(classifier, places, chosen)) as lender,
        meter("Classifying the worst again", sum(files[p].count for p in chosen), "points") as bar,
    ):
        for path in chosen:
            found.append(codes := Spill(np.uint8))
            loans = lender.loans(path, bar.advance)
            with classifier.classify(
                files[path], loans, bar.advance, lines=places[path].lines
            ) as classification:
                for answer in classification.answers:
                    codes.append(answer.codes)
    return found


def tile_of(file: Source, scores: Scores, codes: Spill, predicted: Classes, threads: int) -> Tile:
    def chunks() -> Iterator[PointCloud]:
        labelled = file.chunks(["classification", "withheld"], threads)
        for chunk in with_field(labelled, "found", codes):
            true = scores.classes.index_of_code[class_codes(chunk)]
            true = np.where(chunk.fields.get("withheld", 0) == 0, true, IGNORED)
            found = predicted.index_of_code[chunk.fields["found"]]
            yield PointCloud(chunk.xyz, {"true": true, "found": found})

    return Tile(file.path.name, scores, file.count, chunks)
