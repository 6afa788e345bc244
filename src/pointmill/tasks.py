"""The table of tasks, and the record that describes one.

Code that serves every task looks it up here by name. A task's package is imported on first use.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pointmill.errors import UnknownNameError

if TYPE_CHECKING:
    from pointmill.config.experiment import Experiment
    from pointmill.formats.source import Hints
    from pointmill.predict.spec import Spec
    from pointmill.training.task import TaskTraining

DEFAULT_TASK = "segmentation"
TASKS = {  # the module that has each one's `TASK`
    DEFAULT_TASK: "pointmill.segmentation.task",
    "detection": "pointmill.detection.task",
}


@dataclass(frozen=True)
class Task:
    """Everything that the commands need to know of one kind of model."""

    experiment: type["Experiment"]  # its config
    spec: type["Spec"]  # what its bundles store about preprocessing
    layouts: Mapping[str, Callable[[Path], object]]  # by dataset: whether a folder is one
    evaluate: Callable[..., Any]  # from a model, data and the keywords of `pointmill.evaluate`
    describe_dataset: Callable[[Path, "Hints"], dict[str, Any]]  # for `pointmill inspect`
    load_training: Callable[[], "TaskTraining"]  # the part that needs PyTorch


def get_task(name: object) -> Task:
    if not isinstance(name, str) or name not in TASKS:
        raise UnknownNameError(f"There is no task {name!r}. Use one of: {', '.join(TASKS)}.")
    task: Task = import_module(TASKS[name]).TASK
    return task
