"""Telling what a path holds, and describing clouds, datasets, configs and runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.cli.inspection.frames import describe_frames
from pointmill.cli.inspection.models import describe_model, find_model
from pointmill.config.documents import CONFIG_SUFFIXES, read_layers
from pointmill.config.loading import translate
from pointmill.config.stacking import DEFAULT_TASK, experiment_of, stack
from pointmill.datasets import DATASET_REGISTRY
from pointmill.datasets.census import Census, take_census
from pointmill.datasets.entries import task_at, task_of
from pointmill.datasets.layouts import files_by_split
from pointmill.errors import LabelError, PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.finding import find_clouds
from pointmill.formats.source import Hints, Source, tell_assumptions
from pointmill.pipelines.run import CHECKPOINTS, CONFIG, SPLIT
from pointmill.progress import log, meter
from pointmill.threads import allowed_cores

Description = dict[str, Any]


def describe(path: Path, hints: Hints, trust: bool) -> Description:
    if (path / SPLIT).is_file():
        return _run(path)
    if model := find_model(path):
        return describe_model(model, trust)
    if path.is_dir():
        describers = {DEFAULT_TASK: _dataset, "detection": describe_frames}
        return describers[task_at(path)](path, hints)
    if path.suffix.lower() in CONFIG_SUFFIXES:
        return {"kind": "config", **_config(path)}
    return _cloud(path, hints)


def _config(path: Path) -> Description:
    """Another tool's is shown as we would run it or, if we lack some of it, as it is."""
    layers = read_layers(path)
    if (translation := translate(layers, {}, DATASET_REGISTRY.names())) is None:
        return dict(experiment_of(stack(layers, {}, task_of)).model_dump(mode="json"))
    head = {"dialect": translation.dialect, "trainable": not translation.lacking}
    if translation.lacking:
        return {**head, "lacking": translation.lacking, "content": translation.document}
    notes = {"without_effect": translation.without_effect, "differences": translation.differences}
    return {**head, **notes, **stack([(path, translation.settings)])}


def _cloud(path: Path, hints: Hints) -> Description:
    file = open_cloud(path, hints)
    with meter("Reading", file.count, "points") as bar:
        census = _count(file, bar.advance)
    tell_assumptions(file.assumptions())
    return {
        "kind": "cloud",
        "format": file.reader.format,
        "crs": file.crs.name,
        "units": {"horizontal": file.units.horizontal.name, "vertical": file.units.vertical.name},
        "up": file.up,
        **_totals([census]),
        "density": round(census.density, 2),
        "fields": list(file.reader.fields),
        "label_field": file.label_field,
        "las_codes": file.has_las_codes,
    }


def _count(file: Source, advance: Callable[[int], None]) -> Census:
    """A field that only sounds like labels must not keep a file from being described."""
    try:
        return take_census(file, allowed_cores(), advance)
    except LabelError as error:
        log.warning("%s", error)
        file.label_field = None
        return take_census(file, allowed_cores(), advance)


def _dataset(root: Path, hints: Hints) -> Description:
    splits = files_by_split(root) or {"all": find_clouds([root])}
    censuses: dict[str, list[Census]] = {name: [] for name in splits}
    failed, schemes = {}, set()
    with meter("Reading", sum(map(len, splits.values()))) as bar:
        for name, paths in splits.items():
            for path in paths:
                try:
                    censuses[name].append(_count(file := open_cloud(path, hints), lambda _: None))
                    schemes.add(file.has_las_codes if file.label_field else None)
                except PointmillError as error:
                    log.error("%s", error)
                    failed[str(path)] = str(error)
                bar.advance(1)
    everything = [census for split in censuses.values() for census in split]
    description = {"kind": "dataset", "files": len(everything), **_totals(everything)}
    if "all" not in splits:
        description["splits"] = {n: {"files": len(c), **_totals(c)} for n, c in censuses.items()}
    return {**description, "las_codes": schemes - {None} == {True}, "failed": failed}


def _totals(censuses: list[Census]) -> Description:
    codes = sum((census.codes for census in censuses), np.zeros(256, np.int64))
    corners = [corner for c in censuses if c.bounds is not None for corner in c.bounds]
    return {
        "points": sum(census.points for census in censuses),
        "bounds": [f(corners, axis=0).tolist() for f in (np.min, np.max)] if corners else None,
        "codes": {str(code): int(codes[code]) for code in np.flatnonzero(codes)},
    }


def _run(folder: Path) -> Description:
    return {
        "kind": "run",
        "model": describe_model(model, trust=False) if (model := find_model(folder)) else None,
        "checkpoints": sorted(path.name for path in (folder / CHECKPOINTS).glob("*.pt")),
        "config": _config(folder / CONFIG),
    }
