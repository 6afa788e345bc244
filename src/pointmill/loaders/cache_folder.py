"""The training cache on disk: private to its user, and checked before it is trusted."""

import json
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from pointmill.cache import cache_root
from pointmill.errors import PointmillError, explaining_os_errors
from pointmill.storage import atomic_folder, file_stamp

_FILES = ("points.bin", "runs.npy", "tallies.npy", "voxel.npy")
_CHECKSUMS = "checksums.json"
_DAYS_KEPT = 30
_REMEDY = "Set POINTMILL_CACHE to a folder of your own."


def cache_folder() -> Path:
    """The folder of the entries, made if need be, which only this user can enter."""
    folder = cache_root() / "prepared"
    with explaining_os_errors(folder, "be made private", _REMEDY):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        for own in [folder] if os.environ.get("POINTMILL_CACHE") else [folder, folder.parent]:
            if own.stat().st_mode & 0o077:
                own.chmod(0o700)
    return folder


def prune_cache() -> None:
    """Remove what no run has used for a month."""
    for entry in (cache_root() / "prepared").glob("*"):
        with suppress(OSError):  # another run may be pruning too
            if time.time() - entry.stat().st_mtime > _DAYS_KEPT * 86400:
                shutil.rmtree(entry)


def is_intact(entry: Path) -> bool:
    """Whether an entry has all its files, with the checksums that it was written with."""
    try:
        return (entry / _CHECKSUMS).read_bytes() == _checksums(entry)
    except (OSError, PointmillError):
        return False


@contextmanager
def new_entry(entry: Path) -> Iterator[Path]:
    """A folder to write the files in, which then becomes `entry`.

    A damaged entry is mended file by file, since another process may have begun to read it.
    """
    with atomic_folder(entry, replace=False) as draft:
        draft.chmod(0o700)
        yield draft
        (draft / _CHECKSUMS).write_bytes(_checksums(draft))
        mending = entry.is_dir() and not is_intact(entry)
        for name in (*_FILES, _CHECKSUMS):
            (draft / name).chmod(0o600)
            if mending:
                (draft / name).replace(entry / name)


def _checksums(entry: Path) -> bytes:
    return json.dumps(
        {name: _crc(entry / name, file_stamp(entry / name)) for name in _FILES}
    ).encode()


@lru_cache(4096)
def _crc(path: Path, version: str) -> int:
    crc = 0
    with path.open("rb") as stream:
        while block := stream.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc
