"""Trained networks from a bundle, a run or a checkpoint."""

from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from pointmill.config.limits import MOST_WEIGHTS
from pointmill.errors import ModelError, PointmillError
from pointmill.networks.network import Net
from pointmill.networks.table import NETWORKS, build_network
from pointmill.pipelines.run import best_checkpoint
from pointmill.runtime.bundle import Bundle, find_bundle
from pointmill.tasks.table import SPECS
from pointmill.training.checkpoint import Checkpoint


def load_network(path: Path) -> Net:
    if "://" in str(path) or str(path).startswith(("http:/", "https:/")):
        raise ModelError(f"{path}: pointmill downloads nothing. Give a bundle or a run on disk.")
    if find_bundle(path):
        bundle = Bundle.open(path)
        weights = {name: torch.from_numpy(array) for name, array in bundle.weights().items()}
        return restored(bundle.manifest.task, bundle.manifest.spec, weights, path)
    if not path.exists():
        raise ModelError(f"{path}: no such model. Give a bundle, a run or a checkpoint.")
    checkpoint = Checkpoint.load(best_checkpoint(path) if path.is_dir() else path)
    return restored(checkpoint.task, checkpoint.spec, checkpoint.weights, path)


def new_network(spec: Any, seed: int = 0) -> Net:
    """An untrained one. Its weights are counted before any memory is taken for them."""
    with torch.device("meta"):
        count = sum(weights.numel() for weights in NETWORKS[spec.network.name](spec).parameters())
    if count > MOST_WEIGHTS:
        raise PointmillError(
            f"The network would have {count:,} weights, and the limit is {MOST_WEIGHTS:,}. Lower "
            "network.widths or network.blocks."
        )
    return build_network(spec, seed)


def restored(task: str, spec: dict[str, Any], weights: dict[str, torch.Tensor], owner: Path) -> Net:
    try:
        network = new_network(SPECS[task].model_validate(spec))
        network.load_state_dict(weights)
    except (KeyError, ValidationError, RuntimeError) as error:
        raise ModelError(
            f"{owner}: its weights and settings do not make a network that this pointmill knows. "
            "Use the release that trained it."
        ) from error
    return network.eval()
