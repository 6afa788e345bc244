"""The lock that keeps a second command out of a run folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from pointmill.outputs import RECORDS
from pointmill.storage import exclusive, require_folder

_HELD: ContextVar[frozenset[Path]] = ContextVar("locked run folders", default=frozenset())


@contextmanager
def run_lock(folder: Path) -> Iterator[None]:
    """Hold `folder` for the block, or raise at once. A thread that holds it may take it again.

    A block that writes nothing leaves nothing behind, not even the folder.
    """
    require_folder(folder)
    if (place := folder.resolve()) in _HELD.get():
        yield
        return
    lock = place / RECORDS / "run.lock"
    made = [path for path in lock.parents if not path.exists()]
    refusal = (
        f"{folder}: another pointmill command is working in this run folder. Wait for it to end, "
        "or choose another --out."
    )
    try:
        with exclusive(lock, refusal):
            token = _HELD.set(_HELD.get() | {place})
            try:
                yield
            finally:
                _HELD.reset(token)
                with suppress(OSError):  # on Windows, it goes when it is released
                    lock.unlink()
    finally:
        with suppress(OSError):  # at the first that is not empty
            for path in made:
                path.rmdir()
