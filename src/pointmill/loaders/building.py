"""The datasets and loaders that a config describes."""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from pointmill.config.data import PHASES
from pointmill.config.experiment import Loading
from pointmill.config.limits import MOST_EPOCH_SAMPLES
from pointmill.config.settings import validate
from pointmill.config.tree import Tree
from pointmill.datasets.entries import build_dataset, entries, task_of, title
from pointmill.errors import PointmillError
from pointmill.loaders.ranks import Ranks
from pointmill.loaders.sampling import Mixture, ShuffledDraws, ordered_share
from pointmill.progress import log
from pointmill.registry import Registry
from pointmill.tasks import DEFAULT_TASK, get_task

DATASETWRAPPER_REGISTRY = Registry(
    "dataset wrapper",
    "pointmill.wrappers",
    {
        "DetectionWrapper": "pointmill.detection.train.wrapper:DetectionWrapper",
        "SegmentationWrapper": "pointmill.segmentation.train.wrapper:SegmentationWrapper",
        "VoxelDatasetWrapper": "pointmill.loaders.voxels:VoxelDatasetWrapper",
    },
)


def get_dataset(cfg: Any, split: str) -> Any:
    """One `ConcatDataset` for `warmup`, `pretrain` or `train`, and a list for `val` or `test`.

    `cfg` is a mapping or an OmegaConf object.
    """
    tree = Tree.of(cfg)
    if not (listed := entries(tree, split)):
        raise PointmillError(f"The split {split} has no dataset. List one under data.{split}.")
    kind = get_task(tree.at("task") or task_of(tree) or DEFAULT_TASK).experiment
    name = tree.at("data_wrapper", kind.model_fields["data_wrapper"].default)
    if isinstance(name, Mapping) and not (name := name.get(split)):
        raise PointmillError(f"data_wrapper has no wrapper for {split}. Add one.")
    plan = getattr(DATASETWRAPPER_REGISTRY.get(name), "plan", None)
    if plan and "runtime" not in tree:  # in a run, the plan is made already
        tree = Tree.of({**tree, **Tree.of(plan(tree, _ranks(tree).threads))})
        listed = entries(tree, split)

    wrapped = []
    for entry in listed:
        own, dataset = build_dataset(tree, entry, split)
        if len(dataset):
            dataset = DATASETWRAPPER_REGISTRY.get(name)(own, dataset, split=split)
        if not len(dataset):
            raise PointmillError(
                f"The dataset {title(entry)} is empty in the split {split}. Give it labelled "
                f"samples, or take it out of data.{split}."
            )
        if tree.at("data.use_voxel"):
            dataset = DATASETWRAPPER_REGISTRY.get("VoxelDatasetWrapper")(own, dataset)
        wrapped.append(dataset)
    if split in PHASES and (samples := sum(map(len, wrapped))) > MOST_EPOCH_SAMPLES:
        raise PointmillError(
            f"An epoch of {split} would have {samples:,} samples, and the limit is "
            f"{MOST_EPOCH_SAMPLES:,}. Lower training.crops_per_file or the datasets' weights."
        )
    if _ranks(tree).rank == 0:
        _log_sizes(split, list(map(title, listed)), list(map(len, wrapped)))
    return Mixture(wrapped, _ranks(tree).threads) if split in PHASES else wrapped


def build_dataloader(cfg: Any, split: str = "train") -> Any:
    """One loader or, for `val` or `test` with several datasets, a list of them."""
    tree = Tree.of(cfg)
    given = {key: tree.at(f"dataloader.{key}") for key in Loading.model_fields}
    given = {key: value for key, value in given.items() if value is not None}
    loading = validate(Loading, given, lambda key: "dataloader.")
    datasets, ranks = get_dataset(tree, split), _ranks(tree)
    seed = tree.at("training.seed", tree.at("seed", tree.at("rng_seed", 0)))

    def loader(dataset: Any, collating: Any, **order: Any) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            collate_fn=getattr(collating, "collate_fn", None),
            num_workers=loading.num_workers,
            persistent_workers=loading.num_workers > 0,
            worker_init_fn=_leave_process_group,
            pin_memory=tree.at("runtime.on_gpu", torch.cuda.is_available()),
            generator=torch.Generator().manual_seed((seed + ranks.rank) % 2**64),
            **order,
        )

    if split in PHASES:
        size = loading.batchsize
        sampler = ShuffledDraws(datasets, size, seed, ranks)
        return loader(
            datasets, datasets.datasets[0], batch_size=size, sampler=sampler, drop_last=True
        )
    size = loading.batchsize_eval or loading.batchsize
    shares = [ordered_share(d, size, ranks) if ranks.size > 1 else None for d in datasets]
    loaders = [
        loader(d, d, batch_size=size, sampler=s) for d, s in zip(datasets, shares, strict=True)
    ]
    return loaders if len(loaders) > 1 else loaders[0]


def _ranks(tree: Tree) -> Ranks:
    return tree.at("runtime.ranks") or Ranks.current()


def _leave_process_group(worker: int) -> None:
    """Ctrl-C must reach only the trainer, which needs its workers to finish the step."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _log_sizes(split: str, titles: Sequence[str], sizes: Sequence[int]) -> None:
    width = max(map(len, titles))
    rows = [
        f"  {t:<{width}} {n:>9,} {n / sum(sizes):>7.1%}" for t, n in zip(titles, sizes, strict=True)
    ]
    for line in (f"Samples for {split}:", *rows):
        log.info("%s", line)
