"""A model on the engine that was named or, for `auto`, on the one that ends the job soonest."""

import math
import threading
import time
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pointmill.errors import ModelError, PointmillError
from pointmill.progress import log
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.engines.table import AUTO, engine_name
from pointmill.runtime.opening import open_first, open_named
from pointmill.runtime.probes import difference, enlarged_probe, tolerance_for
from pointmill.runtime.session import Candidate, OpeningError, Session, candidates_for
from pointmill.runtime.tensors import Arrays, size_of
from pointmill.runtime.trials import CALLS_PER_TRIAL, Memory, Trial, time_sessions

_LIKELY_GAIN = 0.2  # of the default's time; a trial must cost less than this
_CLEAR_LEAD = 0.97  # a smaller one may be noise


class Runner:
    """It starts on the default engine, and `expect` may move it. Threads may share it.

    A job is measured in bytes of input, to which an engine's time is taken to be proportional.
    """

    def __init__(self, artifact: Artifact, engine: str | None, setup: Setup) -> None:
        self.artifact, self._asked = artifact, engine_name(engine)
        candidates = candidates_for(artifact)
        if self._asked == AUTO:
            self._default, self.session, self.reason = open_first(artifact, candidates, setup)
        else:
            self._default, self.session = open_named(artifact, candidates, self._asked, setup)
            self.reason = "it was asked for"
        self.inputs, self.outputs = self.session.inputs, self.session.outputs
        self._setup = replace(setup, device=self.session.device)
        self._others = [
            other
            for other in candidates
            if other != self._default and self.session.device.kind in other.row.devices
        ]
        later = candidates[candidates.index(self._default) :] if self._asked == AUTO else []
        self._rivals = [other for other in self._others if other in later and other.row.installed]
        self._job, self._pace, self._lock = 0.0, 0.0, threading.Lock()

    @property
    def engine(self) -> str:
        return self.session.name

    @property
    def device(self) -> str:
        return str(self.session.device)

    @property
    def undecided(self) -> bool:
        return bool(self._rivals)

    def run(self, inputs: Any) -> dict[str, np.ndarray]:
        return self.session.run(inputs)

    def expect(self, size: float, sample: Arrays | None = None) -> None:
        """Hear of more work, which is like `sample`, or else like a bundle's probe.

        Work adds up, so a program that brings it bit by bit gets a trial in the end.
        """
        with self._lock:
            self._job += size
            if not self._rivals or self._follow_memory(self._job):
                return
            sample = self._probe if sample is None else sample
            if not self._trial_may_pay(sample):
                names = " and ".join(rival.name for rival in self._rivals)
                self.reason = f"it is the default, and the job is too short to repay timing {names}"
                return
            log.info("Timing the engines on this model, which is done once")
            trials, sessions = self._try(self._rivals, sample, effort=1)
            self._memory.keep(trials)
            best = _fastest(trials, self._job, {})
            self._settle(sessions[best.engine], _verdict(best, trials, "it was timed"))

    def expect_calls(self, calls: int) -> None:
        """Likewise, if earlier trials say what a call is like."""
        with self._lock:
            if self._rivals and self._remembered:
                self._follow_memory(calls * self._remembered[0].size)

    def compare(self, sample: Arrays) -> list[Trial]:
        """Try every engine at more length, whatever it costs, and move to the fastest."""
        with self._lock:
            trials, sessions = self._try(self._others, sample, effort=5)
            names = {self._default.name, *(rival.name for rival in self._rivals)}
            if self._rivals:
                self._memory.keep([trial for trial in trials if trial.engine in names])
            best = _fastest(trials, 1, {})
            self.session, self._rivals = sessions[best.engine], []
            self.reason = _verdict(best, trials, "it was timed")
            return trials

    def keep_to(self, engines: Collection[str]) -> None:
        """Let `auto` use only these, or else the default."""
        with self._lock:
            if any(rival.name not in engines for rival in self._rivals):
                self._rivals = []
            elif self.engine in engines or self.engine == self._default.name:
                return
            if self.engine != self._default.name:
                self.session = Session(self.artifact, self._default, self._setup)
            self.reason = "it is the default, and some workers have no other"

    def _trial_may_pay(self, sample: Arrays) -> bool:
        size = max(size_of(sample), 1)
        gain = _LIKELY_GAIN * self._job / size / self._setup.callers  # in calls
        spare = gain - CALLS_PER_TRIAL * (1 + len(self._rivals))
        if spare <= 0:
            return False
        if not self._pace:
            self.session.run(sample)  # the first call of a size is slower
            started = time.perf_counter()
            self.session.run(sample)
            self._pace = (time.perf_counter() - started) / size
        return spare * self._pace * size > sum(rival.row.start_up for rival in self._rivals)

    def _try(
        self, rivals: list[Candidate], sample: Arrays, effort: int
    ) -> tuple[list[Trial], dict[str, Session]]:
        """The default comes first. A rival must give its output to be timed for the lead."""
        expected, bundle = self.session.run(sample), self.artifact.bundle
        tolerance = bundle.manifest.probe_tolerance if bundle else tolerance_for(expected)
        norm = bundle.manifest.probe_norm if bundle else "max"
        sessions, size = {self.engine: self.session}, size_of(sample)
        trials = [Trial(self.engine, self._default.row.version, self.device, self.session.start_up)]
        for rival in rivals:
            trial, started = Trial(rival.name, rival.row.version), time.perf_counter()
            try:
                session = self._open(rival)
                error = difference(session.run(sample), expected, norm)
            except PointmillError as failure:
                cause = failure.cause if isinstance(failure, OpeningError) else str(failure)
                trials.append(replace(trial, fault=cause))
                continue
            trial = replace(trial, device=self.device, start_up=time.perf_counter() - started)
            fault = f"{rival.name} differs from {self.engine} by {error:.2g}."
            finite = error if math.isfinite(error) else None
            trials.append(
                replace(trial, difference=finite, fault=fault if error > tolerance else None)
            )
            sessions[rival.name] = session
        timed = dict(
            zip(sessions, time_sessions([*sessions.values()], sample, effort), strict=True)
        )
        trials[0] = replace(trials[0], difference=0.0)
        return [replace(t, seconds=timed.get(t.engine), size=size) for t in trials], sessions

    def _follow_memory(self, job: float) -> bool:
        if not (trials := self._remembered):
            return False
        start_ups = {trial.engine: trial.start_up or 0.0 for trial in trials[1:]}
        best = _fastest(trials, job / self._setup.callers, start_ups)
        fastest = _fastest(trials, job, {})
        if best != fastest and best == trials[0]:
            self.reason = (
                f"it is the default, and the job is too short to repay starting {fastest.engine}"
            )
            return True
        try:
            rival = next((rival for rival in self._rivals if rival.name == best.engine), None)
            session = self._open(rival) if rival else self.session
        except ModelError:
            self._remembered = []
            return False
        self._settle(session, _verdict(best, trials, "it was timed earlier"))
        return True

    def _open(self, rival: Candidate) -> Session:
        session = Session(self.artifact, rival, self._setup)
        session.stand_in_for(self.inputs, self.outputs)
        return session

    def _settle(self, session: Session, reason: str) -> None:
        self.session, self.reason, self._rivals = session, reason, []
        log.info("Running on %s: %s.", self.engine, reason)

    @cached_property
    def _probe(self) -> Arrays:
        return enlarged_probe(self.artifact.require_bundle())

    @cached_property
    def _memory(self) -> Memory:
        versions = [(c.name, c.row.version) for c in (self._default, *self._rivals)]
        setup = self._setup
        return Memory(self.artifact.digest, versions, self.device, setup.threads, setup.options)

    @cached_property
    def _remembered(self) -> list[Trial]:
        return self._memory.recall()


def _fastest(trials: list[Trial], size: float, start_ups: dict[str, float]) -> Trial:
    def total(trial: Trial) -> float:
        handicap = _CLEAR_LEAD if trial is trials[0] else 1
        return trial.time_for(size) * handicap + start_ups.get(trial.engine, 0.0)

    return min(trials, key=total)


def _verdict(best: Trial, trials: list[Trial], how: str) -> str:
    def milliseconds(trial: Trial) -> str:
        return f"{1000 * (trial.seconds or 0):.3g} ms"

    others = [
        trial.fault.rstrip(".") if trial.fault else f"{trial.engine} took {milliseconds(trial)}"
        for trial in trials
        if trial is not best
    ]
    return "; ".join([f"{how} at {milliseconds(best)} a call", *others])
