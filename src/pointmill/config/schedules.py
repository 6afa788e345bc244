"""Learning rate schedules. All but `WarmupCosine` have the names and keys of Paddle3D's."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from pointmill.config.settings import Settings, Share

Turn = Annotated[float, Field(gt=0, lt=1)]


@dataclass(frozen=True)
class RunPosition:
    """The position of a step within a run, from which a schedule takes its value."""

    step: int
    progress: float  # from 0 to 1, by steps or by the clock
    epoch: int = 0


def half_cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def cycle(first: float, turning: float, last: float, turn: float, progress: float) -> float:
    """A one-cycle curve: half a cosine to `turning` at progress `turn`, and another to `last`."""
    if progress < turn:
        return half_cosine(first, turning, progress / turn)
    return half_cosine(turning, last, (progress - turn) / (1 - turn))


class WarmupCosine(Settings):
    """A linear warm-up from a tenth of the peak, then cosine decay to zero."""

    type: Literal["WarmupCosine"] = "WarmupCosine"
    learning_rate: PositiveFloat
    warmup: Turn = 0.04

    def rate(self, now: RunPosition) -> float:
        if now.progress < self.warmup:
            return self.learning_rate * (0.1 + 0.9 * now.progress / self.warmup)
        return half_cosine(self.learning_rate, 0, (now.progress - self.warmup) / (1 - self.warmup))


class OneCycle(Settings):
    type: Literal["OneCycle"]
    lr_max: PositiveFloat
    div_factor: PositiveFloat = 10
    pct_start: Turn = 0.4
    moms: tuple[Share, Share] = (0.95, 0.85)

    def rate(self, now: RunPosition) -> float:
        start = self.lr_max / self.div_factor
        return cycle(start, self.lr_max, 1e-4 * start, self.pct_start, now.progress)

    def momentum(self, now: RunPosition) -> float:
        return cycle(*self.moms, self.moms[0], self.pct_start, now.progress)


class OneCycleWarmupDecayLr(Settings):
    type: Literal["OneCycleWarmupDecayLr"]
    base_learning_rate: PositiveFloat
    lr_ratio_peak: PositiveFloat = 10
    lr_ratio_trough: NonNegativeFloat = 1e-4
    step_ratio_peak: Turn = 0.4

    def rate(self, now: RunPosition) -> float:
        ratio = cycle(
            1, self.lr_ratio_peak, self.lr_ratio_trough, self.step_ratio_peak, now.progress
        )
        return self.base_learning_rate * ratio


class OneCycleDecayWarmupMomentum(Settings):
    type: Literal["OneCycleDecayWarmupMomentum"]
    momentum_peak: Share = 0.95
    momentum_trough: Share = 0.85
    step_ratio_peak: Turn = 0.4

    def momentum(self, now: RunPosition) -> float:
        peak = self.momentum_peak
        return cycle(peak, self.momentum_trough, peak, self.step_ratio_peak, now.progress)


class StepDecay(Settings):
    type: Literal["StepDecay"]
    learning_rate: PositiveFloat
    step_size: PositiveInt
    gamma: Share = 0.1

    def rate(self, now: RunPosition) -> float:
        return self.learning_rate * self.gamma ** (now.step // self.step_size)


class MultiStepDecay(Settings):
    type: Literal["MultiStepDecay"]
    learning_rate: PositiveFloat
    milestones: list[NonNegativeInt]
    gamma: Share = 0.1

    def rate(self, now: RunPosition) -> float:
        return self.learning_rate * self.gamma ** bisect_right(sorted(self.milestones), now.step)


class ExponentialDecay(Settings):
    type: Literal["ExponentialDecay", "ExponentialDecayByEpoch"]
    learning_rate: PositiveFloat
    gamma: Share

    def rate(self, now: RunPosition) -> float:
        return self.learning_rate * self.gamma ** _count(self.type, now)


class CosineAnnealingDecay(Settings):
    type: Literal["CosineAnnealingDecay", "CosineAnnealingDecayByEpoch"]
    learning_rate: PositiveFloat
    T_max: PositiveInt
    eta_min: NonNegativeFloat = 0

    def rate(self, now: RunPosition) -> float:
        return half_cosine(self.learning_rate, self.eta_min, _count(self.type, now) / self.T_max)


class LinearWarmup(Settings):
    """A linear warm-up, then a constant or a schedule that counts its steps from there."""

    type: Literal["LinearWarmup"]
    learning_rate: "Schedule | PositiveFloat"
    warmup_steps: NonNegativeInt
    start_lr: NonNegativeFloat
    end_lr: NonNegativeFloat

    def rate(self, now: RunPosition) -> float:
        if now.step < self.warmup_steps:
            return self.start_lr + (self.end_lr - self.start_lr) * now.step / self.warmup_steps
        if isinstance(self.learning_rate, float):
            return self.learning_rate
        spent = now.progress * self.warmup_steps / max(now.step, 1)
        progress = (now.progress - spent) / (1 - spent)
        return self.learning_rate.rate(
            replace(now, step=now.step - self.warmup_steps, progress=progress)
        )


def _count(kind: str, now: RunPosition) -> int:
    return now.epoch if kind.endswith("ByEpoch") else now.step


Schedule = Annotated[
    WarmupCosine
    | OneCycle
    | OneCycleWarmupDecayLr
    | StepDecay
    | MultiStepDecay
    | ExponentialDecay
    | CosineAnnealingDecay
    | LinearWarmup,
    Field(discriminator="type"),
]
LinearWarmup.model_rebuild()
