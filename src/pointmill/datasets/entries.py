"""The datasets that a config lists for a split."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pointmill.config.data import SPLITS, DatasetEntry, Files, spelt_out
from pointmill.config.settings import validate
from pointmill.config.tree import Tree
from pointmill.datasets import DATASET_REGISTRY
from pointmill.errors import PointmillError, UnknownNameError
from pointmill.formats.semantic_kitti import sequences_in


def entries(cfg: Tree, split: str) -> list[Tree]:
    """Each has a name, and what `data` says for all. With no lists, `data.path` serves."""
    if split not in SPLITS:
        raise PointmillError(f"Unknown split {split!r}. Use one of: {', '.join(SPLITS)}.")
    listed = cfg.at(f"data.{split}", [])
    if split in ("train", "val", "test") and not any(cfg.at(f"data.{name}") for name in SPLITS):
        listed = [{}] if cfg.at("data.path") else []
    return [_completed(cfg, entry) for entry in (listed if isinstance(listed, list) else [listed])]


def build_dataset(cfg: Tree, entry: Tree, split: str) -> tuple[Tree, Any]:
    """The dataset, and the config that it was given, whose `dataset` is its own entry."""
    own = Tree({**cfg, "dataset": Tree({**_mapping(cfg.get("dataset")), **entry})})
    try:
        factory = DATASET_REGISTRY.get(entry.name)
    except UnknownNameError as error:
        remedy = f" For the folder, write {entry.name}/." * Path(entry.name).is_dir()
        raise UnknownNameError(f"{error}{remedy}") from None
    return own, factory(own, split)


def own_entry(cfg: Any) -> DatasetEntry:
    """For a dataset or wrapper, also one that was built by hand from a config with no `dataset`."""
    tree = Tree.of(cfg)
    entry = _completed(tree, tree.get("dataset") or {})
    return validate(
        DatasetEntry, {k: v for k, v in entry.items() if k in DatasetEntry.model_fields}
    )


def root_of(entry: DatasetEntry) -> Path:
    if entry.path is None:
        raise PointmillError(f"The dataset {entry.name} has no path. Add data.path=FOLDER.")
    if not (root := Path(entry.path).expanduser()).exists():
        raise PointmillError(f"{root}: no such folder. Give a folder of labelled files.")
    return root


def title(entry: Tree) -> str:
    return f"{entry.name} {entry.get('path') or ''}".strip()


def _completed(cfg: Tree, given: Any) -> Tree:
    own = {key: value for key, value in _mapping(spelt_out(given)).items() if value is not None}
    entry = Tree.of({**{key: cfg.at(f"data.{key}") for key in Files.model_fields}, **own})
    if "name" not in entry:
        scans = entry.path and sequences_in(Path(entry.path).expanduser())
        entry.name = "SemanticKITTI" if scans else "Folder"
    return entry


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
