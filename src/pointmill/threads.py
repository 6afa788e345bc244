"""How many threads to use, and how to keep them fed in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import TypeVar

from pointmill.errors import PointmillError

T = TypeVar("T")
R = TypeVar("R")

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def allowed_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.exists() else ("max", "")
    if quota == "max":
        return cores or 1
    return max(1, min(cores or 1, round(int(quota) / int(period))))


def thread_count(asked: int | None) -> int:
    if asked is not None and not (isinstance(asked, Integral) and asked >= 1):
        raise PointmillError(f"Cannot run on {asked!r} threads. Give 1 or more.")
    return int(asked or allowed_cores())


def map_ahead(
    pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[R, None, None]:
    """Like `pool.map`, with at most `ahead` items in flight. Closing it leaves none running."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def map_in_waves(
    pool: Executor, work: Callable[[T], R], items: Iterable[T], size: int
) -> Iterator[R]:
    """Like `pool.map`, drawing `size` items and finishing them before it draws more.

    This suits a source that holds the GIL while it uses every core, as the LAZ decoder does:
    workers running beside it would stall at each NumPy call.
    """
    items = iter(items)
    while wave := list(islice(items, size)):
        yield from pool.map(work, wave)
