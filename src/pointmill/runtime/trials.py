"""Timing engines against each other, and the cache of those timings."""

import hashlib
import math
import os
import platform
import re
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path

from pydantic import TypeAdapter

from pointmill.cache import cache_root, private_folder
from pointmill.errors import PointmillError
from pointmill.runtime.device import nvidia_gpus
from pointmill.runtime.limits import MIB, read_bytes
from pointmill.runtime.probes import difference, tolerance_for
from pointmill.runtime.session import Candidate, OpeningError, Session
from pointmill.runtime.tensors import Arrays, size_of
from pointmill.storage import atomic_file

# The kind of machine that timings are taken on.

_CPU_INFO = Path("/proc/cpuinfo")
_INT8_FLAGS = {  # the best first
    "amx_int8": "AMX",
    "avx512_vnni": "AVX-512 VNNI",
    "avx_vnni": "AVX-VNNI",
    "avx512bw": "AVX-512 without VNNI",
    "avx2": "AVX2 without VNNI",
    "i8mm": "Arm's I8MM",
    "asimddp": "Arm's dot product",
}


def integer_instructions() -> str:
    """The name of the best instructions that this processor has for int8."""
    flags = _first_core().split()
    names = (name for flag, name in _INT8_FLAGS.items() if flag in flags)
    return next(names, "unknown instructions")


def machine_kind() -> list[object]:
    """What identifies this kind of machine in the timing cache.

    The host's name changes with every container, so it counts only where nothing else tells.
    """
    kind = re.findall(r"^(?:model|flags|Features|CPU part).*", _first_core(), re.MULTILINE)
    processor = kind or platform.node()
    return [platform.system(), platform.machine(), os.cpu_count(), processor, nvidia_gpus()]


def _first_core() -> str:
    return _CPU_INFO.read_text().partition("\n\n")[0] if _CPU_INFO.exists() else ""


# Trying engines on a few inputs: whether they agree, and which is best.

_ROUNDS = 2
_LEAST_CALLS = 2  # in a session's turn
_LEAST_SECONDS = 0.03  # likewise
_PAUSE = 0.01  # seconds
_MOST_PAUSES = 10  # other threads of the program may never rest
CALLS_PER_TRIAL = 1 + _ROUNDS * _LEAST_CALLS
_COMPILING = 0.5  # seconds outside the work clock, which loading kernels from disk never takes
_CLEAR_LEAD = 0.97  # of the default's time; a smaller lead may be noise


@dataclass(frozen=True)
class Trial:
    """The time and memory of one engine on some inputs, and whether it agreed with the default."""

    engine: str
    version: str
    device: str | None = None
    start_up: float | None = None  # seconds
    seconds: float | None = None  # for a call with `size` bytes of input
    size: int = 0
    memory: int = 0  # the bytes that the process would take with this engine
    difference: float | None = None  # from the default's output, if it can be measured
    fault: str | None = None  # why the engine cannot be chosen

    def time_for(self, size: float) -> float:
        """The seconds for `size` bytes of input, or infinity if the engine cannot be chosen."""
        if self.fault or self.seconds is None:
            return math.inf
        return self.seconds * size / max(self.size, 1)


