"""`pointmill.train`."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic

from pointmill import extras
from pointmill.config.classes import Classes, ClassesLike
from pointmill.config.experiment import CONFIG_SUFFIXES, Data, Experiment
from pointmill.formats.source import Hints
from pointmill.pipelines import run as layout
from pointmill.pipelines.plan import Plan, make_plan
from pointmill.pipelines.run import Run
from pointmill.progress import log
from pointmill.storage import atomic_file
from pointmill.threads import allowed_cores

_DEFAULT_TIME = "5m"
_LENGTHS = {"training.time", "training.steps"}
_CENSUS_SHARE, _PREPARING_SHARE = 0.05, 0.1  # of a time budget, before training must start


def train(
    data: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    classes: ClassesLike | None = None,
    time: str | float | None = None,
    steps: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    label_field: str | None = None,
    units: str | None = None,
    columns: str | Sequence[str] | None = None,
    settings: Mapping[str, object] | None = None,
    overwrite: bool = False,
) -> Run:
    """Train on a folder of labelled files, and leave the best weights as a bundle.

    `data` may also be the `config.yaml` of an earlier run.

    `classes` maps each name to its codes, the first of which is the one written. `time`, such as
    `"5m"` or a number of seconds, includes reading the data; a run given in `steps` repeats
    exactly. `settings` changes any key of the saved config, as in `{"data.voxel_size": 0.5}`.
    """
    started = monotonic()
    extras.require("train", "Training")
    arguments = {
        "data.classes": Classes.of(classes).as_dict() if classes else None,
        "data.label_field": label_field,
        "data.units": units,
        "data.columns": Hints.of(columns=columns).columns,
        "training.time": time,
        "training.steps": steps,
        "training.seed": seed,
    }
    given = {**(settings or {}), **{k: v for k, v in arguments.items() if v is not None}}
    if Path(data).suffix.lower() in CONFIG_SUFFIXES:
        experiment = Experiment.load(Path(data))
    else:
        experiment = Experiment(data=Data(path=os.fspath(data)))
    if given.keys() & _LENGTHS:  # either one replaces the length in a config
        given = dict.fromkeys(_LENGTHS) | given
    experiment = experiment.override(given)
    if not (experiment.training.time or experiment.training.steps):
        experiment = experiment.override({"training.time": _DEFAULT_TIME})
    folder, seconds = Path(out), experiment.training.time or math.inf
    layout.require_free(folder, overwrite)

    threads = allowed_cores()
    plan = make_plan(experiment, threads, started + _CENSUS_SHARE * seconds)

    from pointmill.pipelines.bundling import write_bundle
    from pointmill.pipelines.segmentation import open_lesson
    from pointmill.training.budget import Budget
    from pointmill.training.loop import Outputs, fit, torch_device

    ready_by = monotonic() + _PREPARING_SHARE * seconds
    with open_lesson(plan, torch_device(device), threads, ready_by) as lesson:
        layout.clear(folder)
        _save(plan, folder)
        outputs = Outputs(folder / layout.BEST, folder / layout.LAST, folder / layout.LOGS)
        budget = Budget(experiment.training.steps, started + seconds)
        outcome = fit(lesson, experiment.training, budget, outputs)

    run = Run(folder)
    write_bundle(outputs.best, run.model_dir)
    log.info("Trained for %d steps. The model is in %s", outcome.steps, run.model_dir)
    if outcome.interrupted:
        raise KeyboardInterrupt
    return run


def _save(plan: Plan, folder: Path) -> None:
    split = {
        "rule": plan.split.rule,
        "train": sorted(map(str, plan.split.train)),
        "val": sorted(map(str, plan.split.val)),
    }
    texts = {layout.SPLIT: json.dumps(split, indent=2), layout.CONFIG: plan.experiment.to_yaml()}
    for name, text in texts.items():
        with atomic_file(folder / name) as stream:
            stream.write(text.encode())
