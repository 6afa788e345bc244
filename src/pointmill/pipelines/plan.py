"""Defaults from the data: classes, voxel size and split."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointmill.cloud import NOISE_CODES
from pointmill.config.classes import Classes, classes_in, label_codes
from pointmill.config.experiment import Experiment
from pointmill.datasets.census import Census, take_census
from pointmill.datasets.folder import Part, Split, split_by_place, training_files
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.source import Source, tell_assumptions
from pointmill.progress import log, meter
from pointmill.tasks.segmentation.fields import FieldLayout
from pointmill.tasks.segmentation.spec import SegmentationSpec, context_cell_for, voxel_size_for


@dataclass(frozen=True)
class Plan:
    experiment: Experiment  # with nothing left to derive
    spec: SegmentationSpec
    split: Split  # in the order in which to read its files

    @property
    def skipped_codes(self) -> list[int]:
        """Noise stays away from the network, as in prediction, unless a class names it."""
        return [code for code in NOISE_CODES if self.spec.scheme.index_of_code[code] < 0]


def make_plan(experiment: Experiment, threads: int, deadline: float) -> Plan:
    """Read the training files in a seeded order, stopping at `deadline` if all classes are seen."""
    data, root = experiment.data, Path(experiment.data.path)
    given = Classes.of(data.classes) if data.classes else None
    if given is not None and len(given) < 2:
        raise PointmillError(
            f"One class ({given}) leaves nothing to tell apart. Add another, such as other=1,5."
        )
    hints = data.hints
    files, val_files = ([open_cloud(p, hints) for p in paths] for paths in training_files(root))
    layout = FieldLayout(data.fields)
    for file in files + val_files:
        layout.require(layout.available(file.fields), file.name)
    if not any(file.label_field for file in files):
        raise PointmillError(
            f"{root}: the training files have no field of labels. If one of these is it, name it "
            f"with --label-field: {', '.join(files[0].fields) or 'there are only coordinates'}."
        )
    tell_assumptions(files + val_files)
    rng = np.random.default_rng(experiment.training.seed)
    files = [files[i] for i in rng.permutation(len(files))]

    censuses = _take_censuses(files, given, threads, deadline)
    codes = np.sum([census.codes for census in censuses.values()], axis=0)
    classes = _check_classes(root, given, codes)
    density = _typical_density(list(censuses.values()))
    voxel_size = data.voxel_size or voxel_size_for(density)
    if val_files:
        val = [Part(val_files[i]) for i in rng.permutation(len(val_files))]
        split = Split([Part(file) for file in files], val, "as the folders say")
    else:
        split = split_by_place(files, {p: classes.totals(c.codes) for p, c in censuses.items()})

    spec = SegmentationSpec(
        classes=classes.as_dict(),
        fields=data.fields,
        density=round(density, 2),
        voxel_size=voxel_size,
        levels=len(experiment.network.widths),
        neighbours=experiment.network.neighbours,
        context_cell=context_cell_for(voxel_size),
    )
    sample = "" if len(censuses) == len(files) else f" (in {len(censuses)} of {len(files)} files)"
    _report(spec, split, codes, sample)
    derived = {"data.classes": spec.classes, "data.voxel_size": voxel_size}
    return Plan(experiment.override({**derived, "data.path": str(root.absolute())}), spec, split)


def _take_censuses(
    files: list[Source], given: Classes | None, threads: int, deadline: float
) -> dict[Path, Census]:
    censuses, codes = {}, np.zeros(256, np.int64)
    with meter("Reading", sum(file.count for file in files), "points") as bar:
        for file in files:
            censuses[file.path] = census = take_census(file, threads, bar.advance)
            codes += census.codes
            complete = given.totals(codes).all() if given else len(label_codes(codes)) > 1
            if complete and time.monotonic() > deadline:
                break
    return censuses


def _check_classes(root: Path, given: Classes | None, codes: np.ndarray) -> Classes:
    found = ", ".join(map(str, np.flatnonzero(codes))) or "none"
    labels = label_codes(codes)
    if given is not None and given.totals(codes).all():
        return given
    if not labels:
        raise PointmillError(
            f"{root}: the training files have no labels (codes found: {found}). Give files whose "
            "points are classified, such as 2 for ground and 6 for buildings. If 0 and 1 are "
            "your classes, name them with --class."
        )
    if given is not None:
        name = given.names[given.totals(codes).argmin()]
        raise PointmillError(
            f"{root}: no training point is in class {Classes.of({name: given.as_dict()[name]})}. "
            f"The codes found are {found}. Correct that --class, or leave it out."
        )
    if len(labels) < 2:
        raise PointmillError(
            f"{root}: every training point has code {labels[0]}, which leaves nothing to tell "
            "apart. Add files with other classes."
        )
    return classes_in(codes)


def _typical_density(censuses: list[Census]) -> float:
    """The median over files, weighted by their points."""
    densities, points = zip(*((c.density, c.points) for c in censuses), strict=True)
    return float(np.quantile(densities, 0.5, weights=points, method="inverted_cdf"))


def _report(spec: SegmentationSpec, split: Split, codes: np.ndarray, sample: str) -> None:
    log.info("Classes%s:", sample)
    for (name, own), points in zip(spec.classes.items(), spec.scheme.totals(codes), strict=True):
        log.info("  %-24s %12s points", Classes.of({name: own}), f"{points:,}")
    if ignored := [code for code in np.flatnonzero(codes) if spec.scheme.index_of_code[code] < 0]:
        log.info(
            "  ignored: %s (%s points)", ", ".join(map(str, ignored)), f"{codes[ignored].sum():,}"
        )
    log.info("Voxel size: %g m, for %.3g points per square metre", spec.voxel_size, spec.density)
    log.info(
        "Split: %d training and %d validation files; %s",
        len(split.train),
        len(split.val),
        split.rule,
    )
