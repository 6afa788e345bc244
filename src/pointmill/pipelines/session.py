"""One sitting of a training run, on one of its ranks: from the request to the bundle."""

import math
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pointmill.config.experiment import Experiment
from pointmill.loaders.ranks import Ranks
from pointmill.networks.network import Net
from pointmill.pipelines import advice, bundling
from pointmill.pipelines import run as layout
from pointmill.pipelines.data_files import files_of, fingerprints, least_open
from pointmill.pipelines.feeding import (
    datasets_of,
    open_loaders,
    phases_of,
    sample_names,
    warn_of_unlearnt_codes,
)
from pointmill.pipelines.imitation import Imitation
from pointmill.pipelines.reporting import write_report
from pointmill.pipelines.resuming import require_same_data
from pointmill.pipelines.run_lock import run_lock
from pointmill.pipelines.starting import Start, decide_start
from pointmill.pipelines.task import task_named
from pointmill.pipelines.weights import load_network
from pointmill.progress import log
from pointmill.training.budget import Budget
from pointmill.training.loop import VALIDATE_AT, Lesson, Outcome, Outputs, Phase, Trainer
from pointmill.training.team import Team, joined, torch_device

_PREPARING_SHARE = 0.1  # of a time budget, before training must start


def carry_out(order: layout.Order) -> None:
    """Alone, or as one of a launcher's ranks."""
    ranks = Ranks.current()
    with joined(ranks, torch_device(order.device, ranks)) as team:
        train_with(team, order)


def train_with(
    team: Team, order: layout.Order, origin: Net | None = None
) -> tuple[Net, Experiment]:
    """The network with its best weights, and the settings. It starts from any `origin`."""
    with ExitStack() as held:
        if order.processes == 1:
            team.decide(lambda: held.enter_context(run_lock(order.folder)) if team.leads else None)
        return _train(team, order, origin)


def _train(team: Team, order: layout.Order, origin: Net | None) -> tuple[Net, Experiment]:
    start = team.decide(lambda: decide_start(order, origin, team))
    experiment, folder, settings = start.experiment, order.folder, start.experiment.training
    ready_by = time.monotonic() + _PREPARING_SHARE * (settings.time or math.inf)
    with ExitStack() as stack:
        loaders = open_loaders(experiment, team, ready_by, stack)
        sources = team.decide(lambda: _begin(order, start, loaders) if team.leads else [])
        lesson = _lesson(start, loaders["val"], loaders["train"][0], team)
        outputs = Outputs(folder / layout.BEST, folder / layout.LAST, folder / layout.LOGS, sources)
        trainer = Trainer(lesson, settings, team, outputs)
        if start.checkpoint:
            trainer.restore(start.checkpoint)
        outcome = _fit(trainer, start, phases_of(settings, loaders), order.began)
        validation = trainer.validation_of(outcome.checkpoint)
        if settings.time and not order.request.at("data.classes"):
            warn_of_unlearnt_codes(loaders["train"])

    def finish() -> Net:
        resume = advice.resume_command(order, experiment)
        try:
            _export(order, outcome)
            write_report(folder, experiment, outcome, validation, trainer.progress, sources)
        except KeyboardInterrupt:
            log.warning("The weights are saved. To finish the whole run: %s", resume)
            raise
        if outcome.interrupted:
            log.info("To go on, run: %s", resume)
        else:
            fresh = not (origin or settings.init)
            advice.warn_if_undertrained(order, experiment, outcome.steps, fresh)
        return load_network(outcome.checkpoint)

    network = team.decide(finish if team.leads else lambda: start.network)
    if outcome.interrupted and outcome.steps != settings.stop_at:
        raise KeyboardInterrupt
    return network, experiment


def _begin(order: layout.Order, start: Start, loaders: dict[str, list[Any]]) -> list[Path]:
    """Set up the run folder. Returns the files that its pictures must be no more open than."""
    names = {split: sample_names(start.experiment, split, own) for split, own in loaders.items()}
    datasets = datasets_of(loaders)
    marks = fingerprints(path for dataset in datasets for path in files_of(dataset))
    if start.checkpoint:
        require_same_data(order.folder, names, marks)
    layout.begin(order, start.experiment, names, marks, afresh=start.checkpoint is None)
    return least_open(datasets)


def _lesson(start: Start, val: list[Any], train: Any, team: Team) -> Lesson:
    experiment, task = start.experiment, task_named(start.experiment.task)
    lesson_for = partial(task.lesson, experiment, val=val, team=team)
    if experiment.quantization is None:
        return lesson_for(start.network.train())
    original, resumed = start.network, start.network if start.checkpoint else None
    if resumed:
        original = task.start(experiment, load_network(Path(experiment.training.init or "")))
    return Imitation(lesson_for, original, resumed, train, experiment.quantization, team)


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


def _export(order: layout.Order, outcome: Outcome) -> None:
    model = order.folder / layout.MODEL
    try:
        bundling.write_bundle(outcome.checkpoint, model)
    except KeyboardInterrupt:
        log.warning("The export was stopped. To finish it, run: %s", advice.export_command(order))
        raise
    trained = f"Trained for {outcome.steps} steps. " if outcome.steps else ""
    log.info("%sThe model is in %s", trained, model)
