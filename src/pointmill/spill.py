"""Scratch arrays that move to a temporary file when they outgrow memory."""

import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from pointmill.errors import explaining_os_errors
from pointmill.storage import require_space

SCRATCH_REMEDY = "Free some space, or set TMPDIR to a folder on a larger disk."
_SPILL_AFTER_BYTES = 16 * 2**20


def require_scratch(size: int, purpose: str) -> None:
    """Check that the temporary folder has room for `Spill`s of `size` bytes in all."""
    if size > _SPILL_AFTER_BYTES:
        require_space(Path(tempfile.gettempdir()), size, purpose, SCRATCH_REMEDY)


class Spill:
    """A growing array of rows that moves from memory to a temporary file when it gets large.

    The file has no name, so the system reclaims it even after a kill. Threads may share it.
    """

    def __init__(self, dtype: DTypeLike, *row_shape: int, in_memory: int | None = None) -> None:
        self._dtype, self._row_shape = dtype, row_shape
        self._in_memory = in_memory or _SPILL_AFTER_BYTES  # the most bytes
        self._file = tempfile.SpooledTemporaryFile(self._in_memory)  # noqa: SIM115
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
        """Write consecutive `rows` to several runs, each a (start, count)."""
        rest = np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data
        folder = Path(tempfile.gettempdir())
        with self._lock, explaining_os_errors(folder, "hold scratch data", SCRATCH_REMEDY):
            self._rows = max(self._rows, int(runs.sum(axis=1).max()))
            if self._rows * self.row_bytes > self._in_memory:
                self._file.rollover()  # before any seek, or the gap would be filled in memory
            for start, size in (runs * self.row_bytes).tolist():
                self._file.seek(start)
                rest = rest[self._file.write(rest[:size]) :]
            self._file.flush()

    def gather(self, runs: np.ndarray) -> np.ndarray:
        """Read the rows of several (start, count) runs into one array."""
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
