"""The number of threads on a made-up machine."""

import logging

import pytest
import torch

from pointmill.training import fair_share as sharing


@pytest.fixture
def threads_with(monkeypatch):
    """The threads after each second in which so many cores were to be had, and then at the end."""

    def follow(cores, adapt):
        clock, threads, seen = [0.0, 0.0], [8], []
        monkeypatch.setattr(sharing, "_clocks", lambda: tuple(clock))
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
        monkeypatch.setattr(torch, "set_num_threads", threads.append)
        with sharing.fair_share(adapt=adapt) as update:
            for free in cores:
                clock[:] = clock[0] + 1, clock[1] + free
                update()
                seen.append(threads[-1])
        return [*seen, threads[-1]]

    return follow


def test_threads_follow_the_free_cores(threads_with):
    assert threads_with([7.9, 5.2, 0.3, 64, 1.3], adapt=True) == [8, 5, 1, 8, 1, 8]


def test_a_run_in_steps_keeps_its_threads_and_hints_once(threads_with, caplog):
    with caplog.at_level(logging.INFO, "pointmill"):
        assert threads_with([8, 3, 2], adapt=False) == [8] * 4
    [message] = caplog.messages
    assert "OMP_NUM_THREADS=3" in message
