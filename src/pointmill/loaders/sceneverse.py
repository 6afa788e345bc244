"""SceneVerse's loader interface, as an adapter over `building` for configs that are mappings."""

from typing import Any

from pointmill.config.data import PHASES
from pointmill.config.experiment import Loading
from pointmill.config.settings import validate
from pointmill.config.tree import Tree
from pointmill.datasets.entries import build_dataset, entries, task_of, title
from pointmill.errors import PointmillError
from pointmill.loaders.building import (
    DATASETWRAPPER_REGISTRY,
    context_of,
    default_wrapper,
    loaders_over,
    wrap_datasets,
    wrapper_name,
)
from pointmill.loaders.context import Ranks
from pointmill.tasks import DEFAULT_TASK, get_task


def get_dataset(cfg: Any, split: str) -> Any:
    """One `ConcatDataset` for `warmup`, `pretrain` or `train`, and a list for `val` or `test`.

    `cfg` is a mapping or an OmegaConf object.
    """
    datasets = _wrapped_datasets(Tree.of(cfg), split, context_of(cfg).ranks)
    return datasets[0] if split in PHASES else datasets


def build_dataloader(cfg: Any, split: str = "train") -> Any:
    """One loader or, for `val` or `test` with several datasets, a list of them."""
    tree, context = Tree.of(cfg), context_of(cfg)
    given = {key: tree.at(f"dataloader.{key}") for key in Loading.model_fields}
    given = {key: value for key, value in given.items() if value is not None}
    settings = validate(Loading, given, lambda key: "dataloader.")
    seed = tree.at("training.seed", tree.at("seed", tree.at("rng_seed", 0)))
    datasets = _wrapped_datasets(tree, split, context.ranks)
    loaders = loaders_over(datasets, split, settings, seed, context)
    return loaders if len(loaders) > 1 else loaders[0]


def _wrapped_datasets(tree: Tree, split: str, ranks: Ranks) -> list[Any]:
    if not entries(tree, split):
        raise PointmillError(f"The split {split} has no dataset. List one under data.{split}.")
    kind = get_task(tree.at("task") or task_of(tree) or DEFAULT_TASK).experiment
    name = wrapper_name(tree.at("data_wrapper", default_wrapper(kind)), split)
    if plan := getattr(DATASETWRAPPER_REGISTRY.get(name), "plan", None):
        tree = Tree.of({**tree, **Tree.of(plan(tree, ranks.threads))})
    listed = ((title(entry), *build_dataset(tree, entry, split)) for entry in entries(tree, split))
    return wrap_datasets(name, listed, split, ranks, tree if tree.at("data.use_voxel") else None)
