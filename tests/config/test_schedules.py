import math

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as theirs

from pointmill.config.schedules import RunPosition
from pointmill.config.training import Training

STEPS = 100


def follow(settings, what="rate"):
    training = Training.model_validate(settings)
    return [
        getattr(training, what)(RunPosition(step, step / STEPS, step // 10))
        for step in range(STEPS)
    ]


def by_torch(make):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    schedule, rates = make(optimizer), []
    for _ in range(STEPS):
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return rates


def two_half_cosines(first, turning, last, turn):
    rise = first + (turning - first) * np.sin(np.pi / 2 * np.arange(turn) / turn) ** 2
    rest = STEPS - turn
    return [*rise, *(last + (turning - last) * np.cos(np.pi / 2 * np.arange(rest) / rest) ** 2)]


@pytest.mark.parametrize(
    ("kind", "keys", "make"),
    [
        ("StepDecay", {"step_size": 30, "gamma": 0.8}, lambda o: theirs.StepLR(o, 30, 0.8)),
        ("MultiStepDecay", {"milestones": [20, 55]}, lambda o: theirs.MultiStepLR(o, [20, 55])),
        ("ExponentialDecay", {"gamma": 0.9}, lambda o: theirs.ExponentialLR(o, 0.9)),
        ("ExponentialDecayByEpoch", {"gamma": 0.9}, lambda o: theirs.StepLR(o, 10, 0.9)),
        (
            "CosineAnnealingDecay",
            {"T_max": 80, "eta_min": 0.01},
            lambda o: theirs.CosineAnnealingLR(o, 80, 0.01),
        ),
    ],
)
def test_decays_match_pytorch(kind, keys, make):
    rates = follow({"schedule": {"type": kind, "learning_rate": 0.1, **keys}})
    assert rates == pytest.approx(by_torch(make))


def test_one_cycle():
    cycle = {
        "type": "OneCycle",
        "lr_max": 0.01,
        "div_factor": 5,
        "pct_start": 0.3,
        "moms": [0.9, 0.8],
    }
    assert follow({"schedule": cycle}) == pytest.approx(two_half_cosines(0.002, 0.01, 2e-7, 30))
    assert follow({"schedule": cycle}, "momentum") == pytest.approx(
        two_half_cosines(0.9, 0.8, 0.9, 30)
    )


def test_one_cycle_as_centerpoint_has_it():
    settings = {
        "schedule": {"type": "OneCycleWarmupDecayLr", "base_learning_rate": 0.001},
        "optimizer": {"type": "OneCycleAdam", "beta1": {"type": "OneCycleDecayWarmupMomentum"}},
    }
    assert follow(settings) == pytest.approx(two_half_cosines(1e-3, 1e-2, 1e-7, 40))
    assert follow(settings, "momentum") == pytest.approx(two_half_cosines(0.95, 0.85, 0.95, 40))


def test_a_warm_up_hands_over_to_a_decay_that_starts_then():
    warmup = {"type": "LinearWarmup", "warmup_steps": 10, "start_lr": 0.02, "end_lr": 0.1}
    decay = {"type": "ExponentialDecay", "learning_rate": 0.1, "gamma": 0.9}
    rise = [0.02 + 0.008 * step for step in range(10)]
    rates = follow({"schedule": {**warmup, "learning_rate": decay}})
    assert rates == pytest.approx(rise + [0.1 * 0.9**step for step in range(90)])
    assert follow({"schedule": {**warmup, "learning_rate": 0.1}}) == pytest.approx(
        rise + [0.1] * 90
    )


def test_the_default():
    rates = follow({"learning_rate": 2})
    assert [rates[step] for step in (0, 2, 4, 52)] == pytest.approx([0.2, 1.1, 2, 1])
    assert rates[99] == pytest.approx(1 + math.cos(math.pi * 95 / 96))
