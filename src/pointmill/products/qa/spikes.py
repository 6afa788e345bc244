"""Ground points that stand far above or below all the terrain around them."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.codes import COPY, Role, selecting
from pointmill.geometry.grids import trimmed
from pointmill.products.doubts.witnesses import CELL, PAD

# A point is a fault if it stands so many metres beyond all the terrain on a ring of so many cells.
_RINGS = {2: 0.5, 6: 2.0}


def spikes_and_pits(block: Block, ground_codes: Sequence[int]) -> Arrays:
    ground, first = block.terrain(CELL, PAD), block.extent(CELL)[0]
    with_strays = selecting(Role.TERRAIN, without=COPY)  # a product has none, but the files do
    top, bottom = (block.rasterize(CELL, PAD, with_strays, s, ground_codes).top for s in (1, -1))
    return {"spike": _faults(top, ground, first), "pit": _faults(-bottom, -ground, first)}


def _faults(top: np.ndarray, ground: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Rows of x, y and metres, for each patch of ground points that stands over all around it.

    A slope or the edge of a terrace has terrain as high on one side, so it is no fault.
    """
    excess, terrain = np.zeros_like(top), np.nan_to_num(ground, nan=np.inf)
    for radius, least in _RINGS.items():
        ring = np.pad(np.zeros((2 * radius - 1,) * 2, bool), 1, constant_values=True)
        over = top - ndimage.maximum_filter(terrain, footprint=ring, mode="constant", cval=np.inf)
        excess = np.fmax(excess, np.where(over > least, over, 0))
    labels, count = ndimage.label(ndimage.maximum_filter(excess, 3) > 0, np.ones((3, 3)))
    if not count:
        return np.empty((0, 3))
    cells = np.flatnonzero(excess)
    cells = cells[np.lexsort([-excess.flat[cells], labels.flat[cells]])]
    peaks = cells[np.unique(labels.flat[cells], return_index=True)[1]]
    peaks = peaks[np.pad(np.ones_like(trimmed(top, PAD), bool), PAD).flat[peaks]]
    xy = np.column_stack(np.unravel_index(peaks, top.shape)) - PAD + first + 0.5
    return np.column_stack([xy * CELL, excess.flat[peaks]])
