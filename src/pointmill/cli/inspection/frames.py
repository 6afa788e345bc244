"""What `pointmill inspect` says about scans with boxes."""

from collections import Counter
from pathlib import Path
from typing import Any

from pointmill.config.tree import Tree
from pointmill.datasets.entries import build_dataset, dataset_at, entries
from pointmill.datasets.frames import frame_of
from pointmill.errors import PointmillError
from pointmill.formats.source import Hints
from pointmill.progress import log, meter


def describe_frames(root: Path, hints: Hints) -> dict[str, Any]:
    """Split as training would. The scans themselves are not read."""
    cfg = Tree.of({"data": {"path": str(root)}})
    splits = {}
    failed = {}
    for split in ("train", "val", "test"):
        dataset = build_dataset(cfg, entries(cfg, split)[0], split)[1]
        boxes = Counter[str]()
        with meter("Reading", len(dataset)) as bar:
            for index, name in enumerate(dataset.names):
                try:
                    boxes.update(frame_of(dataset, index).boxes.names.tolist())
                except PointmillError as error:
                    log.error("%s", error)
                    failed[name] = str(error)
                bar.advance(1)
        if len(dataset):
            splits[split] = {"frames": len(dataset), "boxes": dict(boxes.most_common())}
    head = {"kind": "dataset", "task": "detection", "layout": dataset_at(root)}
    return {**head, "splits": splits, "failed": failed}
