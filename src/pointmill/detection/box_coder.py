"""What the two ways of writing boxes on a grid have in common.

A detector's maps have some scores for each cell, then some boxes. The boxes of all cells, in
order, are its rows.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pointmill.geometry.pillars import Grid

IGNORED = -1
_MOST_GROWTH = 3  # the logarithm of a size over the usual one


@dataclass(frozen=True)
class Targets:
    """What a detector's maps should hold for one scan."""

    scores: np.ndarray  # cells x scores: from 0 to 1, or `IGNORED`
    rows: np.ndarray  # those that should give a box
    codes: np.ndarray  # what each of them should give
    weights: np.ndarray


class BoxCoder(Protocol):
    """Turns boxes into the targets for a detector's maps, and the maps back into boxes."""

    scores: int  # for each cell
    boxes: int  # for each cell
    width: int  # of a box's code

    def encode(self, values: np.ndarray, classes: np.ndarray, grid: Grid) -> Targets:
        """Make the training targets.

        A box of class `IGNORED` is neither an object nor background.
        """

    def decode(
        self, codes: np.ndarray, cells: np.ndarray, slots: np.ndarray, grid: Grid
    ) -> tuple[np.ndarray, np.ndarray]:
        """The boxes and classes of some scores, given the codes of all boxes in their cells."""


def cells_near(box: np.ndarray, reach: float, grid: Grid) -> np.ndarray:
    column, row = ((box[:2] - [grid.x, grid.y]) // grid.cell).astype(int).tolist()
    steps = int(np.ceil(reach / grid.cell))
    rows = np.arange(max(row - steps, 0), min(row + steps + 1, grid.rows))
    columns = np.arange(max(column - steps, 0), min(column + steps + 1, grid.columns))
    return np.asarray((rows[:, None] * grid.columns + columns).ravel())


def grown(sizes: np.ndarray, logarithms: np.ndarray) -> np.ndarray:
    return np.asarray(sizes * np.exp(logarithms.clip(-_MOST_GROWTH, _MOST_GROWTH)))
