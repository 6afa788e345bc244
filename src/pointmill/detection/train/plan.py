"""Defaults of a detection run, from the datasets: classes, their usual boxes, and the range."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pointmill.config.data import PHASES, SPLITS
from pointmill.config.experiment import experiment_of
from pointmill.datasets.entries import dataset_entries, open_dataset, title
from pointmill.detection.config import (
    MOST_SWEEPS,
    DetectionExperiment,
    Detector,
    Sweeps,
    class_numbers,
)
from pointmill.detection.datasets.frames import Frame, frame_of
from pointmill.detection.scans import LAG, are_ages, scan_of
from pointmill.detection.spec import MOST_PILLARS
from pointmill.errors import PointmillError
from pointmill.loaders.defaults import complete_request
from pointmill.progress import log, meter

_MOST_FRAMES = 5000  # of a dataset, whose boxes are read
_SCANS_READ = 5
_BEYOND = np.array([5.0, 5.0, 1.0])  # metres of range, beyond the boxes


def plan_detection(
    request: Mapping[str, Any],
    threads: int,
    seconds: float = math.inf,
    inherited: Mapping[str, Any] | None = None,
) -> DetectionExperiment:
    """The request with nothing left to derive. It reads the box files, and only a few scans."""
    asked, defaults = complete_request({**request, "task": "detection"})
    experiment: DetectionExperiment = experiment_of(defaults, inherited or {}, asked)
    data = experiment.data
    if any(entry.up not in (None, "z") for split in SPLITS for entry in getattr(data, split)):
        raise PointmillError("Boxes turn about z, so detection needs z up. Leave out --up.")
    pillar = experiment.network.pillar_size * experiment.network.canvas_stride
    if experiment.training.crop / pillar > math.sqrt(MOST_PILLARS):
        raise PointmillError(
            f"training.crop={experiment.training.crop:g}: a crop may be {math.isqrt(MOST_PILLARS)} "
            f"pillars wide, and these are {pillar:g} m. Give a smaller one."
        )
    if experiment.training.image_weights and not experiment.network.cameras:
        raise PointmillError("training.image_weights is for network.name=BEVFusion. Leave it out.")
    has_shapes = data.classes and data.shapes.keys() == data.classes.keys()
    if has_shapes and data.ignored is not None and data.range:
        _require_room(data.range, experiment.network, "data.range")
        return experiment

    frames, usual = _read_frames(experiment, PHASES)
    val_frames, _ = _read_frames(experiment, ["val"])
    names = np.concatenate([frame.boxes.names for frame in frames])
    values = np.concatenate([frame.boxes.values for frame in frames])
    classes = data.classes or _classes_in(names.tolist(), usual)
    keeps_head = experiment.network.conventions or len(classes) == len(data.shapes)
    learnt = {name: [name] for name in data.shapes if keeps_head}
    if not data.classes and (class_numbers(np.array([*classes], str), learnt) >= 0).all():
        classes = learnt or classes  # in the order that the starting model's head has them
    numbers = class_numbers(names, classes)
    owner = title(dataset_entries(data, "train")[0])
    if not (numbers >= 0).any():
        present = ", ".join(sorted(set(names.tolist()))) or "none"
        raise PointmillError(
            f"{owner}: no box is in a class (names found: {present}). Use --class."
        )
    for frame in () if data.classes or usual else val_frames:
        frame.require_known(classes)

    shapes = {}
    log.info("Classes:")
    for number, name in enumerate(classes):
        own = values[numbers == number]
        if not len(own) and name not in (*usual, *data.shapes):
            raise PointmillError(
                f"{owner}: no training box is in class {name}. The names found are "
                f"{', '.join(sorted(set(names.tolist())))}. Correct that --class, or leave it out."
            )
        median = np.median(own if len(own) else values, axis=0)[[3, 4, 5, 2]].round(2)
        shapes[name] = shape = (
            data.shapes.get(name) or np.append(median[:3].clip(0.01), median[3]).tolist()
        )
        log.info(
            "  %-22s %8s boxes of about %.1f x %.1f x %.1f m", name, f"{len(own):,}", *shape[:3]
        )
    seen = np.unique(np.concatenate([names, *(frame.boxes.names for frame in val_frames)]))
    if ignored := seen[class_numbers(seen, classes) < 0].tolist():
        log.info("  ignored: %s", ", ".join(ignored))
    bounds = data.range or _range_around(values[numbers >= 0])
    _require_room(bounds, experiment.network, owner)
    log.info("Range: x %g to %g, y %g to %g, z %g to %g m", *np.reshape(bounds, (2, 3)).T.ravel())
    sweeps, states = data.sweeps or _sweeps_in(frames), data.attributes
    attributes = {
        name: states[key] for name in classes for key in (name.casefold(), name) if key in states
    }
    data = data.updated(classes=classes, ignored=ignored, shapes=shapes, range=bounds)
    data = data.updated(sweeps=sweeps, attributes=attributes)
    network = _for_frames(experiment, frames, sweeps, owner)
    return experiment.model_copy(update={"data": data, "network": network})


def _sweeps_in(frames: Sequence[Frame]) -> Sweeps:
    """The most sweeps that a few of the scans have."""
    later = [frame for frame in frames if not frame.starts_drive] or frames
    picks = np.unique(np.linspace(0, len(later) - 1, _SCANS_READ).astype(int))
    lags = max((np.unique(scan_of(later[n].cloud())[:, LAG].round(3)) for n in picks), key=len)
    if not are_ages(lags) and _have_velocities(frames):
        raise PointmillError(
            f"A scan's time_lag goes from {lags[0]:g} to {lags[-1]:g}. Give each point's age in "
            "seconds, which is 0 in the latest sweep."
        )
    if len(lags) < 2 or not are_ages(lags):
        return Sweeps()
    sweeps = Sweeps(count=min(len(lags), MOST_SWEEPS), seconds=round(float(np.ptp(lags)), 3))
    log.info("Sweeps: %d, over %g s", sweeps.count, sweeps.seconds)
    return sweeps


def _for_frames(
    experiment: DetectionExperiment, frames: Sequence[Frame], sweeps: Sweeps, owner: str
) -> Detector:
    """The network, with velocities if it can learn them. Its cameras must have images."""
    network = experiment.network
    present = [view.exists for frame in frames for view in frame.views if network.cameras]
    if network.cameras and not any(present):
        raise PointmillError(
            f"{owner} has no camera images, which {network.name} needs. Add them, or use "
            "network.name=CenterPoint."
        )
    if not all(present):
        log.warning("%s lacks %d of its %d images.", owner, present.count(False), len(present))
    has_motion = sweeps.count > 1 and _have_velocities(frames)
    lack = f"{owner} has no {'boxes with a velocity' if sweeps.count > 1 else 'sweeps'}"
    if network.velocity and not has_motion:
        if not experiment.training.init:
            raise PointmillError(f"{lack}. Leave out network.velocity.")
        outcome = "get worse" if sweeps.count > 1 else "be lost"
        log.warning("%s, so the starting model's velocities will %s.", lack, outcome)
    if network.velocity is not None:
        return network
    can_learn = has_motion and (not network.conventions or network.conventions.velocity)
    if can_learn:
        log.info("Boxes will have velocities.")
    elif has_motion != (sweeps.count > 1 or _have_velocities(frames)):
        log.info("%s, so no velocities are learnt.", lack)
    return network.model_copy(update={"velocity": can_learn})


def _have_velocities(frames: Sequence[Frame]) -> bool:
    return any(np.isfinite(frame.boxes.velocities).any() for frame in frames)


def _read_frames(
    experiment: DetectionExperiment, splits: Sequence[str]
) -> tuple[list[Frame], list[str]]:
    """The frames of these splits, and the classes that their datasets have by custom."""
    frames: list[Frame] = []
    usual: list[str] = []
    for split, entry in [(s, e) for s in splits for e in dataset_entries(experiment.data, s)]:
        dataset = open_dataset(experiment, entry, split)
        if not len(dataset):
            raise PointmillError(f"{title(entry)} is empty in the split {split}. Give it frames.")
        usual += getattr(dataset, "usual_classes", [])
        picked = range(0, len(dataset), math.ceil(len(dataset) / _MOST_FRAMES))
        with meter("Reading", len(picked)) as bar:
            for index in picked:
                frames.append(frame_of(dataset, index))
                bar.advance(1)
    return frames, usual


def _classes_in(names: list[str], usual: list[str]) -> dict[str, list[str]]:
    """The classes among the names, each under its commonest spelling."""
    spellings = {name.casefold(): name for name, _ in reversed(Counter(names).most_common())}
    custom = {name.casefold(): name for name in usual if name.casefold() in spellings}
    return {name: [name] for name in (custom.values() if custom else sorted(spellings.values()))}


def _range_around(values: np.ndarray) -> tuple[float, ...]:
    """The detection range that holds these boxes.

    It reaches as far to one side of the sensor as to the other, unless all boxes are ahead of
    it.
    """
    centres, halves = values[:, :3], values[:, 3:6] / 2
    low = (centres - halves).min(axis=0)
    high = (centres + halves).max(axis=0)
    x, y, _ = np.ceil(np.maximum(high, -low) + _BEYOND).tolist()
    bottom = math.floor(low[2] - _BEYOND[2])
    top = math.ceil(high[2] + _BEYOND[2])
    return 0 if values[:, 0].min() > 0 else -x, -y, bottom, x, y, top


def _require_room(bounds: Sequence[float], network: Detector, owner: str) -> None:
    length, width = bounds[3] - bounds[0], bounds[4] - bounds[1]
    pillar, period = network.pillar_size, network.period
    columns, rows = (period * np.ceil(side / pillar / period - 1e-6) for side in (length, width))
    if float(columns) * float(rows) > MOST_PILLARS * network.canvas_stride**2:
        raise PointmillError(
            f"{owner}: a range of {length:,.0f} by {width:,.0f} m has too many pillars of "
            f"{pillar:g} m. Give clouds and boxes in metres from their sensor, or set data.range "
            "or network.pillar_size."
        )
