"""A whole survey on a coarse grid, from which the check takes its totals and its maps."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pointmill.geometry.grids import common_cells
from pointmill.visualization.colours import GREY, class_for_each, colours_of

# Sums over square metres. Those from `counted` to `even` leave out water, shadows and voids.
LAYERS = (
    *("points", "area", "unsure", "height", "known", "apart", "compared"),
    *(
        "counted",
        "pulses",
        "even",
        "repeats",
        "hidden",
        "dry",
        "wet",
        "seen",
        "red",
        "green",
        "blue",
    ),
)
_COMMON_FIRST = dict.fromkeys([14, 15, 13, 10, 11, 12, 8, *range(256)])  # so that they differ most
CODE_COLOURS = colours_of(np.arange(256), class_for_each(_COMMON_FIRST, {}))
CODE_COLOURS[:2] = GREY


@dataclass(frozen=True)
class Overview:
    """Layers of sums, which add up over blocks."""

    first: np.ndarray  # its first cell
    sums: np.ndarray  # `LAYERS` x X x Y

    @classmethod
    def empty(cls, extent: np.ndarray) -> "Overview":
        return cls(extent[0], np.zeros((len(LAYERS), *np.ptp(extent, axis=0) + 1), np.float32))

    @classmethod
    def shrunk(cls, layers: Mapping[str, np.ndarray], first: np.ndarray, factor: int) -> "Overview":
        sums = np.array([layers[name] for name in LAYERS], np.float32)
        for axis in (1, 2) if factor > 1 else ():
            coarse = (first[axis - 1] + np.arange(sums.shape[axis])) // factor
            sums = np.add.reduceat(sums, np.unique(coarse, return_index=True)[1], axis)
        return cls(first // factor, sums)

    def __getitem__(self, layer: str) -> np.ndarray:
        return np.asarray(self.sums[LAYERS.index(layer)])

    def total(self, layer: str) -> float:
        return float(self[layer].sum(dtype=np.float64))

    def ratio(self, layer: str, over: str) -> float | None:
        return self.total(layer) / whole if (whole := self.total(over)) else None

    def within(self, extent: np.ndarray) -> "Overview":
        """The part from one cell to another."""
        ends = (extent - self.first + [[0], [1]]).clip(0)
        return Overview(self.first + ends[0], self.sums[:, *map(slice, *ends)])

    def add(self, other: "Overview") -> None:
        """Add the cells that the two have in common."""
        ours, theirs = common_cells(self.sums, other.sums, other.first - self.first)
        ours += theirs
