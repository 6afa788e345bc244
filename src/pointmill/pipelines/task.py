"""What a task gives the pipelines, which know no task themselves."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from pointmill.config.experiment import Experiment
from pointmill.errors import ModelError
from pointmill.networks.network import Net
from pointmill.runtime.tensors import Arrays
from pointmill.tasks.table import SPECS
from pointmill.training.loop import Lesson


@dataclass(frozen=True)
class Probes:
    """Simulated inputs, so that a bundle gives away none of the data that it was trained on."""

    small: Arrays  # which the bundle keeps
    larger: Arrays  # along every free axis
    copies: int | None = None  # of the small one that are as much work as a real input


@dataclass(frozen=True)
class Task:
    # From a request, threads, seconds for reading, and the settings that come before defaults.
    plan: Callable[[Any, int, float, dict[str, Any]], Experiment]
    settings_of: Callable[[Any], dict[str, Any]]  # those that a spec's weights are tied to
    start: Callable[[Any, Any], Net]  # for an experiment, from any trained network
    lesson: Callable[..., Lesson]  # from an experiment, a network, `val` loaders and a `team`
    probes: Callable[[Any], Probes]  # for a spec


def task_named(name: str) -> Task:
    """Each has a package here, whose module `task` has its `TASK`."""
    if name not in SPECS:
        raise ModelError(f"This pointmill cannot train or export for {name!r}. Upgrade it.")
    task: Task = import_module(f"{__package__}.{name}.task").TASK
    return task
