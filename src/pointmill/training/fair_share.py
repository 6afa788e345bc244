"""Keeping PyTorch's threads to the cores that other programs leave free.

Its threads wait for each other after every operation. One that has to share a core holds up all the
rest, so on a busy machine fewer threads are several times as fast.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

from pointmill.progress import log

_INTERVAL = 0.5  # seconds between looks at the machine
_ENOUGH = 0.7  # of a core, to be worth a thread


@contextmanager
def fair_share(*, adapt: bool) -> Iterator[Callable[[], None]]:
    """Give a function to call after each step, which sets the number of threads for the next.

    That number changes how sums are rounded. Without `adapt` it stays, and the user gets a hint.
    """
    most, then, hinted = torch.get_num_threads(), _clocks(), False

    def update() -> None:
        nonlocal then, hinted
        if most == 1 or (now := _clocks())[0] < then[0] + _INTERVAL:
            return
        cores, then = (now[1] - then[1]) / (now[0] - then[0]), now
        threads = min(max(math.floor(cores + 1 - _ENOUGH), 1), most)
        if adapt:
            torch.set_num_threads(threads)
        elif cores < _ENOUGH * most and not hinted:
            hinted = True
            log.info(
                "Other programs are using the cores. A run in steps keeps its threads, so that it "
                "repeats exactly. It may be faster with --time, or with OMP_NUM_THREADS=%d.",
                threads,
            )

    try:
        yield update
    finally:
        torch.set_num_threads(most)


def _clocks() -> tuple[float, float]:
    """The time, and the core-seconds so far that this process has had or could have had."""
    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    unused = sum(
        getattr(times, state, 0.0)
        for core, times in enumerate(cores)
        for state in ("idle", "iowait", "steal")
        if core in allowed
    )
    return time.monotonic(), time.process_time() + unused
