"""Trials that are kept in the cache, so that engines are timed once."""

import hashlib
import math
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from pointmill.cache import cache_root, private_folder
from pointmill.errors import PointmillError
from pointmill.runtime.limits import MIB, read_bytes
from pointmill.runtime.processor import machine_kind
from pointmill.runtime.trials import Trial
from pointmill.storage import atomic_file

_TRIALS = TypeAdapter(list[Trial])


class TimingCache:
    """The trials of one model on this kind of machine. Without a cache folder it holds nothing."""

    def __init__(self, *conditions: object) -> None:
        key = hashlib.sha256(repr([machine_kind(), *conditions]).encode()).hexdigest()
        self._name = f"{key[:32]}.json"

    def load(self) -> list[Trial]:
        """The cached trials, or none if the entry is damaged, so that engines are timed again."""
        with suppress(OSError, ValueError):
            if folder := _folder():
                trials = _TRIALS.validate_json(read_bytes(folder / self._name, MIB))
                if len(trials) > 1 and all(map(_is_sound, trials)) and not trials[0].fault:
                    return trials
        return []

    def save(self, trials: list[Trial]) -> None:
        if folder := _folder():
            with suppress(PointmillError), atomic_file(folder / self._name) as stream:
                stream.write(_TRIALS.dump_json(trials, indent=2))


def _folder() -> Path | None:
    try:
        return private_folder(cache_root() / "engines")
    except RuntimeError:  # a user with no home
        return None


def _is_sound(trial: Trial) -> bool:
    return bool(trial.fault) or (0 < (trial.seconds or 0) < math.inf and trial.size > 0)
