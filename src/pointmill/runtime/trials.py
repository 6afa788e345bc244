"""Timing engines on one input, and remembering what came of it."""

import hashlib
import math
import os
import platform
import re
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from pointmill.errors import PointmillError
from pointmill.runtime.session import Session
from pointmill.runtime.tensors import Arrays
from pointmill.storage import atomic_file, cache_root

_ROUNDS, _LEAST_CALLS, _LEAST_SECONDS = 2, 2, 0.05
CALLS_PER_TRIAL = 1 + _ROUNDS * _LEAST_CALLS
_CPU_INFO = Path("/proc/cpuinfo")
_INTEGER = {
    "amx_int8": "AMX",
    "avx512_vnni": "AVX-512 VNNI",
    "avx_vnni": "AVX-VNNI",
    "avx512bw": "AVX-512 without VNNI",
    "avx2": "AVX2 without VNNI",
    "i8mm": "Arm's I8MM",
    "asimddp": "Arm's dot product",
}


@dataclass(frozen=True)
class Trial:
    """`fault` is why the engine is out of the running. `seconds` is for `size` bytes of input."""

    engine: str
    version: str
    device: str | None = None
    start_up: float | None = None
    seconds: float | None = None
    size: int = 0
    difference: float | None = None
    fault: str | None = None

    def time_for(self, size: float) -> float:
        if self.fault or self.seconds is None:
            return math.inf
        return self.seconds * size / max(self.size, 1)


_TRIALS = TypeAdapter(list[Trial])


def time_sessions(sessions: Sequence[Session], inputs: Arrays, effort: int = 1) -> list[float]:
    """Seconds for a call. They take turns, so that a busy moment does not count against one."""
    rounds = [[_median_call(s, inputs) for s in sessions] for _ in range(_ROUNDS * effort)]
    return [min(medians) for medians in zip(*rounds, strict=True)]


def _median_call(session: Session, inputs: Arrays) -> float:
    seconds: list[float] = []
    end = time.perf_counter() + _LEAST_SECONDS
    while (started := time.perf_counter()) < end or len(seconds) < _LEAST_CALLS:
        session.run(inputs)
        seconds.append(time.perf_counter() - started)
    return statistics.median_low(seconds)


class Memory:
    """The trials of one model on this kind of machine. Without a cache folder it holds nothing."""

    def __init__(self, *conditions: object) -> None:
        key = hashlib.sha256(repr([_machine(), *conditions]).encode()).hexdigest()
        self._path = cache_root() / "engines" / f"{key[:32]}.json"

    def recall(self) -> list[Trial]:
        with suppress(OSError, ValueError):
            return _TRIALS.validate_json(self._path.read_bytes())
        return []

    def keep(self, trials: list[Trial]) -> None:
        with suppress(PointmillError), atomic_file(self._path) as stream:
            stream.write(_TRIALS.dump_json(trials, indent=2))


def integer_instructions() -> str:
    """The best that this processor has for int8."""
    flags = _CPU_INFO.read_text().partition("\n\n")[0].split() if _CPU_INFO.exists() else []
    return next((name for flag, name in _INTEGER.items() if flag in flags), "unknown instructions")


def _machine() -> list[object]:
    """Not its name, which changes with every container."""
    processor = _CPU_INFO.read_text().partition("\n\n")[0] if _CPU_INFO.exists() else ""
    kind = re.findall(r"^(?:model|flags|Features|CPU part).*", processor, re.MULTILINE)
    gpus = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    models = [path.read_text().partition("\n")[0] for path in gpus]
    return [platform.system(), platform.machine(), os.cpu_count(), kind or platform.node(), models]