def try_engines(
    default: Session, rivals: Sequence[Candidate], samples: Sequence[Arrays], effort: int = 1
) -> tuple[list[Trial], dict[str, Session]]:
    """Time the default and each rival, measure their memory, and compare their outputs.

    It gives the trials, the default's first, and by name the sessions of those that ran.
    """
    baseline = _resident_bytes()
    expected = [default.run(sample) for sample in samples]
    held = sum(map(size_of, expected))
    bundle = default.artifact.bundle
    tolerance = bundle.manifest.probe_tolerance if bundle else tolerance_for(expected[0])
    norm = bundle.manifest.probe_norm if bundle else "max"

    def trial_of(session: Session, opening: int, running: int) -> Trial:
        memory = baseline + max(opening, 0) + session.callers * max(running, 0)
        version, device = session.info.version, str(session.device)
        return Trial(session.name, version, device, session.start_up, memory=memory, difference=0.0)

    sessions, trials = (
        {default.name: default},
        [trial_of(default, 0, _resident_bytes() - baseline - held)],
    )
    for rival in rivals:
        before, started = _resident_bytes(), time.monotonic()
        try:
            session = default.on_engine(rival)
            opened = _resident_bytes()
            if time.monotonic() - started > session.start_up + _COMPILING:
                before = opened  # later runs load no compiler
            outputs = map(session.run, samples)
            error = max(map(difference, outputs, expected, repeat(norm)))
        except PointmillError as failure:
            cause = failure.cause if isinstance(failure, OpeningError) else str(failure)
            trials.append(Trial(rival.name, rival.info.version, fault=cause))
            continue
        trial = trial_of(session, opened - before, _resident_bytes() - opened)
        trial = replace(trial, difference=error if math.isfinite(error) else None)
        if error > tolerance:
            fault = f"{rival.name} differs from {default.name} by {error:.2g}."
            trial = replace(trial, fault=fault)
        trials.append(trial)
        sessions[rival.name] = session

    times = time_sessions(list(sessions.values()), samples, effort)
    seconds = dict(zip(sessions, times, strict=True))
    size = sum(map(size_of, samples)) // len(samples)
    return [replace(t, seconds=seconds.get(t.engine), size=size) for t in trials], sessions


def time_sessions(
    sessions: Sequence[Session], samples: Sequence[Arrays], effort: int = 1
) -> list[float]:
    """The mean seconds for one call of each session.

    They take turns, so that a busy moment does not count against one.
    """
    rounds = [[_median_call(s, samples) for s in sessions] for _ in range(_ROUNDS * effort)]
    return [min(medians) for medians in zip(*rounds, strict=True)]


def best_of(trials: Sequence[Trial], job: float | None = None) -> Trial:
    """The best trial per call or, for a `job` of so many bytes, with start-up included.

    An engine that needs more memory than the default must be faster by the same factor.
    """

    def cost(trial: Trial) -> float:
        running = trial.time_for(job or 1)
        if trial is trials[0]:
            return running * _CLEAR_LEAD
        starting = 0.0 if job is None else trial.start_up or 0.0
        return (running + starting) * max(trial.memory / max(trials[0].memory, 1), 1)

    return min(trials, key=cost)


def reason_for(best: Trial, trials: Sequence[Trial], how: str = "it was timed") -> str:
    """The reason for choosing `best`."""

    def milliseconds(trial: Trial) -> str:
        return f"{1000 * (trial.seconds or 0):.3g} ms"

    def verdict(trial: Trial) -> str:
        if trial.fault:
            return trial.fault.rstrip(".")
        more = trial.memory - best.memory if trial.time_for(1) < best.time_for(1) else 0
        memory = f", but {more / 1e6:,.0f} MB more memory" if more > 1e6 else ""
        return f"{trial.engine} took {milliseconds(trial)}{memory}"

    others = [verdict(trial) for trial in trials if trial is not best]
    return "; ".join([f"{how} at {milliseconds(best)} a call", *others])


def _resident_bytes() -> int:
    import psutil  # only a trial needs it

    return int(psutil.Process().memory_info().rss)


def _median_call(session: Session, samples: Sequence[Arrays]) -> float:
    _await_rest()
    seconds: list[float] = []
    end = time.perf_counter() + _LEAST_SECONDS
    while (started := time.perf_counter()) < end or len(seconds) * len(samples) < _LEAST_CALLS:
        for sample in samples:
            session.run(sample)
        seconds.append((time.perf_counter() - started) / len(samples))
    return statistics.median_low(seconds)


def _await_rest() -> None:
    """Wait until the process is idle.

    An engine's idle threads spin for a while after a call, and would slow the next engine.
    """
    for _ in range(_MOST_PAUSES):
        used = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - used < _PAUSE / 5:
            return


# Trials that are kept in the cache, so that engines are timed once.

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
