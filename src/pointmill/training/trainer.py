"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pointmill.config.schedules import Moment, WarmupCosine
from pointmill.config.training import Training
from pointmill.errors import AlreadyReportedError, PointmillError
from pointmill.loaders.sampling import endless
from pointmill.progress import log, meter
from pointmill.training.budget import Budget, Progress
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.distributed import DistributedContext
from pointmill.training.optimizer import Optimizer
from pointmill.training.signals import stop_requests
from pointmill.training.tensorboard import TensorBoardLogger
from pointmill.visualization.report import ReportData

# Late, because while the rate is high a small validation set would crown a lucky step.
VALIDATE_AT = (0.5, 0.7, 0.8, 0.9, 0.95, 1.0)
_MOST_SECONDS_UNSAVED = 120
_LOG_EVERY = 10  # steps
_SETTLING = WarmupCosine(learning_rate=0.1)


@dataclass(frozen=True)
class Validation:
    score: float  # higher is better
    summary: str
    scalars: dict[str, float]  # for TensorBoard
    metrics: dict[str, Any]  # for the checkpoint and the bundle
    findings: Callable[[], ReportData]  # for the report


class TrainingModule(Protocol):
    """What a task gives the loop."""

    @property
    def network(self) -> nn.Module: ...

    def loss(self, network: nn.Module, batch: Any) -> Tensor:
        """`network` is the lesson's own, wrapped for the team."""

    def validate(self, board: TensorBoardLogger, step: int) -> Validation:
        """Called on every rank, with one result for all."""

    def checkpoint(self, step: int, metrics: dict[str, Any]) -> Checkpoint: ...


@dataclass(frozen=True)
class Phase:
    name: str
    loader: DataLoader[Any]
    share: float  # of the run


@dataclass(frozen=True)
class Outputs:
    best: Path
    last: Path
    logs: Path
    sources: Sequence[Path] = ()  # the data, which clouds in the logs are no more open than


@dataclass(frozen=True)
class Outcome:
    steps: int
    interrupted: bool
    checkpoint: Path  # with the best weights


