"""Bytes on disk: results that appear whole or not at all, and scratch arrays that vanish."""

import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike
from platformdirs import user_cache_path

from pointmill.errors import PointmillError, explaining_os_errors, reading_path

WRITE_REMEDY = "Free some space, or choose a folder that you can write to."
SCRATCH_REMEDY = "Free some space, or set TMPDIR to a folder on a larger disk."
_SPILL_AFTER_BYTES = 16 * 2**20


def cache_root() -> Path:
    return Path(os.environ.get("POINTMILL_CACHE") or user_cache_path("pointmill"))


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A stream that becomes `path` only if the block ends without an error."""
    with _draft_for(path) as draft:
        with draft.open("w+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)


@contextmanager
def atomic_folder(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """A folder that becomes `path` only if the block ends without an error.

    Without `replace`, one that another process has put there meanwhile stays.
    """
    with _draft_for(path) as draft:
        draft.mkdir()
        yield draft
        if replace and path.exists():
            shutil.rmtree(path)
        try:
            draft.rename(path)
        except OSError:
            if replace or not path.is_dir():
                raise


def copy_bytes(source: BinaryIO, out: BinaryIO, start: int, stop: int) -> None:
    source.seek(start)
    for block in range(start, stop, 2**20):
        out.write(source.read(min(2**20, stop - block)))


def remove_drafts(path: Path) -> None:
    """Remove what killed attempts to write `path` left behind."""
    for draft in path.parent.glob(f".{escape(path.name)}.*.partial"):
        _remove(draft)


@contextmanager
def _draft_for(path: Path) -> Iterator[Path]:
    draft = path.parent / f".{path.name}.{secrets.token_hex(4)}.partial"
    with explaining_os_errors(path, "be written", WRITE_REMEDY):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
        finally:
            _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def stamp(path: Path) -> str:
    """Differs once the file is changed or replaced, even if its date is put back."""
    with reading_path(path):
        status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def require_folder(folder: Path) -> None:
    """Raise unless `folder` can be written to, or could be made. Nothing is left behind."""
    with explaining_os_errors(folder, "be written", WRITE_REMEDY):
        tempfile.TemporaryFile(dir=_nearest_existing(folder)).close()


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def require_space(folder: Path, size: int, purpose: str, remedy: str = WRITE_REMEDY) -> None:
    """Raise unless the disk that holds `folder`, which need not exist yet, has `size` bytes."""
    free = shutil.disk_usage(_nearest_existing(folder)).free
    if free < size:
        raise PointmillError(
            f"{purpose} needs about {size / 1e6:,.0f} MB in {folder}, "
            f"which has {free / 1e6:,.0f} MB free. {remedy}"
        )


def require_scratch(size: int, purpose: str) -> None:
    """Raise unless `Spill`s of `size` bytes in all will fit."""
    if size > _SPILL_AFTER_BYTES:
        require_space(Path(tempfile.gettempdir()), size, purpose, SCRATCH_REMEDY)


class Spill:
    """A growing array of rows that moves from memory to a temporary file when it gets large.

    The file has no name, so the system reclaims it even after a kill. Threads may share it.
    """

    def __init__(self, dtype: DTypeLike, *row_shape: int) -> None:
        self._dtype, self._row_shape = dtype, row_shape
        self._file = tempfile.SpooledTemporaryFile(_SPILL_AFTER_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._rows = 0
        self.row_bytes = self.empty(1).nbytes

    def __len__(self) -> int:
        return self._rows

    def empty(self, count: int) -> np.ndarray:
        return np.empty((count, *self._row_shape), self._dtype)

    def append(self, rows: np.ndarray) -> int:
        """Add `rows` at the end, and return where they start."""
        start = self._rows
        self.scatter(np.array([[start, len(rows)]]), rows)
        return start

    def read(self, start: int, count: int) -> np.ndarray:
        return self.gather(np.array([[start, count]]))

    def scatter(self, runs: np.ndarray, rows: np.ndarray) -> None:
        """Share `rows` out over several runs, each a (start, count)."""
        rest = np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data
        folder = Path(tempfile.gettempdir())
        with self._lock, explaining_os_errors(folder, "hold scratch data", SCRATCH_REMEDY):
            self._rows = max(self._rows, int(runs.sum(axis=1).max()))
            if self._rows * self.row_bytes > _SPILL_AFTER_BYTES:
                self._file.rollover()  # before any seek, or the gap would be filled in memory
            for start, size in (runs * self.row_bytes).tolist():
                self._file.seek(start)
                rest = rest[self._file.write(rest[:size]) :]
            self._file.flush()

    def gather(self, runs: np.ndarray) -> np.ndarray:
        """The rows of several runs, one after another."""
        rows = self.empty(runs[:, 1].sum())
        rest = rows.reshape(-1).view(np.uint8).data
        with self._lock:
            for start, size in (runs * self.row_bytes).tolist():
                self._file.seek(start)
                rest = rest[self._file.readinto(rest[:size]) :]
        if len(rest):
            raise IndexError("read past the end of a spill")
        return rows

    def close(self) -> None:
        with self._lock, suppress(OSError):  # a full disk refuses the last flush too
            self._file.close()

    __del__ = close
