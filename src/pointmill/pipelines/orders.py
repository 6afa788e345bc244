"""Starting the processes that carry out an order."""

import os
from functools import partial

from pointmill.errors import PointmillError
from pointmill.launch import launch
from pointmill.pipelines.run import Order, Run, require_free


def fulfil(order: Order, processes: int) -> Run:
    if order.resume and order.overwrite:
        raise PointmillError("A run cannot be both resumed and overwritten. Leave out one.")
    if processes < 1 or (processes > 1 and "WORLD_SIZE" in os.environ):
        raise PointmillError(
            f"Cannot start {processes} processes. Give 1 or more, and under torchrun leave it out."
        )
    if "WORLD_SIZE" not in os.environ:  # else the first rank checks, for all
        require_free(order.folder, order.overwrite or order.resume)
    if processes == 1:
        _carry_out(order)
    else:
        launch(partial(_carry_out, order), processes)
    return Run(order.folder)


def _carry_out(order: Order) -> None:
    from pointmill.pipelines.session import carry_out

    carry_out(order)