class Trainer:
    """All ranks take the same turns, since the first decides whatever depends on a clock."""

    def __init__(
        self, lesson: TrainingModule, settings: Training, team: DistributedContext, outputs: Outputs
    ) -> None:
        self._lesson, self._settings, self._team, self._outputs = lesson, settings, team, outputs
        self._optimizer = Optimizer(lesson.network, settings.optimizer)
        self._saved = time.monotonic()
        self.progress = Progress()
        self._validations: dict[Path, Validation] = {}  # of the checkpoints saved in this sitting

    def restore(self, checkpoint: Checkpoint) -> None:
        self._lesson.network.load_state_dict(checkpoint.weights)
        self._optimizer.restore(checkpoint.training["optimizer"])
        self.progress = Progress(**checkpoint.training["progress"])

    def fit(
        self, phases: Sequence[Phase], budget: Budget, validate_at: Sequence[float] = VALIDATE_AT
    ) -> Outcome:
        """Train until the budget is spent or a stop is asked for. `validate_at` has shares."""
        now, settings, team = self.progress, self._settings, self._team
        now.share, stopping = budget.share_before_any_step(), False
        network = team.averaging(self._lesson.network)
        logs = self._outputs.logs if team.is_main else None
        with (
            closing(
                TensorBoardLogger(logs, settings.summary, now.step, self._outputs.sources)
            ) as board,
            meter("Training", 1.0, start=now.share) as bar,
            stop_requests() as stop,
            torch.random.fork_rng([team.device] if team.device.type == "cuda" else []),
        ):
            batches = self._batches(phases)
            while now.share < 1 and not stopping:
                (batch, epoch), before = next(batches), now.share
                moment = Moment(now.step, now.share, epoch)
                loss = self._gradients(network, batch)
                loss, asked, now.share, due = self._agree(loss, stop.is_set(), budget)
                self._require_finite(loss)
                self._optimizer.step(rate := settings.rate(moment), settings.momentum(moment))
                now.step, now.seconds = now.step + 1, budget.spent
                now.loss += (loss - now.loss) / min(now.step, 50)

                stopping = now.share < 1 and (bool(asked) or now.step == settings.stop_at)
                bar.reach(now.share, f"epoch {epoch + 1}, step {now.step:,}, loss {now.loss:.3f}")
                if now.share >= 1 or now.step % _LOG_EVERY == 1:
                    self._record(board, "train/loss", now.loss)
                    self._record(board, "train/learning_rate", rate)
                    board.scalar("train/epoch", epoch + 1, now.step)
                planned = any(before < share <= now.share for share in validate_at)
                planned |= self._every(settings.validate_every)
                if planned or stopping:
                    if self._validate(board, planned) and not planned:
                        return Outcome(now.step, True, self._outputs.last)
                elif due or self._every(settings.save_every):
                    self._save({}, self._outputs.last)
        has_best = team.run_on_main(self._outputs.best.exists)
        return Outcome(now.step, stopping, self._outputs.best if has_best else self._outputs.last)

    def settle(self) -> Outcome:
        """Score and save the weights as they are."""
        with closing(TensorBoardLogger(None, self._settings.summary)) as board:
            self._validate(board, planned=True)
        return Outcome(self.progress.step, False, self._outputs.best)

    def validation_of(self, checkpoint: Path) -> Validation:
        """If an earlier sitting saved it, the network takes its weights to be scored again."""
        if checkpoint not in self._validations:
            saved = self._team.run_on_main(lambda: Checkpoint.load(checkpoint))
            self._lesson.network.eval().load_state_dict(saved.weights)
            board = TensorBoardLogger(None, self._settings.summary)
            self._validations[checkpoint] = self._lesson.validate(board, saved.step)
        return self._validations[checkpoint]

    def _record(self, board: TensorBoardLogger, tag: str, value: float) -> None:
        board.scalar(tag, value, self.progress.step)
        self.progress.history.setdefault(tag, []).append([self.progress.step, float(value)])

    def _batches(self, phases: Sequence[Phase]) -> Iterator[tuple[Any, int]]:
        """With the epoch of each, counted within its phase. Every phase gets a step."""
        taken, ends = self.progress.taken, accumulate(phase.share for phase in phases)
        for index, (phase, end) in enumerate(zip(phases, ends, strict=True)):
            if any(later.name in taken for later in phases[index + 1 :]):
                continue
            stream = endless(phase.loader, taken.setdefault(phase.name, 0))
            while phase is phases[-1] or self.progress.share < end - 1e-9 or not taken[phase.name]:
                if len(phases) > 1 and not taken[phase.name]:
                    log.info("Step %d: the %s phase begins", self.progress.step, phase.name)
                taken[phase.name] += 1
                yield next(stream), (taken[phase.name] - 1) // len(phase.loader)

    def _gradients(self, network: nn.Module, batch: Any) -> float:
        """Randomness in the network, such as dropout, depends on the step and the rank alone."""
        now, device = self.progress, self._team.device
        keys = [self._settings.seed, now.step, self._team.ranks.rank]
        seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        _settle_norms(network, Moment(now.step, now.share))
        with torch.autocast(device.type, torch.bfloat16, self._mixed_precision()):
            loss = self._lesson.loss(network, batch)
        network.zero_grad()
        loss.backward()
        return loss.item()

    def _agree(self, loss: float, stop: bool, budget: Budget) -> list[float]:
        """The mean loss, whether any rank must stop, the share done, and whether a save is due."""
        ranks, by_clock = self._team.ranks, [0.0, 0.0]
        if ranks.turn == 0:
            unsaved = time.monotonic() - self._saved
            by_clock = [budget.share_after(self.progress.step + 1), unsaved > _MOST_SECONDS_UNSAVED]
        return list(self._team.total(np.array([loss / ranks.size, stop, *by_clock])).tolist())

    def _mixed_precision(self) -> bool:
        if self._settings.precision != "auto":
            return self._settings.precision == "bfloat16"
        return self._team.device.type == "cuda" and torch.cuda.is_bf16_supported(False)

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise self._divergence(f"The loss became {loss} at step {self.progress.step + 1}")

    def _divergence(self, cause: str) -> PointmillError:
        kind = PointmillError if self._team.is_main else AlreadyReportedError
        return kind(f"{cause}. Lower the learning rate. Checkpoints saved before then are intact.")

    def _every(self, steps: int | None) -> bool:
        return steps is not None and self.progress.step % steps == 0

    def _validate(self, board: TensorBoardLogger, planned: bool) -> bool:
        """Whether these are the best weights so far. An interruption leaves no mark on the run."""
        now, network = self.progress, self._lesson.network
        self._team.share_statistics(network)
        network.eval()
        validation = self._lesson.validate(board, now.step)
        network.train()
        for name, value in validation.scalars.items():
            self._record(board, f"val/{name}", value)
        improved = now.best is None or validation.score >= now.best
        if improved and planned:
            now.best = validation.score
        best, last = self._outputs.best, self._outputs.last
        paths = [best, last] if improved and planned else [last]
        self._save(validation.metrics, *paths)  # a kill between them is safe
        self._validations.update(dict.fromkeys(paths, validation))
        log.info("Step %d: %s%s", now.step, validation.summary, ", best so far" if improved else "")
        return improved

    def _save(self, metrics: dict[str, Any], *paths: Path) -> None:
        self._saved, step = time.monotonic(), self.progress.step
        if not all(weights.isfinite().all() for weights in self._lesson.network.parameters()):
            raise self._divergence(f"The weights became NaN at step {step}")
        if self._team.is_main:
            state = {
                "optimizer": self._optimizer.state(),
                "progress": asdict(self.progress),
                "processes": self._team.ranks.size,
            }
            for path in paths:
                replace(self._lesson.checkpoint(step, metrics), training=state).save(path)


def _settle_norms(network: nn.Module, now: Moment) -> None:
    """As the weights stop moving, BatchNorm can average over more of the small, uneven batches."""
    momentum = min(max(_SETTLING.rate(now), 10 / (now.step + 1), 0.005), 0.1)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = momentum
