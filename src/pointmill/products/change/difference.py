"""Comparing two dates in one block: the difference, and the patches in which it is real."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.run import Needs
from pointmill.geometry.grids import trimmed
from pointmill.geometry.shapes import packed
from pointmill.products import vectors
from pointmill.products.change.alignment import Alignment
from pointmill.products.change.surfaces import Dates
from pointmill.products.tiled_raster import raster_part

SIGNS = {"fill": 1, "cut": -1}
AREA, VOLUME, CORE, DEEPEST = range(4)  # of a piece

_SURE, _LIKELY = 3.5, 0.7  # deviations: of a patch's core, and of the skirt around it
_SEEN = 2.5  # cells to a ground point; beyond them the terrain is a guess
_SKIRT = 6  # cells
_PAD = _SKIRT + 8


@dataclass(frozen=True)
class Difference:
    """The stage that gives the difference, and the pieces of patches that rose or sank."""

    dates: Dates
    alignment: Alignment
    least: float  # metres, of a change that counts

    @property
    def needs(self) -> Needs:
        cell = self.dates.cell
        return Needs(cell=cell, finest=cell, fills_gaps=True)

    def on_block(self, block: Block) -> Arrays:
        cell = self.dates.cell
        window = self.dates.window(block.extent(cell, _PAD), self.alignment.shift)
        change, deviation = window.difference, self.alignment.deviation(window)
        own = trimmed(change, _PAD)
        found = dict(raster_part(block, cell, own))
        for name, sign in SIGNS.items():
            rise = np.nan_to_num(sign * change)
            is_core = ndimage.binary_opening(
                rise > np.fmax(_SURE * deviation, self.least), np.ones((2, 2))
            )
            is_skirt = (ndimage.uniform_filter(rise, 3) > _LIKELY * deviation) & (rise > 0)
            is_changed = ndimage.binary_dilation(is_core, iterations=_SKIRT, mask=is_skirt)
            labels, count = ndimage.label(trimmed(is_changed, _PAD))
            shapes, numbers = vectors.outlines(labels, block.extent(cell)[0])
            cells, core = labels.ravel(), trimmed(is_core & (window.gap <= _SEEN), _PAD)
            rise, deepest = trimmed(rise, _PAD).ravel(), np.zeros(count + 1)
            sums = [np.bincount(cells, by) * cell**2 for by in (None, rise, core.ravel())]
            np.maximum.at(deepest, cells, rise)
            found |= packed(shapes, name)
            found[f"{name} table"] = np.column_stack([*sums, deepest])[numbers]
        return found
