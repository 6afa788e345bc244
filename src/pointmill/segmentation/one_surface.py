"""Making the ground one surface, by taking out doubtful ground that stands above the rest.

A few points of a roof that are called ground raise a pyramid in the terrain, while a few points of
ground that are missed leave no trace. So ground that the two networks are not both sure of must lie
close to the surface through the ground that they are sure of. Far from such ground, as on a crag,
that surface means little, and only what may be built is taken out.
"""

import numpy as np

from pointmill.config.classes import VEGETATION_LAYERS, Classes
from pointmill.geometry.context import box_minimum
from pointmill.geometry.tin import Tin
from pointmill.segmentation.context_network import ODDS
from pointmill.segmentation.tiling import Patch

_SURE, _NOT_BUILT = 2.2, 2.0  # leads, in logits: over any other class, and over all but plants
_TOLERANCE, _SPACING = 0.7, 1.0  # metres above the sure surface, and between its points
_NEAR_VOXELS = 4  # the distance within which sure ground is near
_LOWEST_FIRST = np.array([1e-6, np.pi * 1e-6, 1])  # x and y settle ties, whatever the file's order
_LOSING_BY = 0.5  # so that the class which wins instead gets little confidence


def make_one_surface(logits: np.ndarray, patch: Patch, classes: Classes, voxel_size: float) -> None:
    """Lower the logits of the terrain classes where they win but stand too high, in place."""
    terrain, by_class = classes.terrain, np.ascontiguousarray(logits.T)
    is_other = ~np.isin(np.arange(len(by_class)), terrain)
    best = by_class[terrain].max(axis=0)
    lead = best - by_class[is_other].max(axis=0, initial=-np.inf)
    is_sure = (lead > _SURE) & (patch.odds[ODDS.index("terrain"), : patch.core] > 0)
    if not len(doubtful := np.flatnonzero((lead > 0) & ~is_sure)):
        return
    too_high = patch.heights[-1, doubtful] > _TOLERANCE  # over the context network's terrain
    is_far = np.ones(len(doubtful), bool)
    if is_sure.any():
        sure = _lowest_in_cells(patch.xyz.compress(is_sure, axis=0)).astype(np.float64)
        xyz = patch.xyz[doubtful].astype(np.float64)
        surface, inside = Tin(sure).heights(xyz)
        too_high = (xyz[:, 2] - surface > _TOLERANCE) & (inside | too_high)
        is_far = _far_from(sure, xyz, _NEAR_VOXELS * voxel_size)

    is_built = is_other & ~np.isin(classes.written, VEGETATION_LAYERS)
    built = logits[doubtful][:, is_built].max(axis=1, initial=-np.inf)
    is_natural = best[doubtful] - built > _NOT_BUILT
    is_natural &= patch.odds[ODDS.index("building"), doubtful] < 0
    raised = doubtful[too_high & ~(is_far & is_natural)]
    logits[np.ix_(raised, terrain)] -= lead[raised, None] + _LOSING_BY


def _lowest_in_cells(xyz: np.ndarray) -> np.ndarray:
    """The lowest point of each cell of `_SPACING`."""
    x, y = (np.floor(axis / _SPACING).astype(np.intp) for axis in xyz.T[:2])
    cell, z = (x - x.min()) * (np.ptp(y) + 1) + y - y.min(), xyz[:, 2].copy()
    lowest = np.full(cell.max() + 1, np.inf, z.dtype)
    np.minimum.at(lowest, cell, z)
    ties = np.flatnonzero(z == lowest[cell])
    ties = ties[np.argsort(xyz[ties] @ _LOWEST_FIRST)]
    return np.asarray(xyz[ties[np.unique(cell[ties], return_index=True)[1]]])


def _far_from(points: np.ndarray, places: np.ndarray, size: float) -> np.ndarray:
    """Whether each place has no point in its cell of that size, or in those around it."""
    cells = np.floor(np.vstack([points, places])[:, :2] / size).astype(np.intp)
    cells -= cells.min(axis=0)
    empty = np.ones(cells.max(axis=0) + 3, bool)
    empty[*cells[: len(points)].T + 1] = False
    return np.asarray(box_minimum(empty, 1)[*cells[len(points) :].T])
