"""Tracking the objects of a drive, from its scans to a file."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from pointmill.addresses import refuse_address
from pointmill.boxes import Boxes
from pointmill.collection.targets import OutputGuard, PathLike, names_folder, reserving
from pointmill.detection.predictor import DetectionPredictor
from pointmill.detection.result import claim_among_labels
from pointmill.detection.tracker import Tracker
from pointmill.errors import ConfigError, FormatError, InputError, ModelError
from pointmill.extras import require
from pointmill.formats.boxes.kitti import TRACKING_LABELS, Camera, calibration_of_drive
from pointmill.formats.drives import tracks
from pointmill.formats.drives.folder import FolderDrive
from pointmill.formats.drives.opening import open_drive
from pointmill.formats.drives.ros.files import bag_files
from pointmill.formats.drives.scan import Drive
from pointmill.formats.drives.scene import SceneDrive
from pointmill.formats.source import ReadOptions
from pointmill.outputs import Output
from pointmill.predict.predictor import Predictor
from pointmill.progress import collecting_warnings, counted, meter
from pointmill.runtime.artifact import Artifact


@dataclass(frozen=True)
class TrackingReport:
    """What `track` wrote. `classes` has the number of tracks of each class."""

    output: Path
    scans: int
    boxes: int
    tracks: int
    classes: dict[str, int]
    has_poses: bool
    seconds: float
    engine: str
    device: str
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"output": str(self.output)}

    def summary(self) -> str:
        classes = ", ".join(f"{number:,} {name}" for name, number in self.classes.items())
        frame = "in the world" if self.has_poses else "relative to the sensor, for want of poses"
        return (
            f"Saved {counted(self.tracks, 'track')}{f' ({classes})' if classes else ''} over "
            f"{counted(self.scans, 'scan')} in {self.output}, in {self.seconds:.1f} s. "
            f"Velocities are {frame}."
        )


def track(
    model: PathLike,
    input: PathLike,
    out: PathLike,
    *,
    topic: str | None = None,
    scene: str | None = None,
    poses: PathLike | None = None,
    rate: float | None = None,
    score_threshold: float | None = None,
    max_age: float | None = None,
    coast: float | None = None,
    min_hits: int | None = None,
    calib: PathLike | None = None,
    units: str | None = None,
    up: str | None = None,
    columns: str | Sequence[str] | None = None,
    engine: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> TrackingReport:
    """Detect and track the objects in a bag, a folder of scans or a scene, one scan at a time.

    The suffix of `out` chooses `.jsonl`, `.csv`, KITTI's `.txt` or `.mcap`. `max_age`, `coast` and
    `min_hits` are those of `Tracker`.
    """
    started = time.monotonic()
    rules: dict[str, Any] = {"max_age": max_age, "coast": coast, "min_hits": min_hits}
    tracker = Tracker(**{name: value for name, value in rules.items() if value is not None})
    refuse_address(input)
    source, target = Path(input), _target(out, calib)
    reading: dict[str, Any] = {"units": units, "up": up, "columns": columns}
    running: dict[str, Any] = {"engine": engine, "device": device, "threads": threads}
    with (
        collecting_warnings() as warnings,
        _detector(model, score_threshold=score_threshold, trust=trust, **running, **reading) as net,
        reserving(target, [target]),
    ):
        pose_file = Path(poses) if poses else None
        drive = open_drive(
            source, ReadOptions.of(**reading), topic=topic, scene=scene, poses=pose_file, rate=rate
        )
        writer = _writer(
            drive, source, target, pose_file, Path(calib) if calib else None, overwrite
        )
        scans, boxes, last_id, has_poses, classes = 0, 0, 0, False, Counter[str]()
        with writer as write, meter("Tracking", drive.count or 0, "scans") as bar:
            for scan, found in net.along(drive):
                try:
                    tracked = Boxes.gather(tracker.update(found, scan.time, scan.pose))
                except InputError as error:
                    raise InputError(f"{scan.name}: {error}") from None
                write(scan, tracked)
                classes.update(tracked.names[tracked.track_ids > last_id].tolist())
                last_id = tracked.track_ids.max(initial=last_id)
                scans, boxes, has_poses = scans + 1, boxes + len(tracked), scan.pose is not None
                bar.advance(1)
        return TrackingReport(
            output=target,
            scans=scans,
            boxes=boxes,
            tracks=classes.total(),
            classes=dict(classes.most_common()),
            has_poses=has_poses,
            seconds=time.monotonic() - started,
            engine=net.engine,
            device=net.device,
            warnings=list(dict.fromkeys(warnings)),
        )


def _target(out: PathLike, calib: PathLike | None) -> Path:
    if names_folder(out) or (suffix := Path(out).suffix.lower()) not in tracks.WRITERS:
        raise FormatError(
            f"{out}: tracks go to one file. End its name in {' '.join(tracks.WRITERS)}."
        )
    if calib and suffix != tracks.KITTI:
        raise ConfigError(f"--calib is for KITTI's {tracks.KITTI}, not for {out}. Leave it out.")
    if suffix == ".mcap":
        require("bags", f"Writing {out}")
    return Path(out)


def _detector(model: PathLike, **settings: Any) -> DetectionPredictor:
    bundle = Artifact.open(Path(model)).bundle
    if not bundle or bundle.manifest.task != "detection":
        kind = f"a model for {bundle.manifest.task}" if bundle else "not a bundle of pointmill's"
        raise ModelError(
            f"{model}: it is {kind}, and tracking needs boxes. Give a model for detection, from "
            "`pointmill train` or `pointmill import`."
        )
    detector = Predictor(model, **settings)
    assert isinstance(detector, DetectionPredictor)
    return detector


def _writer(
    drive: Drive,
    source: Path,
    target: Path,
    poses: Path | None,
    calib: Path | None,
    overwrite: bool,
) -> AbstractContextManager[tracks.Write]:
    """The writer for the target's suffix, if the target may be written."""
    folder, suffix = drive if isinstance(drive, FolderDrive) else None, target.suffix.lower()
    inputs = drive.sources if isinstance(drive, FolderDrive | SceneDrive) else bag_files(source)
    settings = []
    if suffix == tracks.KITTI:
        calib = calibration_of_drive(folder.folder if folder else source, calib)
        settings = [Camera.read(calib), folder.frames if folder else count()]
    OutputGuard([*inputs, *filter(None, [poses, calib])]).claim(source, target)
    if target.resolve().parent.name == TRACKING_LABELS:
        output = claim_among_labels(partial(Output.claim, source=inputs[0]), target)
    else:
        output = Output.claim(target, overwrite=overwrite, source=inputs[0])
    return tracks.WRITERS[suffix](output, *settings)
