"""The context network: a small U-Net that classifies the cells of a survey's raster.

Whether a flat surface is a roof, a deck, a lake or a field is decided by its outline, which may lie
far outside a tile. For each cell, this network gives the log odds of each. It is a fixed part of
the preprocessing, like the hand-made features: a spec names it, and a released one never changes.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from pointmill.geometry.context import WideContext, box_minimum
from pointmill.geometry.inpainting import inpaint
from pointmill.geometry.raster import lowest
from pointmill.runtime.bundle import BUILT_IN
from pointmill.runtime.model import Model
from pointmill.segmentation.fields import doublings

# Its logits: that a cell's floor is ground or water, and that the cell has water, bridge, building.
ODDS = ("terrain", "water", "bridge", "building")
CELL_SIZE = 2.5  # metres
BORDER = 64  # cells around those that it is asked about

# The channels of `cell_grids`. Those from `THICKNESS` on are lengths.
POINTS, ECHOES, LIT, BRIGHTNESS, THICKNESS, FLOOR, TOP, SURFACES = range(8)


def cell_grids(context: WideContext) -> np.ndarray:
    """The input channels of each cell before any gradient, so that they can be turned and flipped.

    The top and the surfaces are heights over and under the floor, which is NaN where it is unknown.
    The last surface is the lowest floor within `BORDER`. It passes under a roof that runs off the
    edge of the data, as no opening does.
    """
    cells, floor = context.cells, np.where(np.isfinite(context.floor), context.floor, np.nan)
    points, lit = cells["points"], cells["lit"] > 0
    brightness = doublings(cells["brightness"] / np.maximum(cells["lit"], 1), context.brightness)
    with np.errstate(invalid="ignore"):
        thickness = cells["extremes"][..., 0, -1] - lowest(cells)
    rows = [points, cells["echoes"] / np.maximum(points, 1), lit, brightness * lit, thickness]
    surfaces = [
        *context.surfaces,
        box_minimum(np.pad(context.floor, BORDER, constant_values=np.inf), BORDER),
    ]
    return np.array([*rows, floor, context.top - floor, *(floor - surfaces)], np.float32)


def context_inputs(grids: np.ndarray) -> np.ndarray:
    """The network's C x X x Y input. The first row marks the cells that have points."""
    floor = np.pad(grids[FLOOR], 1, constant_values=np.nan)
    middle = floor[1:-1, 1:-1]
    east, north = floor[2:, 1:-1] - middle, floor[1:-1, 2:] - middle
    west, south = floor[:-2, 1:-1] - middle, floor[1:-1, :-2] - middle
    lengths = [
        (grids[THICKNESS], 0.1),
        (grids[TOP], 0.3),
        (grids[TOP], 4.0),
        *((height, 3.0) for height in grids[SURFACES:]),
        *((rise, half) for rise in (east, north) for half in (0.05, 2.0)),
        (east + west + north + south, 0.5),
    ]
    points = grids[POINTS]
    rows = [points > 0, np.isfinite(middle), np.log2(1 + points) / 4, *grids[ECHOES:THICKNESS]]
    with np.errstate(invalid="ignore"):
        rows += [length / (np.abs(length) + half) for length, half in lengths]
    inputs = np.array(rows, np.float32)
    inputs[np.isnan(inputs)] = 0
    return inputs


@cache
def open_context_network(name: str) -> Callable[[WideContext], np.ndarray]:
    """Load the named network, as a function from a window of whole blocks to its logits."""
    model = Model(BUILT_IN / f"{name}.onnx", "onnxruntime", "cpu", threads=1)
    return lambda context: model.run({"cells": context_inputs(cell_grids(context))[None]})["odds"][
        0
    ]


def terrain_under(context: WideContext, odds: np.ndarray) -> np.ndarray:
    """One surface through the floors that are likely to be terrain, and under all others."""
    known = np.isfinite(context.floor)
    if not known.any():
        return context.floor
    logit = odds[ODDS.index("terrain")]
    weights = np.clip((logit + 0.5) / 2, 0, 1) ** 2 * known
    return inpaint(context.floor, weights) if weights.any() else context.surfaces.min(axis=0)
