"""The first step of every task's plan."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pointmill.config.data import SPLITS
from pointmill.config.experiment import DEFAULT_TIME, Experiment
from pointmill.config.training import LENGTHS
from pointmill.config.tree import INHERITED, Tree, assign
from pointmill.datasets import DATASET_REGISTRY
from pointmill.datasets.entries import entries
from pointmill.errors import PointmillError
from pointmill.runtime.bundle import is_built_in


def complete_request(request: Mapping[str, Any]) -> tuple[Tree, Mapping[str, Any]]:
    """With its datasets listed, paths absolute and a length; and its first dataset's defaults."""
    asked = Tree.of({key: request[key] for key in Experiment.model_fields if key in request})
    listed = {split: entries(asked, split) for split in SPLITS}
    if not listed["train"]:
        raise PointmillError("There is no data to train on. Give data.path or data.train.")
    listed["val"] = listed["val"] or listed["train"]
    for split, own in listed.items():
        for entry in own:
            entry.path = entry.path and _absolute(entry.path)
        assign(asked, f"data.{split}", own)
    for key in ("data.path", "training.init"):
        if asked.at(key) and not (key == "training.init" and is_built_in(Path(asked.at(key)))):
            assign(asked, key, _absolute(asked.at(key)))
    if not any(asked.at(f"training.{length}") for length in LENGTHS):
        assign(asked, "training.time", DEFAULT_TIME)
    if isinstance(asked.at("data.classes"), Mapping):
        asked.data.classes[INHERITED] = False

    name = listed["train"][0].name
    dataset = (
        getattr(DATASET_REGISTRY.get(name), "defaults", {}) if name in DATASET_REGISTRY else {}
    )
    return asked, dataset


def _absolute(path: str) -> str:
    """So that the saved config holds wherever it is used from."""
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111
