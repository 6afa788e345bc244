"""The data of a run: its loaders, its phases, and what identifies its files."""

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from pointmill.config.data import PHASES
from pointmill.config.experiment import Experiment
from pointmill.datasets.entries import dataset_entries, title
from pointmill.errors import reading_path
from pointmill.loaders.building import build_loaders
from pointmill.loaders.cache_folder import prune_cache
from pointmill.loaders.context import LoaderContext
from pointmill.loaders.voxels import VoxelDatasetWrapper
from pointmill.progress import log
from pointmill.storage import checksum
from pointmill.training.distributed import DistributedContext
from pointmill.training.trainer import Phase

_PREPARING_FRACTION = 0.1  # of a time budget, before training must start
_MOST_HASHED = 2**29  # bytes, so that a run on a large survey still starts at once


@dataclass(frozen=True)
class RunData:
    """The loaders of `val` and of each training phase that has datasets."""

    experiment: Experiment
    loaders: Mapping[str, Sequence[DataLoader[Any]]]  # by split

    def wrappers(self, split: str) -> list[Any]:
        """The wrappers that were built from `data_wrapper`, one for each dataset."""
        return _wrappers(self.loaders[split])

    def datasets(self) -> list[Any]:
        """The datasets of all splits, without their wrappers."""
        return [getattr(w, "dataset", w) for split in self.loaders for w in self.wrappers(split)]

    def phases(self) -> list[Phase]:
        fractions = self.experiment.training.phases
        names = [name for name in PHASES if name in self.loaders and name != "train"]
        early = [Phase(name, self.loaders[name][0], getattr(fractions, name)) for name in names]
        rest = 1 - sum(phase.fraction for phase in early)
        return [*early, Phase("train", self.loaders["train"][0], rest)]

    def sample_names(self) -> dict[str, list[str]]:
        """The names of each split's samples, as `split.json` has them."""
        names: dict[str, list[str]] = {split: [] for split in self.loaders}
        for split, listed in names.items():
            entries = dataset_entries(self.experiment.data, split)
            for entry, wrapper in zip(entries, self.wrappers(split), strict=True):
                dataset = getattr(wrapper, "dataset", wrapper)
                listed += getattr(dataset, "names", [f"{title(entry)}: {len(dataset)} samples"])
        return names

    def fingerprints(self) -> dict[str, str]:
        """The size of each file and, for the first ones, a checksum. A fresh copy has the same."""
        fingerprints, room = {}, _MOST_HASHED
        for path in dict.fromkeys(chain.from_iterable(map(_files_of, self.datasets()))):
            with reading_path(path):
                size = path.stat().st_size
            room -= size
            fingerprints[str(path)] = f"{size} {checksum(path) if room >= 0 else ''}"
        return fingerprints


def open_data(experiment: Experiment, dist: DistributedContext, stack: ExitStack) -> RunData:
    """Build the loaders, which `stack` closes.

    In a timed run, training files that are not ready in time are prepared in the background.
    """
    deadline = time.monotonic() + _PREPARING_FRACTION * (experiment.training.time or math.inf)
    context = LoaderContext(dist.ranks, deadline, on_gpu=dist.device.type == "cuda")
    prune_cache()
    loaders, class_counts = {}, dict[str, Any]()
    for split in ("val", *(phase for phase in PHASES if getattr(experiment.data, phase))):
        loaders[split] = build_loaders(experiment, split, context)
        side = "validation" if split == "val" else "training"
        for wrapper in _wrappers(loaders[split]):
            stack.callback(getattr(wrapper, "close", lambda: None))
            class_counts[side] = class_counts.get(side, 0) + getattr(wrapper, "class_counts", 1)
    names = np.array(list(experiment.data.classes or {}))
    for side, counts in class_counts.items():
        if absent := ", ".join(names[np.broadcast_to(counts, len(names)) == 0]):
            log.warning("The %s data has no %s. Add a file that has some.", side, absent)
    return RunData(experiment, loaders)


def permission_sources(datasets: Iterable[Any]) -> list[Path]:
    """One file or folder for each kind of permissions that the data has.

    Pictures of the data must be no more open than these.
    """
    kinds = {}
    for dataset in datasets:
        paths = _files_of(dataset)
        if root := getattr(getattr(dataset, "entry", None), "path", None):
            within = (Path(root).glob(pattern) for pattern in ("*", "*/*", "*/*/*"))
            paths = [Path(root), *(paths or chain.from_iterable(within))]
        for path in {*paths, *(path.parent for path in paths[1:])}:
            with suppress(OSError):
                status = path.stat()
                kinds[status.st_mode, status.st_gid] = path
    return list(kinds.values())


def _files_of(dataset: Any) -> list[Path]:
    """A dataset's `paths` or, failing those, such of its `names` as are files."""
    names = getattr(dataset, "paths", None) or getattr(dataset, "names", [])
    return [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113 (any name will do)


def _wrappers(loaders: Sequence[DataLoader[Any]]) -> list[Any]:
    outer = [w for loader in loaders for w in getattr(loader.dataset, "datasets", [loader.dataset])]
    return [w.dataset if isinstance(w, VoxelDatasetWrapper) else w for w in outer]
