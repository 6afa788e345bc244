"""The canopy of a block, and its crowns, which rasters, trees and `--instances` share."""

import math

import numpy as np

from pointmill.collection.block import Block
from pointmill.collection.codes import REAL, Role, selecting
from pointmill.collection.run import Needs
from pointmill.geometry.canopy import pit_free, pit_free_reach
from pointmill.geometry.grids import interpolated
from pointmill.geometry.instances import CROWN_CELL, CROWN_REACH

CROWN_PAD = math.ceil(1.5 * CROWN_REACH / CROWN_CELL)  # a crown, and enough of those that bound it

_COARSE = 2.0  # metres, for a cell
_MOST_UNDER_CELL = 256  # cells of the terrain, along one of the canopy
_TERRAIN_CELL = 1.0  # metres; a finer canopy takes its ground from this one's, between the cells


def canopy_needs(cell: float, pad: int = 0) -> Needs:
    """What `canopy_model` needs."""
    if cell > _COARSE:
        fine = _under_coarse(cell)
        return Needs(points=cell, terrain=cell + 2 * fine, cell=fine, coarsest=cell)
    reach = (pad + pit_free_reach(cell) + 1) * cell
    return Needs(points=reach, terrain=reach + 3, cell=max(cell, _TERRAIN_CELL), finest=cell)


def ground_model(block: Block, cell: float, pad: int) -> np.ndarray:
    """The ground under each cell, with that of the nearest ground beyond the triangles."""
    if cell >= _TERRAIN_CELL:
        return block.terrain(cell, pad, with_nearest=True)
    more = math.ceil(pad * cell / _TERRAIN_CELL) + 2
    coarse, first = block.terrain(_TERRAIN_CELL, more, with_nearest=True), block.extent(1, more)[0]
    for axis, ends in enumerate(block.extent(cell, pad).T):
        places = (np.arange(*ends) + 0.5) * cell / _TERRAIN_CELL - 0.5 - first[axis]
        below, weight = places.astype(int), np.expand_dims(places % 1, 1 - axis).astype(np.float32)
        coarse = coarse.take(below, axis) * (1 - weight) + coarse.take(below + 1, axis) * weight
    return coarse


def canopy_model(block: Block, cell: float, pad: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The height of vegetation over the ground, without pits, and the tag of each highest plant.

    The height is 0 where there is none, and NaN outside the surveyed outline.
    """
    if cell > _COARSE:
        return _coarse_canopy(block, cell)
    more = pit_free_reach(cell)
    plants = block.rasterize(cell, pad + more, selecting(Role.VEGETATION))
    counts = block.rasterize(cell, pad + more, selecting(*REAL)).count
    heights = np.fmax(plants.top - ground_model(block, cell, pad + more), 0)
    canopy = pit_free(np.where(counts > 0, heights, np.float32(np.nan)), cell)
    inner = np.s_[more:-more, more:-more]
    is_seen = (counts[inner] > 0) | block.is_surveyed(cell, pad)
    return np.where(is_seen, canopy[inner], np.float32(np.nan)), plants.tag[inner]


def _under_coarse(cell: float) -> float:
    """The cell of the terrain under a coarse canopy. It grows only to bound memory."""
    return max(_COARSE, cell / _MOST_UNDER_CELL)


def _coarse_canopy(block: Block, cell: float) -> tuple[np.ndarray, np.ndarray]:
    """Wide cells have no pits, but the ground differs within one, so each point gets its own."""
    (first, end), fine = block.extent(cell), _under_coarse(cell)
    ground = block.terrain(fine, pad := math.ceil(cell / fine) + 1, with_nearest=True)
    corner = block.extent(fine, pad)[0]
    top = np.where(block.is_surveyed(cell, 0), np.float32(0), np.float32(np.nan))
    for points in block.points():
        xyz = points.xyz[selecting(Role.VEGETATION)[points.flags]]
        cells = np.floor(xyz[:, :2] / cell).astype(np.int64)
        own = ((cells >= first) & (cells < end)).all(axis=1)
        heights = xyz[own, 2] - interpolated(ground, xyz[own, :2] / fine - corner - 0.5)
        np.fmax.at(top, tuple((cells[own] - first).T), np.fmax(heights, 0))
    return top, np.zeros(top.shape, np.uint32)
