"""A dense raster of any size, kept on disk in squares of cells."""

import math

import numpy as np
from numpy.typing import DTypeLike

from pointmill.geometry.squares import Square, around
from pointmill.spill import Spill


class SquareGrid:
    """A raster in squares of `side` x `side` cells, indexed by x and then y.

    A square that was never put holds `empty`. One thread puts, and any may then read.
    """

    def __init__(self, side: int, dtype: DTypeLike, empty: float) -> None:
        self.side, self._empty = side, empty
        self._cells = Spill(dtype, side, side)
        self._rows: dict[Square, int] = {}

    def put(self, square: Square, cells: np.ndarray) -> None:
        self._rows[square] = self._cells.append(cells.reshape(1, self.side, self.side))

    def window(self, square: Square, pad: int = 0) -> np.ndarray:
        """The cells of a square, with `pad` more on every side."""
        side, size = self.side, self.side + 2 * pad
        window = np.full((size, size), self._empty, self._cells.empty(0).dtype)
        for near in around(square, math.ceil(pad / side)):
            if near in self._rows:
                x, y = ((near[axis] - square[axis]) * side + pad for axis in range(2))
                cells = self._cells.read(self._rows[near], 1)[0, max(-x, 0) :, max(-y, 0) :]
                place = window[max(x, 0) : x + side, max(y, 0) : y + side]
                place[:] = cells[: place.shape[0], : place.shape[1]]
        return window

    def close(self) -> None:
        self._cells.close()


def cells_of(xyz: np.ndarray, square: Square, cell: float, side: int) -> np.ndarray:
    """The flat index of each point's cell in the square that holds them all."""
    x, y = (np.floor(xyz[:, axis] / cell) - square[axis] * side for axis in range(2))
    return np.asarray(x.clip(0, side - 1) * side + y.clip(0, side - 1), np.intp)


def highest(cells: np.ndarray, z: np.ndarray, side: int) -> np.ndarray:
    """The greatest z in each cell of a square, as float32, or NaN."""
    top = np.full(side * side, -np.inf, np.float32)
    np.maximum.at(top, cells, z.astype(np.float32))
    return np.where(top > -np.inf, top, np.nan).reshape(side, side)


def trimmed(window: np.ndarray, pad: int) -> np.ndarray:
    return window[..., pad : window.shape[-2] - pad, pad : window.shape[-1] - pad]


def neighbours(window: np.ndarray, edge: float = np.nan) -> np.ndarray:
    """The 3 x 3 cells around each cell, as 9 layers. The cell itself is layer 4."""
    padded, (width, depth) = np.pad(window, 1, constant_values=edge), window.shape
    return np.array([padded[x : x + width, y : y + depth] for x in range(3) for y in range(3)])
