"""The ranks of a run, and what else loaders need to know of the process that trains."""

import math
import os
from dataclasses import dataclass

import torch
from torch import distributed

from pointmill.threads import allowed_cores


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that train together."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        """The ranks of the process group, or else those that a launcher such as torchrun set."""
        if distributed.is_available() and distributed.is_initialized():
            rank, size = distributed.get_rank(), distributed.get_world_size()
        else:
            rank = int(os.environ.get("RANK", 0))
            size = int(os.environ.get("WORLD_SIZE", 1))
        local = os.environ.get("LOCAL_RANK", rank), os.environ.get("LOCAL_WORLD_SIZE", size)
        return cls(rank, size, *map(int, local))

    @property
    def shard(self) -> int:
        """The shard of the work that it takes. A pipeline may have a rank and still be alone."""
        return self.rank % self.size

    @property
    def threads(self) -> int:
        return max(1, allowed_cores() // self.local_size)


@dataclass(frozen=True)
class LoaderContext:
    """What loaders need to know of the process that trains, beyond its settings."""

    ranks: Ranks
    deadline: float = math.inf  # on the monotonic clock, for preparing data before the first step
    on_gpu: bool = False

    @classmethod
    def current(cls) -> "LoaderContext":
        """The context of a training loop of the user's own."""
        return cls(Ranks.current(), on_gpu=torch.cuda.is_available())
