"""What to do after a run that was stopped or too short, as commands that can be pasted."""

import os
import shlex
import subprocess

from pointmill.config.experiment import Experiment
from pointmill.progress import counted, log
from pointmill.training.run_folder import CONFIG, MODEL, TrainRequest

_FEWEST_STEPS, _FEWEST_FINE_TUNING_STEPS = 300, 100
_ADVISED_STEPS = 1000


def resume_command(order: TrainRequest, experiment: Experiment, *options: object) -> str:
    start: list[object] = ["train", order.folder / CONFIG]
    if experiment.quantization:
        start = ["quantize", experiment.training.init]
    if order.device not in (None, "auto"):
        options += ("--device", order.device)
    if order.processes > 1:
        options += ("--processes", order.processes)
    return _command(*start, "--out", order.folder, "--resume", *options)


def export_command(order: TrainRequest) -> str:
    overwrite = ["--overwrite"] * order.overwrite
    return _command("export", order.folder, "--out", order.folder / MODEL, *overwrite)


def warn_if_undertrained(
    order: TrainRequest, experiment: Experiment, steps: int, fresh: bool
) -> None:
    """A run by the clock gets as many steps as the machine has time for, which may be too few."""
    fewest = _FEWEST_STEPS if fresh else _FEWEST_FINE_TUNING_STEPS
    if experiment.training.time and not experiment.quantization and steps < fewest:
        log.warning(
            "The time allowed only %s. That is too few steps, so the model is undertrained; the "
            "machine may be slow or busy. To go on, run: %s",
            counted(steps, "step"),
            resume_command(order, experiment, "--steps", _ADVISED_STEPS),
        )


def _command(*arguments: object) -> str:
    words = ["pointmill", *map(str, arguments)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
