"""Making the ground one surface, by taking out doubtful ground that stands above the rest.

A few points of a roof that are called ground raise a pyramid in the terrain, while a few points of
ground that are missed leave no trace. So ground that the two networks are not both sure of must lie
close to the surface through the ground that they are sure of.
"""

import numpy as np

from pointmill.geometry.ground import Tin
from pointmill.geometry.squares import group_by_square
from pointmill.segmentation.context_network import ODDS
from pointmill.segmentation.tiling import Patch

_SURE = 2.2  # the lead, in logits, over any other class
_TOLERANCE, _SPACING = 0.7, 1.0  # metres above the sure surface, and between its points
_LOWEST_FIRST = np.array([1e-6, np.pi * 1e-6, 1])  # x and y settle ties, whatever the file's order
_LOSING_BY = 0.5  # so that the class which wins instead gets little confidence


def make_one_surface(logits: np.ndarray, patch: Patch, terrain: list[int]) -> None:
    """Lower the logits of the `terrain` classes where they win but stand too high, in place."""
    others = [index for index in range(logits.shape[1]) if index not in terrain]
    lead = logits.T[terrain].max(axis=0) - logits.T[others].max(axis=0, initial=-np.inf)
    is_sure = (lead > _SURE) & (patch.odds[ODDS.index("terrain"), : patch.core] > 0)
    doubtful = np.flatnonzero((lead > 0) & ~is_sure)
    too_high = patch.heights[-1, doubtful] > _TOLERANCE  # over the context network's terrain
    if len(doubtful) and is_sure.any():
        sure = patch.xyz[np.flatnonzero(is_sure)].astype(np.float64)
        sure = sure[np.argsort(sure @ _LOWEST_FIRST)]
        cells, xyz = group_by_square(sure, _SPACING), patch.xyz[doubtful].astype(np.float64)
        surface, inside = Tin(sure[cells.order[cells.starts]]).heights(xyz)
        too_high = (xyz[:, 2] - surface > _TOLERANCE) & (inside | too_high)
    raised = doubtful[too_high]
    logits[np.ix_(raised, terrain)] -= lead[raised, None] + _LOSING_BY
