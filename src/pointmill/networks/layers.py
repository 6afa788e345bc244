"""Layers that the networks of every task use."""

from torch import nn


def normed(inputs: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    norm = nn.BatchNorm1d(outputs)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), norm)
