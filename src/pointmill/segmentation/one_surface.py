"""Making the ground one surface, by taking out doubtful ground that stands above the rest.

A few points of a roof that are called ground raise a pyramid in the terrain, while a few points of
ground that are missed leave no trace. So ground that the two networks are not both sure of must lie
close to the surface through the ground that they are sure of. Far from such ground, as on a crag,
that surface means little, and only what may be built, or is a speck of a crop, is taken out.
"""

import numpy as np

from pointmill.config.classes import VEGETATION_LAYERS, Classes
from pointmill.geometry.context import box_minimum
from pointmill.geometry.squares import cell_tops, grid_cells
from pointmill.geometry.tin import Tin
from pointmill.segmentation.context_network import ODDS
from pointmill.segmentation.tiling import Patch

_SURE, _NOT_BUILT = 2.2, 2.0  # leads, in logits: over any other class, and over all but plants
_TOLERANCE, _SPACING = 0.7, 1.0  # metres above the sure surface, and between its points
_NEAR_VOXELS = 3  # the distance within which sure ground is near
_CROP_CELL, _CROP_DEPTH, _SPECKS = 2.5, 2.5, 0.1  # metres, and the share of a cell's points
_LOWEST_FIRST = np.array([1e-6, np.pi * 1e-6, 1])  # x and y settle ties, whatever the file's order
_LOSING_BY = 0.5  # so that the class which wins instead gets little confidence


def make_one_surface(logits: np.ndarray, patch: Patch, classes: Classes, voxel_size: float) -> None:
    """Lower the logits of the terrain classes where they win but stand too high, in place."""
    terrain, by_class = classes.terrain, np.ascontiguousarray(logits.T)
    xyz, odds = patch.xyz[: patch.core], dict(zip(ODDS, patch.odds[:, : patch.core], strict=True))
    is_other = ~np.isin(np.arange(len(by_class)), terrain)
    if not is_other.any():
        return
    best = by_class[terrain].max(axis=0)
    lead = best - by_class[is_other].max(axis=0)
    is_sure = (lead > _SURE) & (odds["terrain"] > 0)
    if not len(doubtful := np.flatnonzero((lead > 0) & ~is_sure)):
        return
    too_high = patch.heights[-1, doubtful] > _TOLERANCE  # over the context network's terrain
    if is_sure.any():
        sure = _lowest_in_cells(xyz.compress(is_sure, axis=0)).astype(np.float64)
        surface, inside = Tin(sure).heights(xyz[doubtful].astype(np.float64))
        too_high = (xyz[doubtful, 2] - surface > _TOLERANCE) & (inside | too_high)

    high, is_built = doubtful[too_high], is_other & ~np.isin(classes.written, VEGETATION_LAYERS)
    stays = best[high] - logits[high][:, is_built].max(axis=1, initial=-np.inf) > _NOT_BUILT
    stays &= odds["building"][high] < 0
    if stays.any():
        stays &= _far_from(xyz, is_sure, high, _NEAR_VOXELS * voxel_size)
    if stays.any():
        stays &= ~_are_specks(xyz, lead > 0, high)
    raised = high[~stays]
    logits[np.ix_(raised, terrain)] -= lead[raised, None] + _LOSING_BY


def _lowest_in_cells(xyz: np.ndarray) -> np.ndarray:
    """The lowest point of each cell of `_SPACING`."""
    cell, z = grid_cells(xyz, _SPACING)[0], xyz[:, 2].copy()
    lowest = np.full(cell.max() + 1, np.inf, z.dtype)
    np.minimum.at(lowest, cell, z)
    ties = np.flatnonzero(z == lowest[cell])
    ties = ties[np.argsort(xyz[ties] @ _LOWEST_FIRST)]
    return np.asarray(xyz[ties[np.unique(cell[ties], return_index=True)[1]]])


def _far_from(xyz: np.ndarray, is_sure: np.ndarray, points: np.ndarray, size: float) -> np.ndarray:
    """Whether each of the points has no sure one in its cell of that size, or in those around."""
    cell, shape = grid_cells(xyz, size)
    empty = np.ones(np.prod(shape), bool)
    empty[cell[is_sure]] = False
    around = box_minimum(np.pad(empty.reshape(shape), 1, constant_values=True), 1)
    return np.asarray(around.ravel()[cell[points]])


def _are_specks(xyz: np.ndarray, is_ground: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Whether each is one of few ground points in a thin layer. Under trees, the layer is deep."""
    cell, z = grid_cells(xyz, _CROP_CELL)[0], xyz[:, 2].copy()
    is_rare = np.bincount(cell, is_ground) < _SPECKS * np.bincount(cell)
    return np.asarray(is_rare[cell[points]] & ((cell_tops(cell, z) - z)[points] < _CROP_DEPTH))
