"""One sitting of a training run, on one of its ranks: from the request to the bundle."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.config.data import PHASES
from pointmill.config.experiment import DEFAULT_TIME, Experiment
from pointmill.config.stacking import experiment_of
from pointmill.config.training import Training
from pointmill.config.tree import Tree
from pointmill.datasets.entries import entries, title
from pointmill.errors import PointmillError
from pointmill.loaders import VoxelDatasetWrapper, build_dataloader
from pointmill.loaders.cache import prune_cache
from pointmill.loaders.ranks import Ranks
from pointmill.networks.network import Net
from pointmill.pipelines import bundling, resuming
from pointmill.pipelines import run as layout
from pointmill.pipelines.imitation import Imitation
from pointmill.pipelines.reporting import write_report
from pointmill.pipelines.task import task_named
from pointmill.pipelines.weights import load_network, restored
from pointmill.progress import log
from pointmill.training.budget import Budget
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.loop import VALIDATE_AT, Lesson, Outcome, Outputs, Phase, Trainer
from pointmill.training.team import Team, joined, torch_device

_CENSUS_SHARE, _PREPARING_SHARE = 0.05, 0.1  # of a time budget, before training must start


@dataclass(frozen=True)
class _Start:
    experiment: Experiment
    network: Net
    checkpoint: Checkpoint | None = None


def carry_out(order: layout.Order) -> None:
    """Alone, or as one of a launcher's ranks."""
    ranks = Ranks.current()
    with joined(ranks, torch_device(order.device, ranks)) as team:
        train_with(team, order)


def train_with(
    team: Team, order: layout.Order, origin: Net | None = None
) -> tuple[Net, Experiment]:
    """The network with its best weights, and the settings. It starts from any `origin`."""
    start = team.decide(lambda: _start(order, origin, team))
    experiment, folder, settings = start.experiment, order.folder, start.experiment.training
    ready_by = time.monotonic() + _PREPARING_SHARE * (settings.time or math.inf)
    with ExitStack() as stack:
        loaders = _open_loaders(experiment, team, ready_by, stack)
        if team.leads:
            names = {split: _names(experiment, split, own) for split, own in loaders.items()}
            layout.begin(order, experiment, names, afresh=start.checkpoint is None)
        lesson = _lesson(start, loaders["val"], loaders["train"][0], team)
        outputs = Outputs(folder / layout.BEST, folder / layout.LAST, folder / layout.LOGS)
        trainer = Trainer(lesson, settings, team, outputs)
        if start.checkpoint:
            trainer.restore(start.checkpoint)
        outcome = _fit(trainer, start, _phases(settings, loaders), order.began)
        validation = trainer.validation_of(outcome.checkpoint)

    def finish() -> Net:
        network = _bundled(folder, outcome)
        write_report(folder, experiment, outcome, validation, trainer.progress)
        return network

    network = team.decide(finish if team.leads else lambda: start.network)
    if outcome.interrupted and outcome.steps != settings.stop_at:
        raise KeyboardInterrupt
    return network, experiment


def _start(order: layout.Order, origin: Net | None, team: Team) -> _Start:
    if team.leads:
        layout.require_free(order.folder, order.overwrite or order.resume)
    if order.resume and (checkpoint := resuming.latest_checkpoint(order.folder)):
        experiment = resuming.continued(
            checkpoint, order.request, layout.first_request(order.folder)
        )
        log.info("Resuming after step %d", checkpoint.step)
        if (before := checkpoint.training["processes"]) != team.ranks.size:
            log.warning("The run had %d processes, so its batches will now differ.", before)
        network = restored(checkpoint.task, checkpoint.spec, checkpoint.weights, order.folder)
        return _Start(experiment, network, _refitted(checkpoint, experiment))

    if init := order.request.at("training.init"):
        origin = load_network(Path(init))
    length = (asked := experiment_of(order.request)).training
    seconds = (
        math.inf if length.steps or length.epochs else _CENSUS_SHARE * (length.time or DEFAULT_TIME)
    )
    if origin and asked.task != origin.spec.TASK:
        raise PointmillError(
            f"The model to start from is for {origin.spec.TASK}, and the data for {asked.task}. "
            "Give another --init."
        )
    if origin and origin.spec.int8:
        raise PointmillError(
            f"{init or 'The model'} is int8. Start from the run that it was made from."
        )
    if asked.quantization and not origin:
        raise PointmillError("Quantisation needs a trained model. Use `pointmill quantize RUN`.")
    task = task_named(asked.task)
    inherited = task.settings_of(origin.spec) if origin else {}
    experiment = task.plan(order.request, team.ranks.threads, seconds, inherited)
    if origin and asked.quantization and [*experiment.data.classes] != [*origin.spec.classes]:
        raise PointmillError("Quantisation keeps a model's classes. Leave out data.classes.")
    network = task.start(experiment, origin)
    size = sum(parameter.numel() for parameter in network.parameters())
    log.info("%s with %s weights", network.spec.network.name, f"{size:,}")
    return _Start(experiment, network)


