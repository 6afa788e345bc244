"""Trained networks from a bundle, a run or a checkpoint, and starting a new one from them."""

from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from pointmill.errors import ModelError, PointmillError
from pointmill.networks.layers import Segmenter
from pointmill.networks.table import build_network
from pointmill.pipelines.run import best_checkpoint
from pointmill.progress import log
from pointmill.runtime.bundle import Bundle, find_bundle
from pointmill.tasks.segmentation.spec import SegmentationSpec
from pointmill.training.checkpoint import Checkpoint

_CLASS_LAYER = ("head.classes.weight", "head.classes.bias")


def load_network(path: Path) -> Segmenter:
    if "://" in str(path) or str(path).startswith(("http:/", "https:/")):
        raise ModelError(f"{path}: pointmill downloads nothing. Give a bundle or a run on disk.")
    if find_bundle(path):
        bundle = Bundle.open(path)
        weights = {name: torch.from_numpy(array) for name, array in bundle.weights().items()}
        return restored(SegmentationSpec.of(bundle).model_dump(), weights, path)
    if not path.exists():
        raise ModelError(f"{path}: no such model. Give a bundle, a run or a checkpoint.")
    checkpoint = Checkpoint.load(best_checkpoint(path) if path.is_dir() else path)
    return restored(checkpoint.spec, checkpoint.weights, path)


def restored(spec: dict[str, Any], weights: dict[str, torch.Tensor], owner: Path) -> Segmenter:
    try:
        network = build_network(SegmentationSpec.model_validate(spec))
        network.load_state_dict(weights)
    except (ValidationError, RuntimeError) as error:
        raise ModelError(
            f"{owner}: its weights and settings do not make a network that this pointmill knows. "
            "Use the release that trained it."
        ) from error
    return network.eval()


def settings_of(spec: SegmentationSpec) -> dict[str, Any]:
    """Those that weights are tied to, as defaults for a run that starts from them."""
    data = spec.model_dump(mode="json", include={"sensor", "voxel_size", "scales", "fields"})
    return {"data": data, "network": spec.network.model_dump(mode="json")}


def transfer(source: Segmenter, target: Segmenter) -> None:
    """Copy all weights. A class takes those of the class with its name or, failing that, a code."""
    old, new = source.spec, target.spec
    weights, fresh = source.state_dict(), target.state_dict()
    used = [{name for name, use in spec.fields if use != "unused"} for spec in (old, new)]
    tied = [(spec.network, spec.sensor, spec.scales > 1) for spec in (old, new)]
    if tied[0] != tied[1] or used[0] != used[1]:
        raise PointmillError(
            f"The model to start from is a {old.network.name} of widths {list(old.network.widths)} "
            f"for {old.sensor} scans, with {', '.join(sorted(used[0])) or 'no fields'}. Leave "
            "network, data.sensor, data.scales and data.fields as it has them, or leave out --init."
        )
    names, scheme = [name.casefold() for name in old.classes], old.scheme
    unseen = []
    for row, (name, codes) in enumerate(new.classes.items()):
        known = (
            names.index(name.casefold())
            if name.casefold() in names
            else scheme.index_of_code[codes[0]]
        )
        unseen += [name] * int(known < 0)
        for key in _CLASS_LAYER if known >= 0 else ():
            fresh[key][row] = weights[key][known]
    target.load_state_dict(weights | {key: fresh[key].clone() for key in _CLASS_LAYER})
    if unseen:
        log.info("New to the model that training starts from: %s", ", ".join(unseen))
