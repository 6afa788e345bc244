"""The `train` command: from its arguments to a `TrainRequest`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from pointmill import extras
from pointmill.compat.dialects import read_request
from pointmill.config.classes import ClassesLike
from pointmill.config.data import crs_text
from pointmill.config.documents import CONFIG_SUFFIXES
from pointmill.datasets import DATASET_REGISTRY
from pointmill.datasets.entries import task_of
from pointmill.progress import collecting_warnings
from pointmill.training.launcher import launch_training
from pointmill.training.plug_ins import NetworkLike, PlugIn, PlugIns
from pointmill.training.run_folder import Run, TrainRequest

PathLike = str | os.PathLike[str]


def train(
    data: PathLike | Sequence[PathLike] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str],
    classes: ClassesLike | Mapping[str, Sequence[str]] | Sequence[str] | None = None,
    time: str | float | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    init: str | os.PathLike[str] | None = None,
    fixes: str | os.PathLike[str] | None = None,
    device: str | None = None,
    processes: int = 1,
    label_field: str | None = None,
    units: str | None = None,
    up: str | None = None,
    crs: object = None,
    columns: str | Sequence[str] | None = None,
    settings: Mapping[str, object] | None = None,
    network: NetworkLike | None = None,
    loss: PlugIn | None = None,
    transforms: Sequence[PlugIn] | None = None,
    callbacks: Sequence[object] | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Run:
    """Train on a folder of labelled files, and leave the best weights as a bundle.

    `data` may also be a config: a YAML file of ours, Open3D-ML's or Paddle3D's, or a mapping.

    `classes` maps each name to its codes, the first of which is the one written; for detection
    it maps each to its names in the data, or is a list of names. `time`, such as
    `"5m"` or a number of seconds, includes reading the data; a run given in `steps` or `epochs`
    repeats exactly. `settings` changes any key of the config, as in `{"data.voxel_size": 0.5}`.
    `up` is the axis that points up, and `crs` the CRS of files that state none.

    With `fixes`, a file of corrections, the model `init` learns from those. `data` is then tiles
    that need no labels, as files, folders or globs.

    `network`, `loss` and `transforms` are registered names, or your own classes and functions.
    `callbacks` are objects with any of `on_start`, `on_step`, `on_validation` and `on_end`.
    """
    began = monotonic()
    extras.require("train", "Training")
    arguments = {
        "data.classes": classes or None,
        "data.label_field": label_field,
        "data.units": units,
        "data.up": up,
        "data.crs": crs_text(crs),
        "data.columns": columns,
        "training.time": time,
        "training.steps": steps,
        "training.epochs": epochs,
        "training.seed": seed,
        "training.init": init and os.fspath(init),
        "training.fixes": fixes and os.fspath(fixes),
    }
    given = {**(settings or {}), **{k: v for k, v in arguments.items() if v is not None}}
    plug_ins = PlugIns.of(network, loss, transforms, callbacks)
    with plug_ins.registered(), collecting_warnings() as said:
        given |= plug_ins.settings
        merged = read_request(_as_config(data), given, DATASET_REGISTRY.names(), task_of)
    request = TrainRequest(
        merged, Path(out), device, resume, overwrite, began, processes, plug_ins, said
    )
    return launch_training(request)  # each process then runs `training.worker.run_training`


def _as_config(data: PathLike | Sequence[PathLike] | Mapping[str, Any]) -> Path | Mapping[str, Any]:
    if isinstance(data, Mapping):
        return data
    if not isinstance(data, str | os.PathLike):
        return {"data": {"train": [{"path": os.fspath(path)} for path in data]}}
    if Path(data).suffix.lower() in CONFIG_SUFFIXES:
        return Path(data)
    return {"data": {"path": os.fspath(data)}}
