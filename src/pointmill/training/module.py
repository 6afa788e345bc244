"""The interface between a task and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pointmill.networks.network import TaskNetwork, tensors_of
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.distributed import DistributedContext
from pointmill.training.tensorboard import TensorBoardLogger
from pointmill.visualization.report import ReportData


@dataclass(frozen=True)
class Validation:
    """The result of one pass over the validation data."""

    score: float  # higher is better
    summary: str
    scalars: dict[str, float]  # for TensorBoard
    metrics: dict[str, Any]  # for the checkpoint and the bundle
    report_data: Callable[[], ReportData]  # for the report


class TrainingModule(Protocol):
    """A network with its loss and its validation, as the loop uses them."""

    @property
    def network(self) -> nn.Module: ...

    def loss(self, network: nn.Module, batch: Any) -> Tensor:
        """The loss of a batch. `network` is the module's own, wrapped for data parallelism."""

    def validate(self, logger: TensorBoardLogger, step: int) -> Validation:
        """Score the network. Every rank calls it, and all get the same result."""

    def checkpoint(self, step: int, metrics: dict[str, Any]) -> Checkpoint: ...


class TaskModule(ABC):
    """The base of each task's `TrainingModule`."""

    def __init__(
        self,
        experiment: Any,
        network: TaskNetwork,
        val: Sequence[DataLoader[Any]],
        dist: DistributedContext,
    ) -> None:
        self._experiment, self._val, self._dist = experiment, val, dist
        self.network = network.to(dist.device)

    @abstractmethod
    def loss(self, network: nn.Module, batch: Any) -> Tensor: ...

    @abstractmethod
    def validate(self, logger: TensorBoardLogger, step: int) -> Validation: ...

    def inputs(self, batch: Any) -> dict[str, Tensor]:
        """The inputs for every part of the network, from a training batch."""
        return tensors_of(batch["inputs"], self._dist.device)

    def checkpoint(self, step: int, metrics: dict[str, Any]) -> Checkpoint:
        spec = self.network.spec.model_dump(mode="json")
        experiment = self._experiment.model_dump(mode="json")
        return Checkpoint(
            self._experiment.task, spec, experiment, step, metrics, self.network.state_dict()
        )


@contextmanager
def single_threaded_operators() -> Iterator[None]:
    """Run each PyTorch operator on one thread.

    Sums then round alike however many cores a rank has, and so scores do not depend on that.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
