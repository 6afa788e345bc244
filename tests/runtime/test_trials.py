"""Timing, by a made-up clock."""

import math
from dataclasses import dataclass

import pytest

from pointmill.runtime.trials import Trial, best_of, reason_for, time_sessions


class Clock:
    """Stands in for the module `time`."""

    def __init__(self):
        self.now = self.used = 0.0
        self.spinning = {}  # until when each session's threads spin

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.used

    def sleep(self, seconds):
        self.used += sum(min(max(end - self.now, 0), seconds) for end in self.spinning.values())
        self.now += seconds


@dataclass(eq=False)
class Spinner:
    """A call takes 10 ms, or twice that while another's threads spin."""

    clock: Clock
    spin: float

    def run(self, inputs):
        clock = self.clock
        hindered = any(end > clock.now for other, end in clock.spinning.items() if other != self)
        clock.now += 0.02 if hindered else 0.01
        clock.spinning[self] = clock.now + self.spin


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("pointmill.runtime.trials.time", clock := Clock())
    return clock


def test_a_session_is_not_slowed_by_the_idle_threads_of_the_last(clock):
    sessions = [Spinner(clock, 0.08), Spinner(clock, 0)]
    assert time_sessions(sessions, [{}]) == pytest.approx([0.01, 0.01])


def test_a_program_that_never_rests_is_timed_all_the_same(clock):
    clock.spinning["another thread"] = math.inf
    assert time_sessions([Spinner(clock, 0)], [{}]) == pytest.approx([0.02])
    assert clock.now < 0.3


@pytest.mark.parametrize(("memory", "winner"), [(4e8, "rival"), (5e8, "rival"), (8e8, "default")])
def test_an_engine_must_repay_its_memory_with_speed(memory, winner):
    trials = [
        Trial("default", "1", seconds=0.03, size=1, memory=4e8),
        Trial("rival", "1", seconds=0.02, size=1, memory=memory),
    ]
    assert (best := best_of(trials)).engine == winner
    assert ("but 400 MB more memory" in reason_for(best, trials)) == (winner == "default")
