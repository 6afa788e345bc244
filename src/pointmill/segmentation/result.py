"""The classes of one cloud, worked out when they are first asked for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pointmill.cloud import finite_points, joined, thinned
from pointmill.errors import PointmillError
from pointmill.formats.source import Source
from pointmill.formats.table import result_name
from pointmill.outputs import Output
from pointmill.predict.saving import InputOrigin, Saveable
from pointmill.predict.targets import PathLike, names_folder
from pointmill.progress import meter
from pointmill.segmentation.classifier import Classifier
from pointmill.segmentation.inference import Advance, Classification, run_and_write
from pointmill.segmentation.postprocessing import ChunkPrediction, gather_scores, with_field
from pointmill.segmentation.tiling import Halo
from pointmill.spill import Spill
from pointmill.visualization.top_view import top_view

_POINTS_DRAWN = 2_000_000


class Result(Saveable):
    """The classes of one cloud's points, which are predicted when they are first used.

    `path` is the input file, or None for a cloud in memory. `classes` names the scores.
    """

    def __init__(
        self,
        classifier: Classifier,
        source: Source,
        origin: InputOrigin,
        halos: Callable[[Advance], Iterable[Halo]],
        lines: Sequence[Source],
    ) -> None:
        super().__init__(origin)
        self.classes: Sequence[str] = classifier.spec.scheme.names
        self._classifier, self._source, self._halos = classifier, source, halos
        self._labels: Spill | None = None
        self._lines = lines

    def __repr__(self) -> str:
        return f"Result({self._source.name}, {self._source.count:,} points)"

    @cached_property
    def labels(self) -> np.ndarray:
        """N uint8 class codes in input order. Kept points have their own; NaN points have 0."""
        return self._spilled_labels().read(0, self._source.count)

    @cached_property
    def scores(self) -> np.ndarray:
        """N x classes float32 probabilities. Rows are 0 for kept and NaN points."""
        with self._classify(scores=True) as classification:
            return gather_scores(classification.predictions, self._source.count, len(self.classes))

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the input with its new classes, in bounded memory, and return the file written.

        The suffix chooses the format. In a folder it has the input's name, if that format will do.
        Without `overwrite`, only an untouched result of ours is replaced.
        """
        target = Path(path)
        if names_folder(path):
            if self.path is None:
                raise PointmillError(f"{path}: this cloud has no name. Give one that ends in .laz.")
            target /= result_name(self.path)
        output = self._origin.claim(target, overwrite, Path(path) if names_folder(path) else None)
        self._classifier.check(self._source, output)
        reuse = self._labels is not None and not self._classifier.added_fields(self._source)
        run_and_write(self._source, self._replay() if reuse else self._classify(), output)
        return target

    def to_dict(self) -> dict[str, Any]:
        """A summary: the labels themselves belong in a cloud or a table."""
        codes = sum(np.bincount(part, minlength=256) for part in np.array_split(self.labels, 100))
        totals = self._classifier.spec.scheme.totals(np.asarray(codes)).tolist()
        counts = dict(zip(self.classes, totals, strict=True))
        return {"input_path": self.input_path, "points": self._source.count, "class_counts": counts}

    def _picture(self) -> Image.Image:
        """A view from above, of a sample of the points if they are many."""
        source = self._source
        labels = self._spilled_labels()
        scheme = self._classifier.spec.scheme
        chunks = with_field(source.chunks([], self._classifier.threads), "classification", labels)
        cloud = joined(thinned(chunks, _POINTS_DRAWN / max(source.count, 1)))
        if not len(cloud := cloud[finite_points(cloud.xyz)]):
            raise PointmillError(f"{self._origin}: it has no points to draw.")
        names = dict(zip(scheme.written.tolist(), scheme.names, strict=True))
        return top_view(cloud.xyz, cloud.fields["classification"], names)

    def _spilled_labels(self) -> Spill:
        if self._labels is None:
            run_and_write(self._source, self._classify(), None)
        assert self._labels is not None
        return self._labels

    def _write_csv(self, output: Output) -> None:
        self.save(output.path, overwrite=output.overwrite)

    @contextmanager
    def _replay(self) -> Iterator[Classification]:
        """A classification that gives the labels already known, without running the network."""
        reading = self._source.reading([], self._classifier.threads)
        counts = [len(chunk) for chunk in reading.chunks]
        chunks = map(self._spilled_labels().read, np.cumsum(counts) - counts, counts)
        unchanged = (ChunkPrediction(codes, codes, np.empty(0, int), None, {}) for codes in chunks)
        yield Classification(unchanged, reading.write, lambda: None)

    @contextmanager
    def _classify(self, scores: bool = False) -> Iterator[Classification]:
        """Classify the cloud, and keep its labels so that no later use needs the network."""
        classifier, source = self._classifier, self._source
        labels = Spill(np.uint8)

        def recording(predictions: Iterator[ChunkPrediction]) -> Iterator[ChunkPrediction]:
            for prediction in predictions:
                labels.append(prediction.codes)
                yield prediction

        with (
            meter("Classifying", source.count, "points") as bar,
            classifier.classify(
                source, self._halos(bar.advance), bar.advance, lines=self._lines, scores=scores
            ) as classification,
        ):
            yield replace(classification, predictions=recording(classification.predictions))
        self._labels = labels
