"""XGBoost's early stopping. A file keeps the trees after the best round, and Treelite uses them."""

import re
from typing import Any

import numpy as np

_LEGACY_PARALLEL_TREES = rb"\A.{136,200}?\0(?:gbtree|dart).{4}(.{4})"  # follows the count of trees


def stop_at_best_iteration(model: Any, content: bytes) -> None:
    """Zero the leaves that XGBoost's estimators leave out. `content` is that of the file."""
    if (best := _number(content, b"best_iteration")) is None or not model.num_tree:
        return
    first = (best + 1) * _trees_per_round(model, content, best + 1)
    for number in range(first, model.num_tree):
        tree = model.get_tree_accessor(number)
        for field in ("leaf_value", "leaf_vector"):
            if (values := tree.get_field(field)).size:
                tree.set_field(field, np.zeros_like(values))


def _trees_per_round(model: Any, content: bytes, rounds: int) -> int:
    """The number of trees in one round of boosting.

    A round has `num_parallel_tree` trees in a row for each class or target.
    """
    header = model.get_header_accessor()
    outputs = np.column_stack([header.get_field("target_id"), header.get_field("class_id")])
    if (others := (outputs != outputs[0]).any(axis=1)).any():
        return int(others.argmax()) * len(np.unique(outputs, axis=0))
    # Before release 1.6, a file shows its parallel trees only in `best_ntree_limit`.
    counts = [1, (_number(content, b"best_ntree_limit") or 0) // rounds]
    if content.lstrip().startswith(b"{"):
        counts.append(_number(content, b"num_parallel_tree") or 0)
    elif match := re.match(_LEGACY_PARALLEL_TREES, content, re.DOTALL):
        counts.append(int.from_bytes(match[1], "little"))
    return max(counts)


def _number(content: bytes, name: bytes) -> int | None:
    """An attribute or parameter, which all three formats store as digits after its name."""
    if match := re.search(rb'"%b"\s*:\s*"(\d{1,9})"' % name, content):
        return int(match[1])
    # The digits follow their count in UBJSON, and in the legacy binary.
    if match := re.search(rb"%b(?:SL\0{7}([\x01-\x09])|([\x01-\x09])\0{7})(\d+)" % name, content):
        return int(match[3][: ord(match[1] or match[2])])
    return None
