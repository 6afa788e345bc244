"""The files that a run reads: to tell whether they have changed, and how private they are."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from pointmill.errors import reading_path
from pointmill.pipelines.bundle_folder import checksum

_MOST_HASHED = 2**29  # bytes, so that a run on a large survey still starts at once


def files_of(dataset: Any) -> list[Path]:
    """Its `paths` or, failing those, such of its `names` as are files."""
    names = getattr(dataset, "paths", None) or getattr(dataset, "names", [])
    return [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113 (any name will do)


def fingerprints(files: Iterable[Path]) -> dict[str, str]:
    """The size of each and, for the first ones, a checksum. A fresh copy has the same."""
    found, room = {}, _MOST_HASHED
    for path in dict.fromkeys(files):
        with reading_path(path):
            size = path.stat().st_size
        room -= size
        found[str(path)] = f"{size} {checksum(path) if room >= 0 else ''}"
    return found


def first_change(before: Mapping[str, Sequence[str]], now: Mapping[str, Sequence[str]]) -> str:
    """How two splits differ, in a few words; empty if they do not."""
    for split in dict.fromkeys([*now, *before]):
        old, new = set(before.get(split, ())), set(now.get(split, ()))
        if odd := old ^ new:
            return f"{min(odd)} is {'new' if min(odd) in new else 'no longer'} in {split}"
    return ""


def least_open(datasets: Iterable[Any]) -> list[Path]:
    """One file or folder for each kind of permissions that the data has."""
    kinds = {}
    for dataset in datasets:
        paths = files_of(dataset)
        if root := getattr(getattr(dataset, "entry", None), "path", None):
            within = (Path(root).glob(pattern) for pattern in ("*", "*/*", "*/*/*"))
            paths = [Path(root), *(paths or chain.from_iterable(within))]
        for path in {*paths, *(path.parent for path in paths[1:])}:
            with suppress(OSError):
                status = path.stat()
                kinds[status.st_mode, status.st_gid] = path
    return list(kinds.values())
