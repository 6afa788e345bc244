"""The predictor that finds boxes in scans."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.boxes import Boxes
from pointmill.cloud import PointCloud
from pointmill.collection.report import ModelReport
from pointmill.collection.targets import PathLike
from pointmill.detection.checks import ScanCheck
from pointmill.detection.config import Sweeps
from pointmill.detection.datasets.frames import Frame
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.detection.inference import LEAST_SCORE, BoxInference
from pointmill.detection.keyframes import Keyframes
from pointmill.detection.result import DetectionResult
from pointmill.detection.scans import BRIGHTNESS, LAG, UNKNOWN, scan_of
from pointmill.detection.spec import DetectionSpec
from pointmill.errors import ConfigError, InputError, PointmillError
from pointmill.formats.boxes.folder import boxed_clouds, has_boxes
from pointmill.formats.boxes.kitti import Camera, labelled_folder, scans_folder
from pointmill.formats.cameras import View, views_of
from pointmill.formats.drives.scan import Drive, TimedScan
from pointmill.formats.drives.sweeps import with_sweeps
from pointmill.formats.finding import find_clouds
from pointmill.formats.memory import MemoryReader
from pointmill.formats.objects import cloud_of
from pointmill.formats.scans import open_scan, read_all, read_scan
from pointmill.formats.source import ReadOptions, Source, log_assumptions
from pointmill.predict.drives import DrivePredictor
from pointmill.predict.samples import Fail, Sample
from pointmill.predict.saving import InputOrigin
from pointmill.progress import log
from pointmill.runtime.runner import Runner
from pointmill.runtime.tensors import Arrays, size_of

_ONE_SCAN = "The cameras' images are those of one scan. Give that scan alone."
_NO_INTENSITY = "%s has no intensity, so its boxes may be less accurate."


class DetectionPredictor(DrivePredictor):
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
        cameras: Any = None,
        topic: str | None = None,
    ) -> None:
        """Open the detector.

        `calib`, a file or a folder, is for results that are saved as KITTI's label files. `cameras`
        has the images of one scan, as `views_of` takes them. `topic` is for ROS bags.
        """
        self.spec = DetectionSpec.of(self._artifact.require_bundle())
        self.classes = list(self.spec.classes)
        self._hints = ReadOptions.of(units, columns, up=up, crs=crs)
        self._threshold = _checked(score_threshold, None)
        self._calib = Path(calib) if calib else None
        self._views, self._topic = self._checked_views(cameras), topic
        self._keyframes = Keyframes(self.spec, self._hints)
        super().load()
        self._inference = BoxInference(self.spec, self.model.run)

    def results(
        self,
        inputs: Any,
        batch_size: int,
        score_threshold: float | None = None,
        cameras: Any = None,
        topic: str | None = None,
    ) -> Iterator[Any]:
        job = _Job(
            _checked(score_threshold, self._threshold),
            self._checked_views(cameras) or self._views,
            ScanCheck(self.spec, self._hints),
        )
        of_scans = partial(self._results_of, accept=self._accept, batch_size=1, job=job)
        if job.views:  # which a bag cannot take
            return of_scans(inputs)
        return self._with_bags(inputs, topic, score_threshold, of_scans)

    def _result_of(self, origin: InputOrigin, scan: TimedScan, boxes: Boxes) -> DetectionResult:
        return DetectionResult(origin, scan.cloud.xyz, boxes, self.classes, self._calib)

    def predict_files(
        self,
        inputs: Any,
        out: PathLike,
        *,
        scheduler: str | None = None,
        suffix: str | None = None,
        overwrite: bool = False,
        topic: str | None = None,
    ) -> ModelReport:
        """The `suffix` `nuscenes` makes one file for that benchmark, from a dataset's root."""
        if scheduler or (suffix or "").lower() != "nuscenes":
            return super().predict_files(
                inputs, out, scheduler=scheduler, suffix=suffix, overwrite=overwrite, topic=topic
            )
        self._require_open()
        least = LEAST_SCORE if self._threshold is None else self._threshold
        find = partial(self.in_frame, check=ScanCheck(self.spec, self._hints), least=least)
        return self._keyframes.submit(inputs, out, overwrite, find, self.model)

    def warmup(self) -> None:
        self._require_open()
        warm_up(self._inference, self.model)

    def along(
        self, drive: Drive, score_threshold: float | None = None
    ) -> Iterator[tuple[TimedScan, Boxes]]:
        """Each scan of a drive with its boxes, from the predictor's least score."""
        self._require_open()
        if self._views:
            raise ConfigError(_ONE_SCAN)
        given = _checked(score_threshold, self._threshold)
        least = self.spec.network.score_threshold if given is None else given
        sweeps, check = self.spec.sweeps or Sweeps(), ScanCheck(self.spec, self._hints)
        for number, (timed, cloud) in enumerate(with_sweeps(drive, sweeps.count, sweeps.seconds)):
            scan = scan_of(cloud)
            check.of_drive(scan, timed, number)
            if not number and len(scan) and scan[0, BRIGHTNESS] == UNKNOWN:
                log.warning(_NO_INTENSITY, timed.name)
            yield timed, self.find(scan, least, 0 if number else drive.count or 1, timed.views)

    def in_frame(self, frame: Frame, unannounced: int, check: ScanCheck, least: float) -> Boxes:
        """`find` for a dataset's frame."""
        scan = scan_of(frame.cloud())
        check(scan, str(frame.scan_file or frame.name), frame.views, frame)
        return self.find(scan, least, unannounced, frame.views)

    def find(
        self, scan: np.ndarray, least: float, unannounced: int, views: Sequence[View] = ()
    ) -> Boxes:
        """Find the boxes in a scan that score `least` or more.

        `unannounced` is how many scans like it the choice of engine has yet to hear of.
        """
        deciding = unannounced and self.model.undecided
        if deciding and len(inside := self.spec.taken(scan)):
            sample = self._inference.inputs(inside, self.spec.grid_over(inside))
            self.model.expect(
                unannounced * size_of(sample),
                sample,
                lambda: self._inference.varied_inputs(inside, views),
            )
        return self._inference(scan, least, views)

    def _run(
        self, samples: Sequence[Sample], batch_size: int, fail: Fail | None = None, **settings: Any
    ) -> Iterator[DetectionResult]:
        job = settings.get("job") or _Job(
            self._threshold, self._views, ScanCheck(self.spec, self._hints)
        )
        if job.views and samples and samples[-1].origin.number > 1:
            raise ConfigError(_ONE_SCAN)
        given = job.least
        least = self.spec.network.score_threshold if given is None else given
        for_benchmark = partial(
            _find_in_view, self._inference, LEAST_SCORE if given is None else given
        )
        said, scans = job.said, [sample.content for sample in samples]
        kinds = {(own.source.fields, *(text for _, text in own.assumptions)) for own in scans}
        if not kinds <= said:  # a stream says each thing once
            log_scan_assumptions(scans)
            said |= kinds
        for sample in samples:
            try:
                source, frame = sample.content.source, sample.content.frame
                scan = scan_of(cloud := frame.cloud() if frame else read_all(source))
                views = job.views or (frame.views if frame else ())
                job.check(scan, str(sample.origin), views, frame)
            except PointmillError as error:
                if fail is None or sample.origin.path is None:
                    raise
                fail(sample.origin.path, error)
                continue
            if "intensity" in source.fields and len(scan) and scan[0, BRIGHTNESS] == UNKNOWN:
                log.warning(_NO_INTENSITY, sample.origin)  # it is all zeros
            boxes = self.find(scan, least, len(samples) if sample is samples[0] else 0, views)
            yield DetectionResult(
                sample.origin,
                scan[:, :3],
                boxes,
                self.classes,
                self._calib,
                partial(for_benchmark, cloud),
                views,
                scan[:, LAG] == 0,
            )

    def _accept(self, given: Any, name: str) -> "OpenScan":
        if isinstance(given, Path):
            return replace(OpenScan.of(given, self._hints), frame=self._keyframes.at(given))
        return OpenScan(
            name, Source(MemoryReader(cloud_of(given, self._hints.columns)), self._hints), []
        )

    def _files(self, given: PathLike) -> list[Path]:
        if not (root := Path(given)).is_dir():
            return find_clouds([given])
        if (kitti := labelled_folder(root)) and (scans := scans_folder(kitti)):
            return find_clouds([kitti if any(kitti.glob("velodyne/*.bin")) else scans])
        listed = self._keyframes.listed(root) or (has_boxes(root) and list(boxed_clouds(root)))
        return listed or find_clouds([given])

    def _checked_views(self, cameras: Any) -> list[View]:
        if cameras is not None and not self.spec.network.cameras:
            raise ConfigError(f"{self.model_name} takes no images. Leave out the cameras.")
        return [] if cameras is None else views_of(cameras)

    def _trial_inputs(self, path: Path) -> list[Arrays]:
        frame = self._keyframes.at(path)
        scan = scan_of(frame.cloud() if frame else read_scan(path, self._hints))
        if not len(scan := self.spec.taken(scan)):
            raise InputError(f"{path}: it has no point in the model's range. Give another scan.")
        return self._inference.varied_inputs(scan, frame.views if frame else ())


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
class _Job:
    """What the scans of one call share."""

    least: float | None
    views: Sequence[View]
    check: ScanCheck
    said: set[object] = field(default_factory=set)


@dataclass(frozen=True)
class OpenScan:
    """A scan whose header has been checked, with what had to be assumed of it."""

    name: str
    source: Source
    assumptions: list[tuple[str, str]]
    frame: Frame | None = None  # if a dataset has its sweeps and its images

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
