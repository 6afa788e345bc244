"""The training loop."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from pointmill.config.experiment import Training
from pointmill.errors import PointmillError
from pointmill.progress import log, meter
from pointmill.runtime.device import Device
from pointmill.training.budget import Budget, rate_factor
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.optimizer import Optimizer

# Late, because while the rate is high a small validation set would crown a lucky step.
_VALIDATE_AT = (0.5, 0.7, 0.8, 0.9, 0.95)  # and at the end
_MOST_SECONDS_UNSAVED = 600
_LOG_EVERY = 10  # steps


@dataclass(frozen=True)
class Validation:
    score: float  # higher is better
    summary: str
    scalars: dict[str, float]  # for TensorBoard
    metrics: dict[str, Any]  # for the checkpoint and the bundle


class Lesson(Protocol):
    """What a task gives the loop."""

    @property
    def network(self) -> nn.Module: ...

    def loss(self, step: int) -> Tensor: ...

    def validate(self) -> Validation: ...

    def checkpoint(self, step: int, metrics: dict[str, Any]) -> Checkpoint: ...


@dataclass(frozen=True)
class Outputs:
    best: Path
    last: Path
    logs: Path


@dataclass(frozen=True)
class Outcome:
    steps: int
    interrupted: bool


def torch_device(name: str | None) -> torch.device:
    device = Device.parse(name)
    if device.kind == "cpu" or (device.kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if device.index >= torch.cuda.device_count():
        raise PointmillError(
            f"Device {device} is not there: PyTorch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices. Install a CUDA build, or use --device cpu."
        )
    return torch.device("cuda", device.index)


def fit(lesson: Lesson, settings: Training, budget: Budget, outputs: Outputs) -> Outcome:
    """Train until the budget is spent or Ctrl-C is pressed."""
    network, optimizer = lesson.network, Optimizer(lesson.network, settings.weight_decay)
    validations, best = list(_VALIDATE_AT), -math.inf
    step, progress, smooth_loss, started = 0, 0.0, 0.0, time.monotonic()
    saved = started
    with (
        SummaryWriter(str(outputs.logs)) as board,
        meter("Training", 1.0) as bar,
        _stop_requests() as stop,
    ):
        while True:
            rate = settings.learning_rate * rate_factor(progress)
            _settle_norms(network, step, progress)
            loss = _update(lesson, optimizer, rate, step)
            step += 1
            if step == 1:
                started = time.monotonic()  # compiling kernels must not use up the warm-up
            smooth_loss += (loss - smooth_loss) / min(step, 50)
            progress = budget.progress(step, started)
            bar.reach(progress, f"step {step:,}, loss {smooth_loss:.3f}")
            over = progress >= 1 or stop.is_set()
            if over or step % _LOG_EVERY == 1:
                board.add_scalar("train/loss", smooth_loss, step)
                board.add_scalar("train/learning_rate", rate, step)

            if time.monotonic() - saved > _MOST_SECONDS_UNSAVED:
                lesson.checkpoint(step, {}).save(outputs.last)
                saved = time.monotonic()
            if over or (validations and progress >= validations[0]):
                validations = [share for share in validations if share > progress]
                network.eval()
                with torch.no_grad():
                    validation = lesson.validate()
                network.train()
                for name, value in validation.scalars.items():
                    board.add_scalar(f"val/{name}", value, step)
                checkpoint = lesson.checkpoint(step, validation.metrics)
                checkpoint.save(outputs.last)
                if improved := validation.score >= best:
                    best = validation.score
                    checkpoint.save(outputs.best)
                log.info("Step %d: %s%s", step, validation.summary, ", best so far" * improved)
            if over:
                return Outcome(step, stop.is_set())


def _settle_norms(network: nn.Module, step: int, progress: float) -> None:
    """As the weights stop moving, BatchNorm can average over more of the small, uneven batches."""
    momentum = min(max(0.1 * rate_factor(progress), 10 / (step + 1), 0.005), 0.1)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = momentum


def _update(lesson: Lesson, optimizer: Optimizer, rate: float, step: int) -> float:
    loss = lesson.loss(step)
    if not math.isfinite(value := loss.item()):
        raise PointmillError(
            f"The loss became {value} at step {step + 1}. Lower training.learning_rate. "
            "Checkpoints saved before then are intact."
        )
    lesson.network.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(lesson.network.parameters(), 1.0, foreach=True)
    optimizer.step(rate)
    return value


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so that the step finishes; a second one interrupts."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def request(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, previous)
        stop.set()

    previous = signal.signal(signal.SIGINT, request)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, previous)
