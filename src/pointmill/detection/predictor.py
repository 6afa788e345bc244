"""The predictor that finds boxes in scans."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.boxes import Boxes
from pointmill.cloud import PointCloud
from pointmill.collection.targets import PathLike
from pointmill.detection.datasets.frames import open_scan, read_all, read_scan
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.detection.inference import LEAST_SCORE, BoxInference
from pointmill.detection.published.inputs import full_scale
from pointmill.detection.result import DetectionResult
from pointmill.detection.scans import BRIGHTNESS, INTENSITY, UNKNOWN, scan_of
from pointmill.detection.spec import DetectionSpec
from pointmill.errors import AssumptionError, ConfigError, InputError, PointmillError
from pointmill.formats.boxes.folder import boxed_clouds, has_boxes
from pointmill.formats.boxes.kitti import Camera
from pointmill.formats.drives.scan import Drive, TimedScan
from pointmill.formats.finding import find_clouds
from pointmill.formats.memory import MemoryReader
from pointmill.formats.objects import cloud_of
from pointmill.formats.source import ReadOptions, Source, log_assumptions
from pointmill.predict.samples import Fail, Sample, SamplePredictor
from pointmill.progress import log
from pointmill.runtime.runner import Runner
from pointmill.runtime.tensors import Arrays, size_of

# The check that a scan is in metres from its sensor, with z up.

_FEWEST_POINTS, _POINTS_TRIED = 1000, 5000
_FEW, _NEARLY_ALL = 0.6, 0.85  # fractions of the points within the model's heights
_FAR_BELOW = 1.5  # metres under the model's range, which itself reaches under the ground


def require_plausible(scan: np.ndarray, spec: DetectionSpec, hints: ReadOptions, name: str) -> None:
    """Refuse a scan that plainly contradicts what was assumed of its axes or units."""
    if not len(scan):
        return
    is_settled = bool(hints.units or hints.up)
    if not spec.within_range(scan).any():
        cause = f"{name} has no point in the model's range, {list(spec.range)}."
        if not is_settled:
            raise AssumptionError(
                f"{cause} A scan must have its sensor at the origin. If it is not in metres with "
                "z up, give --units or --up."
            )
        log.warning("%s So it has no boxes.", cause)
    if len(scan) < _FEWEST_POINTS:
        return
    xyz = scan[:: len(scan) // _POINTS_TRIED + 1, :3]
    bottom, top = spec.range[2::3]
    heights = np.hstack([xyz, -xyz])  # along each of the six axes
    fractions = ((heights >= bottom) & (heights < top)).mean(axis=0)
    if not hints.up and fractions[2] < _FEW and fractions.max() >= _NEARLY_ALL:
        raise AssumptionError(
            f"{name}: z does not seem to point up, since only {fractions[2]:.0%} of its points are "
            f"at the model's heights, {bottom:g} to {top:g} m. Name the upward axis with --up."
        )
    if not is_settled and np.quantile(xyz[:, 2], 0.25) < bottom - _FAR_BELOW:
        raise AssumptionError(
            f"{name}: it does not seem to be in metres with z up, since much of it lies far below "
            f"the model's heights, {bottom:g} to {top:g} m. Give --units or --up."
        )


# The predictor that finds boxes in scans.

_NO_INTENSITY = "%s has no intensity, so its boxes may be less accurate."
_RESCALED = (
    "%s: its intensities are taken to go up to %g, and are scaled to the model's %g. If they have "
    "another scale, divide them by it first."
)


class DetectionPredictor(SamplePredictor):
    """Finds the boxes of objects in scans.

    Scans go through the network one by one, so the batch size has no effect.
    """

    NOUN, RESULT = "scans", DetectionResult
    _HELD = ("model", "_inference")

    def load(
        self,
        score_threshold: float | None = None,
        calib: PathLike | None = None,
        units: str | None = None,
        columns: str | Sequence[str] | None = None,
        up: str | None = None,
        crs: object = None,
    ) -> None:
        """Open the detector.

        `calib`, a file or a folder, is for results that are saved as KITTI's label files.
        """
        self.spec = DetectionSpec.of(self._artifact.require_bundle())
        self.classes = list(self.spec.classes)
        self._hints = ReadOptions.of(units, columns, up=up, crs=crs)
        self._threshold = _checked(score_threshold, None)
        self._calib = Path(calib) if calib else None
        super().load()
        self._inference = BoxInference(self.spec, self.model.run)

    def results(
        self, inputs: Any, batch_size: int, score_threshold: float | None = None
    ) -> Iterator[Any]:
        least = _checked(score_threshold, self._threshold)
        return self._results_of(inputs, self._accept, 1, least=least, said=set())

    def warmup(self) -> None:
        self._require_open()
        warm_up(self._inference, self.model)

    def along(self, drive: Drive) -> Iterator[tuple[TimedScan, Boxes]]:
        """Each scan of a drive with its boxes, from the predictor's least score."""
        self._require_open()
        least = self.spec.network.score_threshold if self._threshold is None else self._threshold
        for number, timed in enumerate(drive):
            scan = scan_of(timed.cloud)
            if not number:
                require_plausible(scan, self.spec, self._hints, timed.name)
            yield timed, self.find(scan, least, 0 if number else drive.count or 1)

    def find(self, scan: np.ndarray, least: float, unannounced: int) -> Boxes:
        """Find the boxes in a scan that score `least` or more.

        `unannounced` is how many scans like it the choice of engine has yet to hear of.
        """
        deciding = unannounced and self.model.undecided
        if deciding and len(inside := self.spec.taken(scan)):
            sample = self._inference.inputs(inside, self.spec.grid_over(inside))
            self.model.expect(
                unannounced * size_of(sample), sample, lambda: self._inference.varied_inputs(inside)
            )
        return self._inference(scan, least)

    def _run(
        self, samples: Sequence[Sample], batch_size: int, fail: Fail | None = None, **settings: Any
    ) -> Iterator[DetectionResult]:
        given = settings.get("least", self._threshold)
        least = self.spec.network.score_threshold if given is None else given
        for_benchmark = partial(
            _find_in_view, self._inference, LEAST_SCORE if given is None else given
        )
        said, scans = settings.get("said", set()), [sample.content for sample in samples]
        kinds = {(own.source.fields, *(text for _, text in own.assumptions)) for own in scans}
        if not kinds <= said:  # a stream says each thing once
            log_scan_assumptions(scans)
            said |= kinds
        for sample in samples:
            try:
                scan = scan_of(cloud := read_all(source := sample.content.source))
                require_plausible(scan, self.spec, self._hints, str(sample.origin))
            except PointmillError as error:
                if fail is None or sample.origin.path is None:
                    raise
                fail(sample.origin.path, error)
                continue
            if "intensity" in source.fields and len(scan) and scan[0, BRIGHTNESS] == UNKNOWN:
                log.warning(_NO_INTENSITY, sample.origin)  # it is all zeros
            wanted = (rules := self.spec.network.conventions) and rules.intensity_scale
            if (
                wanted
                and scan[:, INTENSITY].any()
                and (own := full_scale(scan)) not in {wanted, *said}
            ):
                said.add(own)
                log.warning(_RESCALED, sample.origin, own, wanted)
            boxes = self.find(scan, least, len(samples) if sample is samples[0] else 0)
            yield DetectionResult(
                sample.origin,
                scan[:, :3],
                boxes,
                self.classes,
                self._calib,
                partial(for_benchmark, cloud),
            )

    def _accept(self, given: Any, name: str) -> "OpenScan":
        if isinstance(given, Path):
            return OpenScan.of(given, self._hints)
        return OpenScan(
            name, Source(MemoryReader(cloud_of(given, self._hints.columns)), self._hints), []
        )

    def _files(self, given: PathLike) -> list[Path]:
        is_boxed = Path(given).is_dir() and has_boxes(Path(given))
        return (is_boxed and list(boxed_clouds(Path(given)))) or find_clouds([given])

    def _trial_inputs(self, path: Path) -> list[Arrays]:
        scan = scan_of(read_scan(path, self._hints))
        if not len(scan := self.spec.taken(scan)):
            raise InputError(f"{path}: it has no point in the model's range. Give another scan.")
        return self._inference.varied_inputs(scan)


def warm_up(inference: BoxInference, model: Runner) -> None:
    """Settle the engine for a long job, and run every kernel, on a simulated scan."""
    scan = simulated_scan(inference.spec)
    model.warm_up(inference.varied_inputs(scan))
    inference(scan, 0)


def simulated_scan(spec: DetectionSpec) -> np.ndarray:
    """A simulated scan, moved into the model's range if it would lie outside."""
    scan, (low, high) = scan_of(simulate_drive(0)[0]), np.reshape(spec.range, (2, 3))
    if spec.within_range(scan).mean() < 0.05:
        scan[:, :3] = low + (scan[:, :3] - low) % (high - low)
    return np.asarray(scan[spec.within_range(scan)])


def _find_in_view(
    inference: BoxInference, least: float, cloud: PointCloud, camera: Camera
) -> Boxes:
    """Find the boxes among the points that a camera sees.

    Points outside the view would change the brightness, and use up the boxes allowed.
    """
    return inference(scan_of(cloud[camera.sees(cloud.xyz)]), least)


@dataclass(frozen=True)
class OpenScan:
    """A scan whose header has been checked, with what had to be assumed of it."""

    name: str
    source: Source
    assumptions: list[tuple[str, str]]

    @classmethod
    def of(cls, path: Path, hints: ReadOptions) -> "OpenScan":
        source = open_scan(path, hints)
        return cls(str(path), source, source.assumptions())


def log_scan_assumptions(scans: Sequence[OpenScan]) -> None:
    """Log what is assumed of the scans and what they lack, once for each kind."""
    log_assumptions(assumption for scan in scans for assumption in scan.assumptions)
    if lacking := [scan.name for scan in scans if "intensity" not in scan.source.fields]:
        log.warning(
            _NO_INTENSITY, lacking[0] + (f" (like {len(lacking) - 1} more)" if lacking[1:] else "")
        )


def _checked(threshold: object, default: float | None) -> float | None:
    if threshold is None:
        return default
    if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise ConfigError(f"score_threshold must be a number from 0 to 1, not {threshold!r}.")
    return float(threshold)
