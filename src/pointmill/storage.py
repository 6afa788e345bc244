"""Bytes on disk: results that appear whole or not at all, and scratch arrays that vanish."""

import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from pointmill.errors import PointmillError, explaining_os_errors

WRITE_REMEDY = "Free some space, or choose a folder that you can write to."
_SCRATCH_REMEDY = "Free some space, or set TMPDIR to a folder on a larger disk."
_SPILL_AFTER_BYTES = 16 * 2**20


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A stream that becomes `path` only if the block ends without an error."""
    with _replacing(path) as draft, draft.open("w+b") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder that replaces `path` only if the block ends without an error."""
    with _replacing(path) as draft:
        draft.mkdir()
        yield draft
        if path.exists():
            shutil.rmtree(path)


def remove_drafts(path: Path) -> None:
    """Remove what killed attempts to write `path` left behind."""
    for draft in path.parent.glob(f".{escape(path.name)}.*.partial"):
        _remove(draft)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    draft = path.parent / f".{path.name}.{secrets.token_hex(4)}.partial"
    with explaining_os_errors(path, "be written", WRITE_REMEDY):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def require_space(folder: Path, size: int, purpose: str, remedy: str = WRITE_REMEDY) -> None:
    """Raise unless the disk that holds `folder`, which need not exist yet, has `size` bytes."""
    folder = folder.absolute()
    free = shutil.disk_usage(next(f for f in (folder, *folder.parents) if f.exists())).free
    if free < size:
        raise PointmillError(
            f"{purpose} needs about {size / 1e6:,.0f} MB in {folder}, "
            f"which has {free / 1e6:,.0f} MB free. {remedy}"
        )


def require_scratch(size: int, purpose: str) -> None:
    """Raise unless `Spill`s of `size` bytes in all will fit."""
    if size > _SPILL_AFTER_BYTES:
        require_space(Path(tempfile.gettempdir()), size, purpose, _SCRATCH_REMEDY)


class Spill:
    """A growing array of rows that moves from memory to a temporary file when it gets large.

    The file has no name, so the system reclaims it even after a kill. Threads may share it.
    """

    def __init__(self, dtype: DTypeLike, *row_shape: int) -> None:
        self._row = np.empty((1, *row_shape), dtype)
        self._file = tempfile.SpooledTemporaryFile(_SPILL_AFTER_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def append(self, rows: np.ndarray) -> int:
        """Add `rows` at the end, and return where they start."""
        start = self._rows
        self.write(start, rows)
        return start

    def write(self, start: int, rows: np.ndarray) -> None:
        data = np.ascontiguousarray(rows, self._row.dtype).reshape(-1).view(np.uint8)
        folder = Path(tempfile.gettempdir())
        with self._lock, explaining_os_errors(folder, "hold scratch data", _SCRATCH_REMEDY):
            offset = int(start) * self._row.nbytes
            if offset + len(data) > _SPILL_AFTER_BYTES:
                self._file.rollover()  # before the seek, or the gap would be filled in memory
            self._file.seek(offset)
            self._file.write(data.data)
            self._file.flush()
            self._rows = max(self._rows, start + len(rows))

    def read(self, start: int, count: int) -> np.ndarray:
        return self.gather(np.array([[start, count]]))

    def gather(self, runs: np.ndarray) -> np.ndarray:
        """The rows of several runs, each a (start, count), one after another."""
        rows = np.empty((runs[:, 1].sum(), *self._row.shape[1:]), self._row.dtype)
        rest, width = rows.reshape(-1).view(np.uint8).data, self._row.nbytes
        with self._lock:
            for start, count in runs.tolist():
                self._file.seek(start * width)
                rest = rest[self._file.readinto(rest[: count * width]) :]
        if len(rest):
            raise IndexError("read past the end of a spill")
        return rows

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def __del__(self) -> None:
        self._file.close()
