"""The predictor that gives each point of a cloud a class."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.finding import find_clouds
from pointmill.formats.memory import MemoryReader
from pointmill.formats.source import Hints, Source, tell_assumptions
from pointmill.predict.arrays import cloud_of
from pointmill.predict.predictor import Predictor
from pointmill.predict.saving import InputOrigin
from pointmill.predict.targets import OutputGuard, PathLike
from pointmill.runtime.tensors import Arrays
from pointmill.segmentation.batch.halos import HaloCache
from pointmill.segmentation.batch.neighbours import find_neighbours
from pointmill.segmentation.batch.report import BatchReport
from pointmill.segmentation.batch.run import run_batch
from pointmill.segmentation.classifier import Classifier
from pointmill.segmentation.heights import vegetation_limits
from pointmill.segmentation.inference import Options
from pointmill.segmentation.keeping import Keep
from pointmill.segmentation.result import Result

Input = PathLike | PointCloud | np.ndarray


class SegmentationPredictor(Predictor):
    """Gives each point of a cloud a class.

    Each thread takes one tile of a cloud at a time, so the batch size has no effect.
    """

    def load(
        self,
        tile_size: float | None = None,
        keep: str | Iterable[int] | None = None,
        units: str | None = None,
        columns: str | Sequence[str] | None = None,
        confidence: bool = False,
        height: bool = False,
        split_vegetation: bool | str | Sequence[float] = False,
        up: str | None = None,
        crs: object = None,
    ) -> None:
        """Open the model with the options for its inputs and outputs.

        `tile_size`, in metres, defaults to what suits the model. Withheld points, noise and
        codes that the model cannot write are left as they are. `keep` adds codes to those, and
        `"none"` leaves only the withheld.

        `units` and `up` overrule what the inputs say of theirs. `crs` and `columns` are for files
        that do not say. With `confidence`, saved files also get the probability of each point's
        class, and with `height` its height above the ground. `split_vegetation` writes codes 3, 4
        and 5; it is True, or the tops of the lower two layers in metres.
        """
        options = Options(
            engine=self._engine,
            device=str(self._setup.device),
            threads=self._threads,
            tile_size=tile_size,
            keep=Keep.of(keep),
            hints=Hints.of(units, columns, up=up, crs=crs),
            confidence=confidence,
            height=height,
            vegetation_limits=vegetation_limits(split_vegetation),
        )
        self._classifier = Classifier(self._artifact, options)
        self.model, self.classes = self._classifier.model, self._classifier.spec.scheme.as_dict()

    def results(self, inputs: Input | Iterable[Input], batch_size: int) -> Iterator[Result]:
        """Give a result for each input. Inputs are checked now, and classified when one is used.

        An input is a file, a folder, a glob, a `PointCloud`, or an N x 3 or N x 4 array of x, y and
        z in metres, then intensity. Adjacent files of one call are context for each other.
        """
        classifier, hints = self._classifier, self._classifier.options.hints
        items = [item for given in _listed(inputs) for item in _expand(given)]
        files = {item: open_cloud(item, hints) for item in items if isinstance(item, Path)}
        for file in files.values():
            classifier.check(file)
        batch_files = find_neighbours(list(files.values()), classifier.spec, classifier.threads)
        tell_assumptions(item for file in files.values() for item in file.assumptions())
        halo_cache, claims = HaloCache(classifier, batch_files, files), OutputGuard(files)
        results, points = [], 0
        for number, item in enumerate(items, 1):
            path = item if isinstance(item, Path) else None
            source = files[item] if isinstance(item, Path) else Source(MemoryReader(item), hints)
            classifier.check(source)
            origin, points = InputOrigin(path, number, claims), points + source.count
            lines = batch_files[path].lines if path else []
            results.append(
                Result(classifier, source, origin, partial(halo_cache.halos_for, path), lines)
            )
        classifier.expect(points)
        results.reverse()
        return (results.pop() for _ in items)  # so that each is freed once the caller is done

    def predict_files(
        self,
        inputs: PathLike | Iterable[PathLike],
        out: PathLike,
        *,
        scheduler: str | None = None,
        suffix: str | None = None,
        overwrite: bool = False,
    ) -> BatchReport:
        """Classify files into `out`. In a folder, outputs that are up to date are skipped.

        `scheduler` is a Dask address, or `local`. Without `overwrite`, a file fails if its output
        is there and is not an untouched one of ours.
        """
        if suffix:
            raise PointmillError("A cloud keeps its format in a folder. Leave out --suffix.")
        given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        return run_batch(self._classifier, given, out, scheduler, overwrite)

    def _sample(self, path: Path) -> Arrays:
        return self._classifier.sample(open_cloud(path, self._classifier.options.hints))


def _listed(inputs: Input | Iterable[Input]) -> Iterable[object]:
    single = isinstance(inputs, str | os.PathLike | PointCloud | np.ndarray)
    return inputs if isinstance(inputs, Iterable) and not single else [inputs]


def _expand(given: object) -> list[Path] | list[PointCloud]:
    if isinstance(given, str | os.PathLike):
        return find_clouds([given])
    return [cloud_of(given)]
