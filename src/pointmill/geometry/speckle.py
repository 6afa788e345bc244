"""Finding noise that fills the air and the ground alike, as from a single-photon sensor by day.

There is too much of it to pass for strays, and every cell's lowest point would be false. It shows
in that the highest and the lowest points are nearly everywhere alone. In a forest they are not.
"""

import numpy as np

from pointmill.geometry.raster import BLOCK, Blocks
from pointmill.geometry.squares import group_by_square

_GAP, _GAPPY = 1.0, 0.12  # metres under a cell's outermost point; the share of cells with one
_FEWEST_CELLS, _SAMPLE = 100, 40_000
_IN_VOXEL, _IN_COLUMN = 8, 400  # points of a level surface
_LONELY = 0.08  # of the points around one in a surface


def find_speckle(xyz: np.ndarray, blocks: Blocks, cell: float) -> np.ndarray | None:
    """Which of the points that made these blocks are such noise. None if they have none."""
    counts = blocks.cells["points"]
    ends = blocks.cells["extremes"][counts > 3]
    if len(ends) < _FEWEST_CELLS or (ends[..., 1] - ends[..., 0] > _GAP).mean(0).min() < _GAPPY:
        return None
    spacing = cell / np.sqrt(np.median(counts[counts > 0]))
    voxel, groups = spacing * np.sqrt(_IN_VOXEL), group_by_square(xyz, BLOCK * cell)
    fullest = np.argsort(-groups.counts)
    fullest = fullest[: 1 + np.searchsorted(groups.counts[fullest].cumsum(), _SAMPLE)]
    sample = xyz[np.isin(groups.owner, fullest)]
    sample = sample[np.argsort(sample[:, 2])]
    around, columns = (
        _points_around(sample, voxel),
        group_by_square(sample, spacing * _IN_COLUMN**0.5),
    )
    bottoms, tops = columns.starts, columns.starts + columns.counts - 1
    background = max(float(np.median(around[columns.order[own]])) for own in (bottoms, tops))
    if background > _LONELY * np.quantile(around, 0.75):
        return None
    return np.asarray(_points_around(xyz, voxel) <= background + 2 + 3 * np.sqrt(background - 1))


def _points_around(xyz: np.ndarray, size: float) -> np.ndarray:
    """The number of points in each one's voxel and the 26 around it."""
    keys = np.floor(xyz / size).astype(np.int64) @ [2**42, 2**21, 1]
    voxels, owner, counts = np.unique(keys, return_inverse=True, return_counts=True)
    before, total = np.append(0, counts.cumsum()), np.zeros(len(voxels), np.int64)
    for step in np.add.outer([-(2**42), 0, 2**42], [-(2**21), 0, 2**21]).ravel():
        first, end = (np.searchsorted(voxels, voxels + step + up) for up in (-1, 2))
        total += before[end] - before[first]
    return total[owner]
