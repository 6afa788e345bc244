"""What a rerun need not do again: receipts for outputs, and arrays that are named by their causes.

Both are written after the work that they stand for, so whatever a kill interrupts, the worst
outcome is that some work is done again.
"""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pointmill import __version__
from pointmill.addresses import full_path, is_address, path_named
from pointmill.errors import PointmillError
from pointmill.formats.source import Source
from pointmill.outputs import RECORDS
from pointmill.progress import log
from pointmill.storage import atomic_file, file_stamp, narrowest

Arrays = Mapping[str, np.ndarray]

_LONGEST = 4 * 2**20  # bytes, of a receipt or a list of arrays


def cache_key(*causes: object) -> str:
    """A name for the result of these causes, each of which is an array or has a steady `repr`."""
    digest = hashlib.sha256(__version__.encode())
    for cause in causes:
        digest.update(cause.tobytes() if isinstance(cause, np.ndarray) else ascii(cause).encode())
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class Receipt:
    """The proof that an output is whole and current. Take its key before the work."""

    output: Path
    folder: Path  # which holds the output, at any depth
    cache_key: str = ""

    @property
    def path(self) -> Path:
        return self.folder / RECORDS / f"{self.output.relative_to(self.folder)}.json"

    def saved(self) -> dict[str, Any]:
        """What was written, whether or not it still holds. Nothing, if it cannot be read."""
        with suppress(OSError, ValueError, RecursionError), self.path.open("rb") as stream:
            return saved if isinstance(saved := json.loads(stream.read(_LONGEST)), dict) else {}
        return {}

    def read(self) -> dict[str, Any] | None:
        """What was written, if the output is that very file and its causes are the same."""
        saved = self.saved()
        is_current = saved.get("cache_key") == self.cache_key and self.output.exists()
        return saved if is_current and saved.get("output") == file_stamp(self.output) else None

    def origin(self) -> tuple[list[Path], str]:
        """The units of the input, and where it may be: where it was, or where it moved along to."""
        with suppress(LookupError, TypeError, ValueError):
            units, *places = self.saved()["origin"]
            return [*map(self._placed, places)], units
        return [], ""

    def inputs(self, given: Container[Path]) -> list[Path]:
        """Those of an output that was cut: where each was, or where it is `given` after a move."""
        with suppress(LookupError, TypeError, ValueError):
            found = ([self._placed(place) for place in own] for own in self.saved()["inputs"])
            return [next((p for p in own if p in given), own[0]) for own in found]
        return []

    def write(self, source: Source, **facts: Any) -> None:
        self._save(facts | {"origin": [str(source.units), *self._places(source.absolute_path)]})

    def write_of(self, inputs: Iterable[Path], **facts: Any) -> None:
        """Write the receipt of an output that may have several inputs."""
        self._save(facts | {"inputs": [self._places(path.absolute()) for path in inputs]})

    def _places(self, path: Path) -> list[str]:
        with suppress(ValueError):  # on Windows, it may be on another drive
            return [str(path), *[os.path.relpath(path, self.folder)] * (not is_address(path))]
        return [str(path)]

    def _placed(self, place: str) -> Path:
        return full_path(path_named(place) if is_address(place) else self.folder / place)

    def _save(self, facts: dict[str, Any]) -> None:
        try:
            saved = facts | {"cache_key": self.cache_key, "output": file_stamp(self.output)}
            with atomic_file(self.path, no_more_open_than=[self.output], sync=False) as stream:
                stream.write(json.dumps(saved).encode())
        except PointmillError as error:
            log.warning("A rerun will make %s again. %s", self.output, error)

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()


def write_arrays(stream: BinaryIO, arrays: Arrays) -> None:
    """Write named arrays of numbers. NumPy's own format takes ten times as long for small ones."""
    layout = [[name, values.dtype.str, values.shape] for name, values in arrays.items()]
    stream.write(json.dumps(layout).encode() + b"\n")
    for values in arrays.values():
        stream.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def read_arrays(stream: BinaryIO, *names: str) -> dict[str, np.ndarray]:
    """Read what `write_arrays` wrote: the arrays of these names, or all. They are read-only."""
    arrays = {}
    for name, dtype, shape in json.loads(stream.readline(_LONGEST)):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name in names or not names:
            arrays[name] = np.frombuffer(stream.read(size), dtype).reshape(shape)
        else:
            stream.seek(size, 1)
    return arrays


class Cache:
    """A folder of files that are named by their `cache_key`, and no more open than `sources`.

    Workers get a copy, so they need the folder at the same path.
    """

    def __init__(self, folder: Path, sources: Iterable[Path] = ()) -> None:
        self.folder, self.sources = folder.absolute(), narrowest(sources)

    def __contains__(self, key: str) -> bool:
        with suppress(OSError):
            return (self.folder / key).stat().st_size > 0  # a power cut may leave it empty
        return False

    def writing(self, key: str, sync: bool = False) -> Any:
        return atomic_file(self.folder / key, no_more_open_than=self.sources, sync=sync)

    def put(self, key: str, arrays: Arrays) -> None:
        with self.writing(key) as stream:
            write_arrays(stream, arrays)

    def get(self, key: str, *names: str) -> dict[str, np.ndarray]:
        try:
            with (self.folder / key).open("rb") as stream:
                return read_arrays(stream, *names)
        except (OSError, ValueError, TypeError) as error:
            raise self.damaged(key, error) from None

    def damaged(self, key: str, error: Exception) -> PointmillError:
        """Remove an entry that cannot be read, so that the next run makes it anew."""
        with suppress(OSError):
            (self.folder / key).unlink()
        return PointmillError(f"{self.folder / key}: it cannot be read ({error}). Run again.")

    def keep_only(self, keys: Sequence[str] | set[str] = ()) -> None:
        if not keys:
            shutil.rmtree(self.folder, ignore_errors=True)
        for path in self.folder.glob("*"):
            if path.name not in keys:
                with suppress(OSError):
                    path.unlink()
