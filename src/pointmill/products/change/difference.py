"""Comparing two dates in one block: the difference, and the patches in which it is real."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.region import Region
from pointmill.collection.run import Needs
from pointmill.geometry.grids import trimmed
from pointmill.geometry.shapes import packed
from pointmill.products import vectors
from pointmill.products.change.alignment import Alignment
from pointmill.products.change.surfaces import Dates
from pointmill.products.tiled_raster import raster_part

SIGNS = {"fill": 1, "cut": -1}
# Of a piece: its area, its volume, and that under its earlier ground; the cells of its core, with
# those near ground points of both dates and those that hold some; and its greatest change.
AREA, VOLUME, UNDER, CORE, NEAR, MEASURED, DEEPEST = range(7)

_SURE, _LIKELY = 3.5, 1.0  # deviations: of a patch's core, and of the skirt around it
_LEAST_AT_WATER = 0.5  # metres, since a water level is less sure than ground
_FEWEST_MEASURED, _MANY_MEASURED, _LEAST_NEAR = 5, 25, 0.3  # cells; and a share of the core
_SKIRT, _GUESSED = 5, 2.5  # cells; and those to a ground point, past which the terrain is a guess
_PAD = _SKIRT + 10


def is_real(row: np.ndarray) -> bool:
    """Whether points bear a patch out. Under buildings and on cliffs, only the guesses differ."""
    is_near = row[NEAR] >= _LEAST_NEAR * row[CORE]
    return bool(row[MEASURED] >= (_FEWEST_MEASURED if is_near else _MANY_MEASURED))


@dataclass(frozen=True)
class Difference:
    """The stage that gives the difference, and the pieces of patches that rose or sank."""

    dates: Dates
    alignment: Alignment
    least: float  # metres, of a change that counts
    region: Region

    @property
    def needs(self) -> Needs:
        cell = self.dates.cell
        return Needs(cell=cell, finest=cell, fills_gaps=True)

    def on_block(self, block: Block) -> Arrays:
        cell = self.dates.cell
        window = self.dates.window(block.extent(cell, _PAD), self.alignment.shift)
        change, deviation = window.difference, self.alignment.deviation(window)
        found = dict(raster_part(block, cell, trimmed(change, _PAD)))
        is_wet, gap = window.wet.any(axis=0), trimmed(window.gap, _PAD).ravel()
        before = np.nan_to_num(trimmed(window.before, _PAD)).ravel()
        usual = self.alignment.least_gap
        found["seen"] = trimmed(np.isfinite(change) & (window.gap <= usual + _GUESSED), _PAD)
        inside = self.region.holds_metres(block.centres(cell))
        found["seen"] &= inside
        measured = (gap <= usual) / (1 + 3 * usual)  # the same points lie near several cells
        least = np.fmax(_SURE * deviation, np.fmax(self.least, _LEAST_AT_WATER * is_wet))
        for name, sign in SIGNS.items():
            rise = np.nan_to_num(sign * change)
            is_core = ndimage.binary_opening(rise > least, np.ones((2, 2)))
            is_skirt = (ndimage.uniform_filter(rise, 3) > _LIKELY * deviation) & (rise > 0)
            is_changed = ndimage.binary_dilation(is_core, None, _SKIRT, is_skirt & ~is_wet)
            is_changed |= ndimage.binary_closing(is_changed, iterations=2) & (rise > 0)
            labels, count = ndimage.label(trimmed(is_changed, _PAD) & inside)
            shapes, numbers = vectors.outlines(labels, block.extent(cell)[0])
            cells, core = labels.ravel(), trimmed(is_core, _PAD).ravel()
            rise, deepest = trimmed(rise, _PAD).ravel(), np.zeros(count + 1)
            sums = [np.bincount(cells, by) * cell**2 for by in (None, rise, before)]
            cores = [np.bincount(cells, core * by) for by in (1, gap <= usual + 1, measured)]
            np.maximum.at(deepest, cells, rise)
            found |= packed(shapes, name)
            found[f"{name} table"] = np.column_stack([*sums, *cores, deepest])[numbers]
        return found
