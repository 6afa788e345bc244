"""What the lessons of all tasks share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from pointmill.networks.network import TaskNetwork, tensors_of
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.distributed import DistributedContext


class TaskModule:
    def __init__(
        self,
        experiment: Any,
        network: TaskNetwork,
        val: Sequence[DataLoader[Any]],
        team: DistributedContext,
    ) -> None:
        self._experiment, self._val, self._team = experiment, val, team
        self.network = network.to(team.device)

    def inputs(self, batch: Any) -> dict[str, torch.Tensor]:
        """For every part of the network, from a training batch."""
        return tensors_of(batch["inputs"], self._team.device)

    def checkpoint(self, step: int, metrics: dict[str, Any]) -> Checkpoint:
        spec = self.network.spec.model_dump(mode="json")
        experiment = self._experiment.model_dump(mode="json")
        return Checkpoint(
            self._experiment.task, spec, experiment, step, metrics, self.network.state_dict()
        )


@contextmanager
def single_threaded_operators() -> Iterator[None]:
    """Sums then round alike however many cores a rank has, and so scores do not depend on that."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
