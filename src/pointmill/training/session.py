"""One sitting of a training run, on one of its ranks: from the request to the bundle."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pointmill.config.experiment import DEFAULT_TIME, Experiment
from pointmill.config.stacking import experiment_of
from pointmill.errors import PointmillError
from pointmill.loaders.ranks import Ranks
from pointmill.networks.network import TaskNetwork
from pointmill.progress import log
from pointmill.training import advice, export, resume, run_folder
from pointmill.training.budget import Budget
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.dataloaders import (
    datasets_of,
    open_loaders,
    phases_of,
    sample_names,
    warn_of_unlearnt_codes,
)
from pointmill.training.distributed import DistributedContext, joined, torch_device
from pointmill.training.qat import QatDistillation
from pointmill.training.report import write_report
from pointmill.training.resume import files_of, fingerprints, least_open, require_same_data
from pointmill.training.run_folder import run_lock
from pointmill.training.task import get_training
from pointmill.training.trainer import VALIDATE_AT, Outcome, Outputs, Phase, Trainer, TrainingModule
from pointmill.training.weights import load_network, restored

_CENSUS_SHARE = 0.05  # of a time budget


@dataclass(frozen=True)
class Start:
    experiment: Experiment
    network: TaskNetwork
    checkpoint: Checkpoint | None = None


def decide_start(
    order: run_folder.TrainRequest, origin: TaskNetwork | None, team: DistributedContext
) -> Start:
    if team.is_main:
        run_folder.require_free(order.folder, order.overwrite, order.resume)
    if order.resume and (checkpoint := resume.latest_checkpoint(order.folder)):
        first = run_folder.read_record(order.folder / run_folder.REQUEST, resume.DELETE)
        experiment = resume.continued(checkpoint, order.request, first)
        resume.require_something_to_gain(order.folder, checkpoint, experiment)
        log.info("Resuming after step %d", checkpoint.step)
        if (before := checkpoint.training["processes"]) != team.ranks.size:
            log.warning("The run had %d processes, so its batches will now differ.", before)
        network = restored(checkpoint.task, checkpoint.spec, checkpoint.weights, order.folder)
        return Start(experiment, network, _refitted(checkpoint, experiment))

    if init := order.request.at("training.init"):
        origin = load_network(Path(init))
    asked = experiment_of(order.request)
    _require_fit(asked, origin)
    length, task = asked.training, get_training(asked.task)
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


def _require_fit(asked: Experiment, origin: TaskNetwork | None) -> None:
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


_PREPARING_SHARE = 0.1  # of a time budget, before training must start


def train_worker(order: run_folder.TrainRequest) -> None:
    """Alone, or as one of a launcher's ranks."""
    ranks = Ranks.current()
    with joined(ranks, torch_device(order.device, ranks)) as team:
        train_with(team, order)


def train_with(
    team: DistributedContext, order: run_folder.TrainRequest, origin: TaskNetwork | None = None
) -> tuple[TaskNetwork, Experiment]:
    """The network with its best weights, and the settings. It starts from any `origin`."""
    with ExitStack() as held:
        if order.processes == 1:
            team.run_on_main(
                lambda: held.enter_context(run_lock(order.folder)) if team.is_main else None
            )
        return _train(team, order, origin)


def _train(
    team: DistributedContext, order: run_folder.TrainRequest, origin: TaskNetwork | None
) -> tuple[TaskNetwork, Experiment]:
    start = team.run_on_main(lambda: decide_start(order, origin, team))
    experiment, folder, settings = start.experiment, order.folder, start.experiment.training
    ready_by = time.monotonic() + _PREPARING_SHARE * (settings.time or math.inf)
    with ExitStack() as stack:
        loaders = open_loaders(experiment, team, ready_by, stack)
        sources = team.run_on_main(lambda: _begin(order, start, loaders) if team.is_main else [])
        lesson = _lesson(start, loaders["val"], loaders["train"][0], team)
        outputs = Outputs(
            folder / run_folder.BEST, folder / run_folder.LAST, folder / run_folder.LOGS, sources
        )
        trainer = Trainer(lesson, settings, team, outputs)
        if start.checkpoint:
            trainer.restore(start.checkpoint)
        outcome = _fit(trainer, start, phases_of(settings, loaders), order.began)
        validation = trainer.validation_of(outcome.checkpoint)
        if settings.time and not order.request.at("data.classes"):
            warn_of_unlearnt_codes(loaders["train"])

    def finish() -> TaskNetwork:
        command = advice.resume_command(order, experiment)
        try:
            _export(order, outcome)
            write_report(folder, experiment, outcome, validation, trainer.progress, sources)
        except KeyboardInterrupt:
            log.warning("The weights are saved. To finish the whole run: %s", command)
            raise
        if outcome.interrupted:
            log.info("To go on, run: %s", command)
        else:
            fresh = not (origin or settings.init)
            advice.warn_if_undertrained(order, experiment, outcome.steps, fresh)
        return load_network(outcome.checkpoint)

    network = team.run_on_main(finish if team.is_main else lambda: start.network)
    if outcome.interrupted and outcome.steps != settings.stop_at:
        raise KeyboardInterrupt
    return network, experiment


def _begin(
    order: run_folder.TrainRequest, start: Start, loaders: dict[str, list[Any]]
) -> list[Path]:
    """Set up the run folder. Returns the files that its pictures must be no more open than."""
    names = {split: sample_names(start.experiment, split, own) for split, own in loaders.items()}
    datasets = datasets_of(loaders)
    marks = fingerprints(path for dataset in datasets for path in files_of(dataset))
    if start.checkpoint:
        require_same_data(order.folder, names, marks)
    run_folder.begin(order, start.experiment, names, marks, afresh=start.checkpoint is None)
    return least_open(datasets)


def _lesson(start: Start, val: list[Any], train: Any, team: DistributedContext) -> TrainingModule:
    experiment, task = start.experiment, get_training(start.experiment.task)
    lesson_for = partial(task.module, experiment, val=val, team=team)
    if experiment.quantization is None:
        return lesson_for(start.network.train())
    original, resumed = start.network, start.network if start.checkpoint else None
    if resumed:
        original = task.start(experiment, load_network(Path(experiment.training.init or "")))
    return QatDistillation(lesson_for, original, resumed, train, experiment.quantization, team)


def _fit(trainer: Trainer, start: Start, phases: list[Phase], began: float) -> Outcome:
    settings, quantization = start.experiment.training, start.experiment.quantization
    if quantization and quantization.mode == "ptq":
        return trainer.settle()
    if quantization and not start.checkpoint:  # training must then beat calibration
        trainer.settle()
    steps = settings.steps
    if settings.epochs:
        steps = round(settings.epochs * len(phases[-1].loader) / phases[-1].share)
    budget = Budget(steps, settings.time, began, trainer.progress)
    return trainer.fit(phases, budget, [1.0] if quantization else VALIDATE_AT)


def _export(order: run_folder.TrainRequest, outcome: Outcome) -> None:
    model = order.folder / run_folder.MODEL
    try:
        export.write_bundle(outcome.checkpoint, model)
    except KeyboardInterrupt:
        log.warning("The export was stopped. To finish it, run: %s", advice.export_command(order))
        raise
    trained = f"Trained for {outcome.steps} steps. " if outcome.steps else ""
    log.info("%sThe model is in %s", trained, model)
