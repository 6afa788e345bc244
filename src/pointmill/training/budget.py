"""How long a run lasts, how far it has come, and whether it has been asked to stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Progress:
    """The loop's state, apart from the network and its optimiser. A checkpoint stores it."""

    step: int = 0
    share: float = 0.0  # the fraction of the run that is done
    seconds: float = 0.0  # on the clock so far, reading included
    best: float | None = None  # validation score
    loss: float = 0.0  # smoothed
    taken: dict[str, int] = field(default_factory=dict)  # batches, by phase
    history: dict[str, list[list[float]]] = field(default_factory=dict)  # steps and values, by tag


class Budget:
    """The length of a run: steps, or seconds counted from `began` on the monotonic clock."""

    def __init__(
        self, steps: int | None, seconds: float | None, began: float, before: Progress
    ) -> None:
        self.steps, self._seconds, self._origin = steps, seconds or 0.0, began - before.seconds
        self._first_fraction = before.share
        self._first_time: float | None = None
        if steps is not None:
            self._first_fraction = min(before.step / steps, 1.0)

    @property
    def spent(self) -> float:
        return time.monotonic() - self._origin

    def fraction_at_start(self) -> float:
        return self._first_fraction

    def fraction_after(self, step: int) -> float:
        """The fraction of the run that is done after `step`.

        A timed schedule starts after its first step, which may have had to compile kernels.
        """
        if self.steps is not None:
            return step / self.steps
        now = self.spent
        self._first_time = first = now if self._first_time is None else self._first_time
        if now >= self._seconds:
            return 1.0
        return self._first_fraction + (1 - self._first_fraction) * (now - first) / (
            self._seconds - first
        )


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that Ctrl-C or SIGTERM sets, so that the step finishes. A second Ctrl-C raises."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def request(number: int, frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, previous[signal.SIGINT])
        stop.set()

    previous = {
        number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
