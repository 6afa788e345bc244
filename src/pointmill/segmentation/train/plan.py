"""Defaults of a segmentation run, from its points: classes, voxel size and split."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pointmill.cloud import class_codes
from pointmill.config.classes import BUILDING, GROUND, Classes, classes_in, label_codes
from pointmill.config.data import PHASES, SPLITS, DatasetEntry
from pointmill.config.experiment import experiment_of
from pointmill.config.tree import Tree
from pointmill.datasets import BENCHMARK_NAMES, BUILT_IN
from pointmill.datasets.entries import dataset_entries, open_dataset
from pointmill.datasets.file_stats import FileStats, collect_stats
from pointmill.datasets.samples import has_las_codes
from pointmill.errors import PointmillError
from pointmill.formats.source import Source, log_assumptions
from pointmill.loaders.defaults import complete_request
from pointmill.loaders.sampling import seeded_order
from pointmill.progress import log, meter
from pointmill.segmentation.config import (
    FINE_VOXELS_PRESET,
    PRESETS,
    SENSOR_DEFAULTS,
    SegmentationData,
    SegmentationExperiment,
)
from pointmill.segmentation.datasets.strips import Columns
from pointmill.segmentation.fields import FieldLayout
from pointmill.segmentation.spec import SegmentationSpec, voxel_size_for
from pointmill.segmentation.train.cache import sample_of

_SPLIT_BY_US = ("Folder", *BENCHMARK_NAMES)
_WIDEST_ROOM, _ROOM_HEIGHTS = 50.0, (1.0, 7.0)  # metres
_LEAST_ROOM_DENSITY, _ROOMS_TRIED = 100, 3


@dataclass(frozen=True)
class _SampledDataset:
    """A training dataset, with the statistics of the files that there was time to read."""

    entry: DatasetEntry
    dataset: Any
    file_stats: dict[int, FileStats]  # of the samples that were read
    las: set[bool]  # whether their labels are LAS codes

    @property
    def codes(self) -> np.ndarray:
        return np.asarray(np.sum([stats.codes for stats in self.file_stats.values()], axis=0))


def make_plan(
    request: Mapping[str, Any],
    threads: int,
    seconds: float = math.inf,
    inherited: Mapping[str, Any] | None = None,
    *,
    always_split: bool = False,
) -> SegmentationExperiment:
    """The request with nothing left to derive. `inherited` comes before all other defaults.

    Reading stops after `seconds` if all classes have been seen. If the classes and the density are
    given, no split is chosen, and so nothing is read, unless `always_split`.
    """
    experiment = _with_defaults(request, inherited or {})
    data = experiment.data
    given = data.scheme
    if given is not None and len(given) < 2:
        raise PointmillError(
            f"One class ({given}) leaves nothing to tell apart. Add another, such as other=1,5."
        )
    if given is None and any(entry.classes for split in SPLITS for entry in getattr(data, split)):
        raise PointmillError("A dataset maps its codes to classes. Name those in data.classes too.")
    deadline, derives = time.monotonic() + seconds, given is None or data.density is None
    samples = [
        _sample_dataset(experiment, entry, dataset, given, threads, deadline)
        for split in (reversed(PHASES) if derives or always_split else ())
        for entry in dataset_entries(data, split)
        if derives or entry.name in _SPLIT_BY_US
        for dataset in [open_dataset(experiment, entry, split)]
        if derives or dataset.needs_split
    ]
    if derives:
        of_benchmark = given is not None and not Tree.of(request).at("data.classes")
        may_lack = of_benchmark or bool(experiment.training.anchor)
        data = _derive_from_points(data, samples, given, may_lack)
    if data.voxel_size is None:
        assert data.density is not None
        data = data.updated(voxel_size=voxel_size_for(data.density, data.sensor))
    return _with_splits(experiment.model_copy(update={"data": data}), samples, threads)


def _with_splits(
    experiment: SegmentationExperiment, samples: list[_SampledDataset], threads: int
) -> SegmentationExperiment:
    """The experiment with the options that fix the split of each dataset that comes without one."""
    data = experiment.data
    unsplit = (s for s in samples if s.entry.name in _SPLIT_BY_US and s.dataset.needs_split)
    for path, sampled in {own.entry.path: own for own in unsplit}.items():
        spec = SegmentationSpec.for_experiment(experiment)
        members = spec.scheme.members(sampled.entry.classes)
        options = sampled.dataset.split_options(
            {index: stats.codes @ members for index, stats in sampled.file_stats.items()},
            partial(Columns.count, spec=spec, entry=sampled.entry, threads=threads),
        )
        splits = {
            split: [
                e.updated(options=e.options | options)
                if e.path == path and e.name == sampled.entry.name
                else e
                for e in getattr(data, split)
            ]
            for split in SPLITS
        }
        data = data.updated(**splits)
    return experiment.model_copy(update={"data": data})


def _with_defaults(
    request: Mapping[str, Any], inherited: Mapping[str, Any]
) -> SegmentationExperiment:
    asked, dataset = complete_request(request)
    first = experiment_of(dataset, inherited, asked)
    sensor = first.data.sensor
    if "sensor" not in first.data.model_fields_set and _holds_rooms(first):
        log.info("The files look like rooms, so data.sensor is indoor. If they are not, set it.")
        sensor = "indoor"
    sized = inherited or any(asked.at(f"network.{key}") for key in ("widths", "blocks", "preset"))
    deep = sensor != "aerial" and FINE_VOXELS_PRESET in PRESETS.get(first.network.name, ())
    network = {"network": {"preset": FINE_VOXELS_PRESET}} if deep and not sized else {}
    defaults = network, {"data": {"sensor": sensor}}, SENSOR_DEFAULTS[sensor], dataset
    return experiment_of(*defaults, inherited, asked)


def _holds_rooms(experiment: SegmentationExperiment) -> bool:
    """Whether the first few clouds are small, one storey high, dense, and no surveyed plots."""
    data, entry = experiment.data, dataset_entries(experiment.data, "train")[0]
    outdoors = data.context_network or "ground" in map(str.casefold, data.classes or ())
    if outdoors or (entry.name in BUILT_IN and entry.name != "Folder"):
        return False
    dataset = open_dataset(experiment, entry, "train")

    def is_room(index: int) -> bool:
        file = sample_of(dataset, index, entry.hints).file
        if file.crs.wkt or not file.count:
            return False
        width, depth, height = np.ptp(file.claimed_bounds, axis=0)
        small = max(width, depth) < _WIDEST_ROOM and _ROOM_HEIGHTS[0] < height < _ROOM_HEIGHTS[1]
        if not small or file.count < _LEAST_ROOM_DENSITY * width * depth:
            return False
        first = next(file.chunks(["classification", "number_of_returns"], 1))
        codes = class_codes(first)
        as_surveyed = file.path.suffix.lower() in (".las", ".laz") or codes.max() <= BUILDING
        has_ground = file.has_las_codes and as_surveyed and GROUND in codes
        return not (has_ground or np.any(first.fields.get("number_of_returns", 1) > 1))

    return bool(len(dataset)) and all(map(is_room, seeded_order(dataset, 0)[:_ROOMS_TRIED]))


def _derive_from_points(
    data: SegmentationData,
    samples: list[_SampledDataset],
    given: Classes | None,
    may_lack: bool,
) -> SegmentationData:
    """The `data` section with its classes and its density."""
    codes = sum((s.codes for s in samples if not s.entry.classes), np.zeros(256, np.int64))
    root = str(samples[0].entry.path or samples[0].entry.name)
    kinds = set[bool]().union(*(sampled.las for sampled in samples))
    kinds = {False} if data.sensor == "indoor" else kinds
    if given is None and len(kinds) > 1:
        raise PointmillError(
            f"{root}: some training files have LAS codes, and others a numbering of their own. If "
            "a code means the same in all, name the classes with --class. If not, list the "
            "datasets apart, each with its own `classes`."
        )
    las = given.follows_las if given else False not in kinds
    classes = given or classes_in(codes, las)
    points = np.sum([s.codes @ classes.members(s.entry.classes) for s in samples], axis=0)
    if not (may_lack and points.any()):  # a part of a benchmark, or an anchored run, gets a warning
        _check_classes(root, given, codes, points, las)

    last_phase = [c for s in samples[: len(data.train)] for c in s.file_stats.values()]
    density = data.density or max(round(_typical_density(last_phase), 2), 0.01)
    read = sum(len(s.file_stats) for s in samples)
    files = sum(len(s.dataset) for s in samples)
    if not (given or las):
        log.info("The labels are not LAS codes, so each is a class. Name them with --class.")
    _log_classes(classes, points, codes, "" if read == files else f" (in {read} of {files} files)")
    return data.updated(classes=classes.as_dict(), density=density)


def _sample_dataset(
    experiment: SegmentationExperiment,
    entry: DatasetEntry,
    dataset: Any,
    given: Classes | None,
    threads: int,
    deadline: float,
) -> _SampledDataset:
    if not len(dataset):
        raise PointmillError(f"The dataset {entry.name} is empty. Give it labelled samples.")
    layout = FieldLayout.of(experiment.data.fields, experiment.data.sensor)
    members = given.members(entry.classes) if given else None
    file_stats = {}
    codes = np.zeros(256, np.int64)
    assumptions = []
    fields = None
    labelled: dict[tuple[str, bool], Source] = {}  # one file of each kind
    with meter("Reading", len(dataset)) as bar:
        for index in seeded_order(dataset, experiment.training.seed):
            file = sample_of(dataset, index, entry.hints).file
            layout.require(layout.available(file.fields), file.name)
            file_stats[index] = collect_stats(file, threads, lambda _: bar.advance(0))
            bar.advance(1)
            codes += file_stats[index].codes
            assumptions += file.assumptions()
            fields = file.fields if fields is None and not file.label_field else fields
            if file.label_field:
                labelled.setdefault((file.path.suffix, file.has_las_codes), file)
            las = {has_las_codes(own, codes) for own in labelled.values()}
            seen = (
                len(label_codes(codes, all(las))) > 1
                if members is None
                else (codes @ members)[members.any(axis=0)].all()
            )
            if seen and time.monotonic() > deadline:
                break
    if fields is not None and not codes.any():
        raise PointmillError(
            f"{entry.path or entry.name}: the training files have no field of labels. If one of "
            f"these is it, name it with --label-field: {', '.join(fields) or 'there are none'}."
        )
    log_assumptions(assumptions)
    return _SampledDataset(entry, dataset, file_stats, las)


def _check_classes(
    root: str, given: Classes | None, codes: np.ndarray, points: np.ndarray, las: bool
) -> None:
    present = ", ".join(map(str, np.flatnonzero(codes))) or "none"
    labels = label_codes(codes, las)
    if given is not None and points.all():
        return
    if not labels and (given is None or codes.any()):
        raise PointmillError(
            f"{root}: the training files have no labels (codes found: {present}). Give files whose "
            "points are classified, such as 2 for ground and 6 for buildings. If 0 and 1 are "
            "your classes, name them with --class."
        )
    if given is not None:
        name = given.names[points.argmin()]
        raise PointmillError(
            f"{root}: no training point is in class {Classes.of({name: given.as_dict()[name]})}. "
            f"The codes found are {present}. Correct that --class, or leave it out."
        )
    if len(labels) < 2:
        raise PointmillError(
            f"{root}: every labelled training point has code {labels[0]} (codes found: {present}), "
            "which leaves nothing to tell apart. Add files with other classes, or name the "
            "classes with --class."
        )


def _typical_density(file_stats: list[FileStats]) -> float:
    """The median density over files, weighted by their points."""
    densities, points = zip(*((c.density, c.points) for c in file_stats), strict=True)
    return float(np.quantile(densities, 0.5, weights=points, method="inverted_cdf"))


def _log_classes(classes: Classes, points: np.ndarray, codes: np.ndarray, sample: str) -> None:
    log.info("Classes%s:", sample)
    for (name, own), count in zip(classes.as_dict().items(), points, strict=True):
        log.info("  %-24s %12s points", Classes.of({name: own}), f"{count:,}")
    if ignored := [code for code in np.flatnonzero(codes) if classes.index_of_code[code] < 0]:
        log.info(
            "  ignored: %s (%s points)", ", ".join(map(str, ignored)), f"{codes[ignored].sum():,}"
        )
