"""Simulated noise points: birds and haze above a survey, and multipath echoes below it."""

import numpy as np

from pointmill.cloud import NOISE_CODES, PointCloud
from pointmill.config.classes import GROUND
from pointmill.datasets.simulated.terrain import Rng

_CELL = 5.0
_DEPTHS, _HEIGHTS = (2, 150), (12, 400)  # beyond the lowest and the highest point of a cell
_FLOCKS, _FLOCK_SIZE = 0.15, 4


def with_strays(cloud: PointCloud, fraction: float, rng: Rng) -> PointCloud:
    """Add `fraction` more points as noise, half of code 7 and half of 18, a few in clusters."""
    xyz, ground = cloud.xyz, np.flatnonzero(cloud.fields["classification"] == GROUND)
    if not len(ground):
        return cloud
    places = (xyz[:, :2] // _CELL).T.astype(np.int64)
    places -= places.min(axis=1, keepdims=True)
    cell = np.ravel_multi_index(tuple(places), places.max(axis=1) + 1)
    cell = np.unique(cell, return_inverse=True)[1]
    lowest = np.full(cell.max() + 1, np.inf)
    highest = np.full(cell.max() + 1, -np.inf)
    np.minimum.at(lowest, cell, xyz[:, 2])
    np.maximum.at(highest, cell, xyz[:, 2])

    count = max(1, round(fraction * len(cloud) / 2))
    seeds = np.append(rng.choice(ground, count), rng.integers(len(cloud), size=count))
    depths, heights = (low * (high / low) ** rng.random(count) for low, high in (_DEPTHS, _HEIGHTS))
    z = np.append(lowest[cell[seeds[:count]]] - depths, highest[cell[seeds[count:]]] + heights)
    sizes = np.where(
        rng.random(2 * count) < _FLOCKS, rng.integers(2, _FLOCK_SIZE + 1, 2 * count), 1
    )
    strays = cloud[np.repeat(seeds, sizes)]
    moved = np.column_stack([strays.xyz[:, :2], np.repeat(z, sizes)])
    moved += rng.normal(0, [0.7, 0.7, 0.2], moved.shape)
    codes = np.repeat(np.repeat(np.array(NOISE_CODES, np.uint8), count), sizes)
    added = {**strays.fields, "classification": codes}
    fields = {name: np.concatenate([values, added[name]]) for name, values in cloud.fields.items()}
    return PointCloud(np.vstack([xyz, moved]), fields, cloud.crs)
