"""The datasets that a config lists for a split."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pointmill.config.data import PHASES, SPLITS, DatasetEntry, Files, spelt_out
from pointmill.config.settings import validate
from pointmill.config.tree import Tree
from pointmill.datasets import DATASET_REGISTRY
from pointmill.errors import PointmillError, UnknownNameError
from pointmill.tasks import DEFAULT_TASK, TASKS, get_task


def dataset_at(root: Path) -> str:
    """The name of the dataset that has this layout."""
    with suppress(OSError):
        if (root := root.expanduser()).is_dir():
            layouts = (item for task in TASKS for item in get_task(task).layouts.items())
            return next((name for name, fits in layouts if fits(root)), "Folder")
    return "Folder"


def task_of(cfg: Tree) -> str | None:
    """What the first training dataset says in its attribute `task`. `cfg` may be unchecked."""
    with suppress(TypeError, AttributeError, IndexError, PointmillError):
        return getattr(DATASET_REGISTRY.get(entries(cfg, "train")[0].name), "task", None)
    return None


def task_at(root: Path) -> str:
    return task_of(Tree.of({"data": {"path": str(root)}})) or DEFAULT_TASK


def on_both_sides(cfg: Tree, path: str | None) -> bool:
    """Whether training and validation both draw on it."""

    def listed(*splits: str) -> bool:
        paths = (entry.path for split in splits for entry in entries(cfg, split) if entry.path)
        return Path(path or "").resolve() in (Path(other).resolve() for other in paths)

    return listed(*PHASES) and listed("val")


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
        remedy = f" For the folder, write {entry.name}/." if Path(entry.name).is_dir() else ""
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
        entry.name = dataset_at(Path(entry.path)) if entry.path else "Folder"
    return entry


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def split_folders(root: Path) -> dict[str, Path]:
    """Those of `train`, `val` and `test` that `root` has as folders, in any usual spelling."""
    inner = {p.name.lower(): p for p in root.iterdir() if p.is_dir()} if root.is_dir() else {}
    return {
        split: inner[name]
        for split, names in _SPLIT_NAMES.items()
        for name in names
        if name in inner
    }
