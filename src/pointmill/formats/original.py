"""An input file, guarded against changes between the passes over it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pointmill.errors import FormatError, reading_path
from pointmill.formats.protocol import DamageError


class Original:
    """An input file whose every pass sees the same bytes, or fails. It can be pickled."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path.absolute()
        self.suffix = path.suffix.lower()
        self._state = self._current_state()
        self.size = self._state[0]

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file. A `DamageError` in the block is reported under the file's name."""
        if self._current_state() != self._state:
            raise self.refusal("it changed while in use. Run again once it is whole.")
        with reading_path(Path(self.name)):
            stream = self.path.open("rb")
        with stream:
            try:
                yield stream
            except DamageError as error:
                raise self.refusal(f"{error}. Copy or export the file again.") from error

    def refusal(self, cause_and_remedy: str) -> FormatError:
        """A `FormatError` that starts with the file's name."""
        return FormatError(f"{self.name}: {cause_and_remedy}")

    def _current_state(self) -> tuple[int, int, int]:
        with reading_path(Path(self.name)):
            status = self.path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
