"""Starting the processes that carry out an order."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from pointmill.errors import PointmillError
from pointmill.training.processes import launch
from pointmill.training.run_folder import Run, TrainRequest, require_free, run_lock

_MOST_PROCESSES = 16  # or, on a larger machine, two for each core


def launch_training(order: TrainRequest) -> Run:
    if order.resume and order.overwrite:
        raise PointmillError("A run cannot be both resumed and overwritten. Leave out one.")
    most = 1 if _under_torchrun() else max(_MOST_PROCESSES, 2 * (os.cpu_count() or 1))
    if not 1 <= order.processes <= most:
        remedy = "Under torchrun, leave it out" if most == 1 else f"Give 1 or more, up to {most}"
        raise PointmillError(f"Cannot start {order.processes} processes. {remedy}.")
    with launcher_lock(order.folder):
        if not _under_torchrun():  # else the first rank checks, for all
            require_free(order.folder, order.overwrite, order.resume)
        if order.processes == 1:
            _train_worker(order)
        else:
            launch(partial(_train_worker, order), order.processes)
    return Run(order.folder)


def launcher_lock(folder: Path) -> AbstractContextManager[None]:
    """The run's lock. Under torchrun it is left to the first rank, which can tell the others."""
    return nullcontext() if _under_torchrun() else run_lock(folder)


def _under_torchrun() -> bool:
    return "WORLD_SIZE" in os.environ


def _train_worker(order: TrainRequest) -> None:
    from pointmill.training.session import train_worker

    train_worker(order)
