"""Trying engines on one input: whether they agree, and which is fastest."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pointmill.errors import PointmillError
from pointmill.runtime.probes import difference, tolerance_for
from pointmill.runtime.session import Candidate, OpeningError, Session
from pointmill.runtime.tensors import Arrays, size_of

_ROUNDS = 2
_LEAST_CALLS = 2  # in a session's turn
_LEAST_SECONDS = 0.03  # likewise
_PAUSE = 0.01  # seconds
_MOST_PAUSES = 10  # other threads of the program may never rest
CALLS_PER_TRIAL = 1 + _ROUNDS * _LEAST_CALLS
_CLEAR_LEAD = 0.97  # of the default's time; a smaller lead may be noise


@dataclass(frozen=True)
class Trial:
    """The timing of one engine on one input, and whether it agreed with the default."""

    engine: str
    version: str
    device: str | None = None
    start_up: float | None = None  # seconds
    seconds: float | None = None  # for a call with `size` bytes of input
    size: int = 0
    difference: float | None = None  # from the default's output, if it can be measured
    fault: str | None = None  # why the engine cannot be chosen

    def time_for(self, size: float) -> float:
        """The seconds for `size` bytes of input, or infinity if the engine cannot be chosen."""
        if self.fault or self.seconds is None:
            return math.inf
        return self.seconds * size / max(self.size, 1)


def try_engines(
    default: Session, rivals: Sequence[Candidate], sample: Arrays, effort: int = 1
) -> tuple[list[Trial], dict[str, Session]]:
    """Time the default and each rival, and compare their outputs.

    It gives the trials, the default's first, and by name the sessions of those that ran.
    """
    expected = default.run(sample)
    bundle = default.artifact.bundle
    tolerance = bundle.manifest.probe_tolerance if bundle else tolerance_for(expected)
    norm = bundle.manifest.probe_norm if bundle else "max"
    device = str(default.device)
    sessions = {default.name: default}
    trials = [Trial(default.name, default.info.version, device, default.start_up, difference=0.0)]
    for rival in rivals:
        started = time.perf_counter()
        try:
            session = default.on_engine(rival)
            error = difference(session.run(sample), expected, norm)
        except PointmillError as failure:
            cause = failure.cause if isinstance(failure, OpeningError) else str(failure)
            trials.append(Trial(rival.name, rival.info.version, fault=cause))
            continue
        trial = Trial(rival.name, rival.info.version, device, time.perf_counter() - started)
        if math.isfinite(error):
            trial = replace(trial, difference=error)
        if error > tolerance:
            fault = f"{rival.name} differs from {default.name} by {error:.2g}."
            trial = replace(trial, fault=fault)
        trials.append(trial)
        sessions[rival.name] = session

    times = time_sessions(list(sessions.values()), sample, effort)
    seconds = dict(zip(sessions, times, strict=True))
    size = size_of(sample)
    return [replace(t, seconds=seconds.get(t.engine), size=size) for t in trials], sessions


def time_sessions(sessions: Sequence[Session], inputs: Arrays, effort: int = 1) -> list[float]:
    """The seconds for one call of each session.

    They take turns, so that a busy moment does not count against one.
    """
    rounds = [[_median_call(s, inputs) for s in sessions] for _ in range(_ROUNDS * effort)]
    return [min(medians) for medians in zip(*rounds, strict=True)]


def fastest(trials: Sequence[Trial], job: float | None = None) -> Trial:
    """The fastest trial per call or, for a `job` of so many bytes, with start-up included."""

    def seconds(trial: Trial) -> float:
        running = trial.time_for(job or 1)
        if trial is trials[0]:
            return running * _CLEAR_LEAD
        return running if job is None else running + (trial.start_up or 0.0)

    return min(trials, key=seconds)


def reason_for(best: Trial, trials: Sequence[Trial], how: str = "it was timed") -> str:
    """The reason for choosing `best`."""

    def milliseconds(trial: Trial) -> str:
        return f"{1000 * (trial.seconds or 0):.3g} ms"

    others = [
        trial.fault.rstrip(".") if trial.fault else f"{trial.engine} took {milliseconds(trial)}"
        for trial in trials
        if trial is not best
    ]
    return "; ".join([f"{how} at {milliseconds(best)} a call", *others])


def _median_call(session: Session, inputs: Arrays) -> float:
    _await_rest()
    seconds: list[float] = []
    end = time.perf_counter() + _LEAST_SECONDS
    while (started := time.perf_counter()) < end or len(seconds) < _LEAST_CALLS:
        session.run(inputs)
        seconds.append(time.perf_counter() - started)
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
