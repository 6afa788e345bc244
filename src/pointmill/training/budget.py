"""How long a run lasts, and the learning rate along the way."""

import math
import time
from dataclasses import dataclass

_WARMUP = 0.04  # of the run


@dataclass(frozen=True)
class Budget:
    """Either a number of steps or a deadline on the monotonic clock."""

    steps: int | None = None
    deadline: float = math.inf

    def progress(self, step: int, started: float) -> float:
        """From 0, at step 0 or the time `started`, to 1 when the run is over."""
        if self.steps is not None:
            return step / self.steps
        now = time.monotonic()
        return 1.0 if now >= self.deadline else (now - started) / (self.deadline - started)


def rate_factor(progress: float) -> float:
    """A straight rise from a tenth of the peak, then half a cosine down to nothing."""
    if progress < _WARMUP:
        return 0.1 + 0.9 * progress / _WARMUP
    return (1 + math.cos(math.pi * (progress - _WARMUP) / (1 - _WARMUP))) / 2
