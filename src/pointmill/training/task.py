"""What a task gives the pipelines, which know no task themselves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pointmill.config.experiment import Experiment
from pointmill.errors import ModelError
from pointmill.networks.network import TaskNetwork
from pointmill.runtime.tensors import Arrays
from pointmill.tasks import TASKS, get_task
from pointmill.training.trainer import TrainingModule

DATA = "simulated"  # the folder of a demo's data


@dataclass(frozen=True)
class Demo:
    evaluation: Any
    result: Path  # for one of the test files
    picture: Path
    report: Path


@dataclass(frozen=True)
class Probes:
    """Simulated inputs, so that a bundle gives away none of the data that it was trained on."""

    small: Arrays  # which the bundle keeps
    larger: Arrays  # along every free axis
    copies: int | None = None  # of the small one that are as much work as a real input


@dataclass(frozen=True)
class TaskTraining:
    """The part of a `Task` that needs PyTorch."""

    networks: Mapping[str, type[TaskNetwork]]  # by the name in `network.name`
    # From a request, threads, seconds for reading, and the settings that come before defaults.
    plan: Callable[[Any, int, float, dict[str, Any]], Experiment]
    settings_of: Callable[[Any], dict[str, Any]]  # those that a spec's weights are tied to
    start: Callable[[Any, Any], TaskNetwork]  # for an experiment, from any trained network
    module: Callable[..., TrainingModule]  # from an experiment, a network, `val` and a `team`
    probes: Callable[[Any], Probes]  # for a spec
    demo_outputs: Callable[[], list[str]]  # the files that the demo writes, beside a run's
    run_demo: Callable[
        [Path, Path, str | None], Demo
    ]  # from folders for data and run, and a device


def get_training(task: str) -> TaskTraining:
    if task not in TASKS:
        raise ModelError(f"This pointmill cannot train or export for {task!r}. Upgrade it.")
    return get_task(task).load_training()
