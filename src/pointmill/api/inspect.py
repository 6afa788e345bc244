"""Telling what a path holds, and describing clouds, datasets, configs and runs."""

from pathlib import Path
from typing import Any

from pointmill.api.inspect_model import describe_model, find_model
from pointmill.compat.dialects import translate
from pointmill.config.documents import CONFIG_SUFFIXES, read_layers
from pointmill.config.stacking import experiment_of, stack
from pointmill.datasets import DATASET_REGISTRY
from pointmill.datasets.entries import task_at, task_of
from pointmill.formats.source import Hints
from pointmill.segmentation.inspection import describe_cloud
from pointmill.tasks import get_task
from pointmill.training.run_folder import CHECKPOINTS, CONFIG, SPLIT

Description = dict[str, Any]


def describe(path: Path, hints: Hints, trust: bool) -> Description:
    """Describe a run, a model, a dataset, a config or a cloud, whichever `path` holds."""
    if (path / SPLIT).is_file():
        return _run(path)
    if model := find_model(path):
        return describe_model(model, trust)
    if path.is_dir():
        return get_task(task_at(path)).describe_dataset(path, hints)
    if path.suffix.lower() in CONFIG_SUFFIXES:
        return {"kind": "config", **_config(path)}
    return describe_cloud(path, hints)


def _config(path: Path) -> Description:
    """Describe a config.

    Another tool's is shown as we would run it or, if we lack some of it, as it is.
    """
    layers = read_layers(path)
    if (translation := translate(layers, {}, DATASET_REGISTRY.names())) is None:
        return dict(experiment_of(stack(layers, {}, task_of)).model_dump(mode="json"))
    head = {"dialect": translation.dialect, "trainable": not translation.lacking}
    if translation.lacking:
        return {**head, "lacking": translation.lacking, "content": translation.document}
    notes = {"without_effect": translation.without_effect, "differences": translation.differences}
    return {**head, **notes, **stack([(path, translation.settings)])}


def _run(folder: Path) -> Description:
    return {
        "kind": "run",
        "model": describe_model(model, trust=False) if (model := find_model(folder)) else None,
        "checkpoints": sorted(path.name for path in (folder / CHECKPOINTS).glob("*.pt")),
        "config": _config(folder / CONFIG),
    }
