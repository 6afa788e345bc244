"""What a sitting starts from: a checkpoint, another model, or nothing."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from pointmill.config.experiment import DEFAULT_TIME, Experiment
from pointmill.config.stacking import experiment_of
from pointmill.errors import PointmillError
from pointmill.networks.network import Net
from pointmill.pipelines import resuming
from pointmill.pipelines import run as layout
from pointmill.pipelines.task import task_named
from pointmill.pipelines.weights import load_network, restored
from pointmill.progress import log
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.team import Team

_CENSUS_SHARE = 0.05  # of a time budget


@dataclass(frozen=True)
class Start:
    experiment: Experiment
    network: Net
    checkpoint: Checkpoint | None = None


def decide_start(order: layout.Order, origin: Net | None, team: Team) -> Start:
    if team.leads:
        layout.require_free(order.folder, order.overwrite, order.resume)
    if order.resume and (checkpoint := resuming.latest_checkpoint(order.folder)):
        first = layout.read_record(order.folder / layout.REQUEST, resuming.DELETE)
        experiment = resuming.continued(checkpoint, order.request, first)
        resuming.require_something_to_gain(order.folder, checkpoint, experiment)
        log.info("Resuming after step %d", checkpoint.step)
        if (before := checkpoint.training["processes"]) != team.ranks.size:
            log.warning("The run had %d processes, so its batches will now differ.", before)
        network = restored(checkpoint.task, checkpoint.spec, checkpoint.weights, order.folder)
        return Start(experiment, network, _refitted(checkpoint, experiment))

    if init := order.request.at("training.init"):
        origin = load_network(Path(init))
    asked = experiment_of(order.request)
    _require_fit(asked, origin)
    length, task = asked.training, task_named(asked.task)
    timed = not (length.steps or length.epochs)
    seconds = _CENSUS_SHARE * (length.time or DEFAULT_TIME) if timed else math.inf
    inherited = task.settings_of(origin.spec) if origin else {}
    experiment = task.plan(order.request, team.ranks.threads, seconds, inherited)
    if origin and asked.quantization and [*experiment.data.classes] != [*origin.spec.classes]:
        raise PointmillError("Quantisation keeps a model's classes. Leave out data.classes.")
    network = task.start(experiment, origin)
    size = sum(parameter.numel() for parameter in network.parameters())
    log.info("%s with %s weights", network.spec.network.name, f"{size:,}")
    return Start(experiment, network)


def _require_fit(asked: Experiment, origin: Net | None) -> None:
    if origin and asked.task != origin.spec.TASK:
        raise PointmillError(
            f"The model to start from is for {origin.spec.TASK}, and the data for {asked.task}. "
            "Give another --init."
        )
    if origin and origin.spec.int8:
        name = asked.training.init or "The model"
        raise PointmillError(f"{name} is int8. Start from the run that it was made from.")
    if asked.quantization and not origin:
        raise PointmillError("Quantisation needs a trained model. Use `pointmill quantize RUN`.")


def _refitted(checkpoint: Checkpoint, experiment: Experiment) -> Checkpoint:
    """A run that is given another time has done another share of it."""
    seconds, progress = experiment.training.time, checkpoint.training["progress"]
    if seconds is None or seconds == checkpoint.experiment["training"]["time"]:
        return checkpoint
    progress = {**progress, "share": min(progress["seconds"] / seconds, 1.0)}
    return replace(checkpoint, training={**checkpoint.training, "progress": progress})
