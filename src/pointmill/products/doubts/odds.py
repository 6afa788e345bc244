"""The odds that each square metre is wrong, from a small network that weighs the witnesses."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import expit

from pointmill.collection.block import Block
from pointmill.products.doubts.witnesses import network_inputs, witnesses
from pointmill.runtime.bundle import BUILT_IN
from pointmill.runtime.model import Model

KINDS = "false building", "missed building", "high terrain", "low terrain"  # of its outputs
FALSE, MISSED, HIGH, LOW = range(len(KINDS))

_COARSEST = 8  # cells, of the network's last level


@dataclass(frozen=True)
class Odds:
    """A block's witnesses, and a grid from 0 to 1 for each of `KINDS`. Both have its pad."""

    grids: np.ndarray
    wrong: np.ndarray


def odds_of(block: Block) -> Odds:
    inputs = network_inputs(grids := witnesses(block))
    width, depth = grids.shape[1:]
    if not inputs[0].any():
        return Odds(grids, np.zeros((len(KINDS), width, depth), np.float32))
    whole = np.pad(inputs, [(0, 0), (0, -width % _COARSEST), (0, -depth % _COARSEST)])
    logits = _network().run({"cells": whole[None]})["odds"][0, :, :width, :depth]
    return Odds(grids, expit(logits))


@cache
def _network() -> Model:
    return Model(BUILT_IN / "doubts.onnx", "onnxruntime", "cpu", threads=1)
