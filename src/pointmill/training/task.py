"""What a task gives the training code, which knows no task itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from torch.utils.data import DataLoader

from pointmill.config.experiment import Experiment
from pointmill.config.settings import Settings
from pointmill.errors import ModelError
from pointmill.networks.network import TaskNetwork
from pointmill.runtime.tensors import Arrays
from pointmill.tasks import TASKS, get_task
from pointmill.training.distributed import DistributedContext
from pointmill.training.module import TaskModule

DATA = "simulated"  # the folder of a demo's data

E = TypeVar("E", bound=Experiment)
E_co = TypeVar("E_co", bound=Experiment, covariant=True)
S = TypeVar("S", bound=Settings)
N = TypeVar("N", bound=TaskNetwork)


@dataclass(frozen=True)
class Demo:
    """The scores and files that a demo ends with."""

    evaluation: Any
    result: Path  # for one of the test files
    picture: Path
    report: Path


@dataclass(frozen=True)
class Probes:
    """The inputs on which an exported graph is checked.

    They are simulated, so that a bundle gives away none of the data that it was trained on.
    """

    small: Arrays  # which the bundle keeps
    larger: Arrays  # along every free axis
    copies: int | None = None  # of the small one that are as much work as a real input


class Planner(Protocol[E_co]):
    def __call__(
        self, request: Mapping[str, Any], threads: int, seconds: float, inherited: Mapping[str, Any]
    ) -> E_co:
        """Fill in all that the request leaves open, reading the data for about `seconds`.

        `inherited` has the settings of a pretrained model, which come before other defaults.
        """


class DemoRunner(Protocol):
    def __call__(self, data: Path, folder: Path, device: str | None) -> Demo:
        """Simulate data in `data`, then train, score and draw in the run folder `folder`."""


@dataclass(frozen=True)
class TrainingRecipe(Generic[E, S, N]):
    """The part of a `Task` that needs PyTorch, typed by its experiment, spec and network."""

    networks: Mapping[str, type[N]]  # by the name in `network.name`
    plan: Planner[E]
    settings_of: Callable[[S], dict[str, Any]]  # the settings that a model's weights are tied to
    init_network: Callable[[E, TaskNetwork | None], TaskNetwork]  # with any pretrained weights
    module: Callable[[E, N, Sequence[DataLoader[Any]], DistributedContext], TaskModule]
    probes: Callable[[S], Probes]
    demo_outputs: Callable[[], list[str]]  # the files that the demo writes, beside a run's
    run_demo: DemoRunner
    # Called with the training wrappers after a timed run that took its classes from the data.
    warn_of_late_labels: Callable[[Sequence[object]], None] = lambda wrappers: None


TaskTraining = TrainingRecipe[Any, Any, Any]  # as code that serves every task sees it


def get_training(task: str) -> TaskTraining:
    """The training part of the task with this name."""
    if task not in TASKS:
        raise ModelError(f"This pointmill cannot train or export for {task!r}. Upgrade it.")
    return get_task(task).load_training()
