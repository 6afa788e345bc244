"""The boxes in scans."""

from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.boxes import Boxes
from pointmill.datasets.frames import is_empty_scan, read_scan, whole
from pointmill.errors import ConfigError, InputError, PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.boxes.folder import boxed_clouds, has_boxes
from pointmill.formats.finding import find_clouds
from pointmill.formats.memory import MemoryReader
from pointmill.formats.source import Hints, Source
from pointmill.predict.arrays import cloud_of
from pointmill.predict.detection.result import DetectionResult
from pointmill.predict.samples import Fail, Sample, SamplePredictor
from pointmill.predict.targets import PathLike
from pointmill.progress import log
from pointmill.runtime.tensors import Arrays, size_of
from pointmill.tasks.detection.detecting import BoxFinder
from pointmill.tasks.detection.inputs import BRIGHTNESS, UNKNOWN, scan_of
from pointmill.tasks.detection.spec import DetectionSpec


class DetectionPredictor(SamplePredictor):
    """Scans go through the network one by one, so the batch size has no effect."""

    NOUN, RESULT = "scans", DetectionResult

    def load(
        self,
        score_threshold: float | None = None,
        calib: PathLike | None = None,
        units: str | None = None,
        columns: str | Sequence[str] | None = None,
    ) -> None:
        """`calib`, a file or a folder, is for results that are saved as KITTI's label files."""
        self.spec = DetectionSpec.of(self._package.artifact.require_bundle())
        self.classes = list(self.spec.classes)
        self._hints = Hints.of(units, columns)
        self._threshold = _checked(score_threshold, self.spec.network.score_threshold)
        self._calib = Path(calib) if calib else None
        super().load()
        self._finder = BoxFinder(self.spec, self.model.run)

    def results(
        self, inputs: Any, batch_size: int, score_threshold: float | None = None
    ) -> Iterator[Any]:
        least = _checked(score_threshold, self._threshold)
        return self._run(self._samples(inputs, self._accept), batch_size, least=least)

    def find(self, scan: np.ndarray, least: float, unannounced: int) -> Boxes:
        """`unannounced` is how many scans like it the choice of engine has yet to hear of."""
        deciding = unannounced and self.model.undecided
        if deciding and len(inside := scan[self.spec.within_range(scan)]):
            sample = self._finder.inputs(inside, self.spec.grid_over(inside))
            self.model.expect(unannounced * size_of(sample), sample)
        return self._finder(scan, least)

    def _run(
        self, samples: Sequence[Sample], batch_size: int, fail: Fail | None = None, **settings: Any
    ) -> Iterator[DetectionResult]:
        for sample in samples:
            try:
                scan = self._scan(sample.content)
            except PointmillError as error:
                if fail is None or sample.origin.path is None:
                    raise
                fail(sample.origin.path, error)
                continue
            least = settings.get("least", self._threshold)
            boxes = self.find(scan, least, len(samples) if sample is samples[0] else 0)
            if len(scan) and not len(boxes) and not self.spec.within_range(scan).any():
                log.warning(
                    "%s has no point in the model's range, %s. Give metres from the sensor.",
                    sample.origin,
                    list(self.spec.range),
                )
            if len(scan) and scan[0, BRIGHTNESS] == UNKNOWN:
                log.warning(
                    "%s has no intensity, so its boxes may be less accurate.", sample.origin
                )
            yield DetectionResult(sample.origin, scan[:, :3], boxes, self.classes, self._calib)

    def _accept(self, given: Any, name: str) -> Any:
        if not isinstance(given, Path):
            return cloud_of(given)
        if not is_empty_scan(given):
            open_cloud(given, self._hints)
        return given

    def _scan(self, given: Any) -> np.ndarray:
        if isinstance(given, Path):
            return scan_of(read_scan(given, self._hints))
        return scan_of(whole(Source(MemoryReader(given), self._hints)))

    def _files(self, given: PathLike) -> list[Path]:
        is_boxed = Path(given).is_dir() and has_boxes(Path(given))
        return (is_boxed and list(boxed_clouds(Path(given)))) or find_clouds([given])

    def _sample(self, path: Path) -> Arrays:
        scan = self._scan(path)
        if not len(scan := scan[self.spec.within_range(scan)]):
            raise InputError(f"{path}: it has no point in the model's range. Give another scan.")
        return self._finder.inputs(scan, self.spec.grid_over(scan))


def _checked(threshold: object, default: float) -> float:
    if threshold is None:
        return default
    if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise ConfigError(f"score_threshold must be a number from 0 to 1, not {threshold!r}.")
    return float(threshold)