def _lesson(start: _Start, val: list[Any], train: Any, team: Team) -> Lesson:
    experiment, task = start.experiment, task_named(start.experiment.task)
    lesson_for = partial(task.lesson, experiment, val=val, team=team)
    if experiment.quantization is None:
        return lesson_for(start.network.train())
    original, resumed = start.network, start.network if start.checkpoint else None
    if resumed:
        original = task.start(experiment, load_network(Path(experiment.training.init or "")))
    return Imitation(lesson_for, original, resumed, train, experiment.quantization, team)


def _phases(settings: Training, loaders: dict[str, list[Any]]) -> list[Phase]:
    early = [name for name in PHASES if name in loaders and name != "train"]
    phases = [Phase(name, loaders[name][0], getattr(settings.phases, name)) for name in early]
    return [*phases, Phase("train", loaders["train"][0], 1 - sum(p.share for p in phases))]


def _fit(trainer: Trainer, start: _Start, phases: list[Phase], began: float) -> Outcome:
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


def _refitted(checkpoint: Checkpoint, experiment: Experiment) -> Checkpoint:
    """A run that is given another time has done another share of it."""
    seconds, progress = experiment.training.time, checkpoint.training["progress"]
    if seconds is None or seconds == checkpoint.experiment["training"]["time"]:
        return checkpoint
    progress = {**progress, "share": min(progress["seconds"] / seconds, 1.0)}
    return replace(checkpoint, training={**checkpoint.training, "progress": progress})


def _open_loaders(
    experiment: Experiment, team: Team, ready_by: float, stack: ExitStack
) -> dict[str, list[Any]]:
    """By split. Training files not reached by `ready_by` are prepared in the background."""
    prune_cache()
    cfg = Tree.of(experiment)
    cfg.runtime = Tree(ranks=team.ranks, ready_by=ready_by, on_gpu=team.device.type == "cuda")
    loaders, points = {}, dict[str, Any]()
    for split in ("val", *(phase for phase in PHASES if getattr(experiment.data, phase))):
        built = build_dataloader(cfg, split)
        loaders[split] = built if isinstance(built, list) else [built]
        for wrapper in _wrappers(loaders[split]):
            stack.callback(getattr(wrapper, "close", lambda: None))
            side = "validation" if split == "val" else "training"
            points[side] = points.get(side, 0) + getattr(wrapper, "class_counts", 1)
    for side, counts in points.items():
        names = np.array(list(experiment.data.classes or {}))
        if absent := ", ".join(names[np.broadcast_to(counts, len(names)) == 0]):
            log.warning("The %s data has no %s. Add a file that has some.", side, absent)
    return loaders


def _wrappers(loaders: Sequence[Any]) -> list[Any]:
    """Those that were built from `data_wrapper`, one for each dataset."""
    outer = [w for loader in loaders for w in getattr(loader.dataset, "datasets", [loader.dataset])]
    return [w.dataset if isinstance(w, VoxelDatasetWrapper) else w for w in outer]


def _names(experiment: Experiment, split: str, loaders: Sequence[Any]) -> list[str]:
    names: list[str] = []
    for entry, wrapper in zip(entries(Tree.of(experiment), split), _wrappers(loaders), strict=True):
        dataset = getattr(wrapper, "dataset", wrapper)
        names += getattr(dataset, "names", [f"{title(entry)}: {len(dataset)} samples"])
    return names


def _bundled(folder: Path, outcome: Outcome) -> Net:
    bundling.write_bundle(outcome.checkpoint, folder / layout.MODEL)
    trained = f"Trained for {outcome.steps} steps. " * bool(outcome.steps)
    log.info("%sThe model is in %s", trained, folder / layout.MODEL)
    if outcome.interrupted:
        log.info("To go on, give the same command with --resume.")
    return load_network(outcome.checkpoint)
