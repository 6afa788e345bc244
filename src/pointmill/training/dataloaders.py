"""The loaders of a run."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from pointmill.config.data import PHASES
from pointmill.config.experiment import Experiment
from pointmill.config.training import Training
from pointmill.config.tree import Tree
from pointmill.datasets.entries import entries, title
from pointmill.loaders import VoxelDatasetWrapper, build_dataloader
from pointmill.loaders.cache_folder import prune_cache
from pointmill.progress import log
from pointmill.training.distributed import DistributedContext
from pointmill.training.trainer import Phase


def open_loaders(
    experiment: Experiment, team: DistributedContext, ready_by: float, stack: ExitStack
) -> dict[str, list[Any]]:
    """By split. Training files not reached by `ready_by` are prepared in the background."""
    prune_cache()
    cfg = Tree.of(experiment)
    cfg.runtime = Tree(ranks=team.ranks, ready_by=ready_by, on_gpu=team.device.type == "cuda")
    loaders, points = {}, dict[str, Any]()
    for split in ("val", *(phase for phase in PHASES if getattr(experiment.data, phase))):
        built = build_dataloader(cfg, split)
        loaders[split] = built if isinstance(built, list) else [built]
        for wrapper in _wrappers(loaders[split]):
            stack.callback(getattr(wrapper, "close", lambda: None))
            side = "validation" if split == "val" else "training"
            points[side] = points.get(side, 0) + getattr(wrapper, "class_counts", 1)
    for side, counts in points.items():
        names = np.array(list(experiment.data.classes or {}))
        if absent := ", ".join(names[np.broadcast_to(counts, len(names)) == 0]):
            log.warning("The %s data has no %s. Add a file that has some.", side, absent)
    return loaders


def warn_of_unlearnt_codes(loaders: Sequence[Any]) -> None:
    """For a timed run that had to find its classes before it had read all files."""
    found = {code for w in _wrappers(loaders) for code in getattr(w, "unlearnt_codes", list)()}
    if found:
        log.warning(
            "The codes %s are only in files that were read after training began, so the model has "
            "no class for them. To learn them, train again with --steps or --class.",
            ", ".join(map(str, sorted(found))),
        )


def phases_of(settings: Training, loaders: dict[str, list[Any]]) -> list[Phase]:
    early = [name for name in PHASES if name in loaders and name != "train"]
    phases = [Phase(name, loaders[name][0], getattr(settings.phases, name)) for name in early]
    return [*phases, Phase("train", loaders["train"][0], 1 - sum(p.share for p in phases))]


def datasets_of(loaders: Mapping[str, Sequence[Any]]) -> list[Any]:
    """Those of all splits, in the order of the loaders."""
    return [getattr(w, "dataset", w) for own in loaders.values() for w in _wrappers(own)]


def sample_names(experiment: Experiment, split: str, loaders: Sequence[Any]) -> list[str]:
    names: list[str] = []
    for entry, wrapper in zip(entries(Tree.of(experiment), split), _wrappers(loaders), strict=True):
        dataset = getattr(wrapper, "dataset", wrapper)
        names += getattr(dataset, "names", [f"{title(entry)}: {len(dataset)} samples"])
    return names


def _wrappers(loaders: Sequence[Any]) -> list[Any]:
    """Those that were built from `data_wrapper`, one for each dataset."""
    outer = [w for loader in loaders for w in getattr(loader.dataset, "datasets", [loader.dataset])]
    return [w.dataset if isinstance(w, VoxelDatasetWrapper) else w for w in outer]
