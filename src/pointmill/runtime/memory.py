"""Trials that are kept in the cache, so that engines are timed once."""

import hashlib
from contextlib import suppress

from pydantic import TypeAdapter

from pointmill.errors import PointmillError
from pointmill.runtime.processor import machine_kind
from pointmill.runtime.trials import Trial
from pointmill.storage import atomic_file, cache_root

_TRIALS = TypeAdapter(list[Trial])


class Memory:
    """The trials of one model on this kind of machine. Without a cache folder it holds nothing."""

    def __init__(self, *conditions: object) -> None:
        key = hashlib.sha256(repr([machine_kind(), *conditions]).encode()).hexdigest()
        self._path = cache_root() / "engines" / f"{key[:32]}.json"

    def recall(self) -> list[Trial]:
        with suppress(OSError, ValueError):
            return _TRIALS.validate_json(self._path.read_bytes())
        return []

    def keep(self, trials: list[Trial]) -> None:
        with suppress(PointmillError), atomic_file(self._path) as stream:
            stream.write(_TRIALS.dump_json(trials, indent=2))
