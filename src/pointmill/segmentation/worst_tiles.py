"""The worst-scored files, made into the tiles that a report pictures."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud, class_codes
from pointmill.config.classes import IGNORED, Classes
from pointmill.formats import open_cloud
from pointmill.formats.source import Source
from pointmill.progress import meter
from pointmill.segmentation.batch.halos import HaloCache
from pointmill.segmentation.batch.neighbours import find_neighbours
from pointmill.segmentation.classifier import Classifier
from pointmill.segmentation.metrics import Scores
from pointmill.segmentation.postprocessing import with_field
from pointmill.segmentation.report import Tile
from pointmill.spill import Spill


def worst_first(files: Mapping[Path, Scores]) -> list[tuple[Path, Scores]]:
    return sorted(files.items(), key=lambda file: (file[1].miou is None, file[1].miou))


def codes_in(file: Source, threads: int) -> Spill:
    codes = Spill(np.uint8)
    for chunk in file.stored_chunks(["classification"], threads):
        codes.append(class_codes(chunk))
    return codes


def classify_again(classifier: Classifier, chosen: list[Path], among: list[Path]) -> list[Spill]:
    """Predict the codes of the `chosen` files again, with the others as context.

    Which files are the worst is known only at the end, and their codes were not kept.
    """
    files = {path: open_cloud(path, classifier.options.hints) for path in among}
    batch_files, all_codes = find_neighbours(list(files.values()), classifier.spec), []
    with (
        closing(HaloCache(classifier, batch_files, chosen)) as halo_cache,
        meter("Classifying the worst again", sum(files[p].count for p in chosen), "points") as bar,
    ):
        for path in chosen:
            all_codes.append(codes := Spill(np.uint8))
            halos = halo_cache.halos_for(path, bar.advance)
            with classifier.classify(
                files[path], halos, bar.advance, lines=batch_files[path].lines
            ) as classification:
                for prediction in classification.predictions:
                    codes.append(prediction.codes)
    return all_codes


def tile_of(file: Source, scores: Scores, codes: Spill, predicted: Classes, threads: int) -> Tile:
    """A scored file for the report, with the true and the predicted class of each point."""

    def chunks() -> Iterator[PointCloud]:
        labelled = file.chunks(["classification", "withheld"], threads)
        for chunk in with_field(labelled, "predicted", codes):
            true = scores.classes.index_of_code[class_codes(chunk)]
            true = np.where(chunk.fields.get("withheld", 0) == 0, true, IGNORED)
            classes = predicted.index_of_code[chunk.fields["predicted"]]
            yield PointCloud(chunk.xyz, {"true": true, "predicted": classes})

    return Tile(file.path.name, scores, file.count, chunks)
