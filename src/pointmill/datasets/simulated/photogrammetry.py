"""Simulated photogrammetry: what image matching would make of a place that lidar has seen."""

import numpy as np
from scipy import ndimage

from pointmill.cloud import NOISE_CODES, PointCloud
from pointmill.config.classes import BRIDGE, BUILDING, GROUND, NEVER_CLASSIFIED, WATER, WIRE
from pointmill.datasets.simulated.terrain import Rng, bumps, log_uniform, patches

_FINEST_CELL, _WIDEST_HOLE = 0.25, 2.0  # metres
_DOUBTFUL, _BURIED = 0.7, 1.1  # metres by which smoothing lifts a point off what it was
_LOW_GROWTH, _SHRUBS = 0.5, 0.9  # metres; what lies between may pass for ground or not
_MOST_ON_WALLS = 6  # points in place of one


def photogrammetric(cloud: PointCloud, density: float, rng: Rng) -> PointCloud:
    """A copy with `density` points per square metre, all on one smoothed top surface.

    Gaps in crowns and narrow alleys close, edges turn round, wires vanish, and there are no second
    returns. Where smoothing has buried the ground, a point belongs to the object that buries it.
    Low growth merges with the ground, which is left lumpy.
    """
    cloud = cloud[~np.isin(cloud.fields["classification"], [*NOISE_CODES, WIRE])]
    origin = cloud.xyz.min(axis=0)
    xyz = cloud.xyz - origin
    cell = max(np.sqrt(xyz[:, 0].max() * xyz[:, 1].max() / len(xyz)) * 1.5, _FINEST_CELL)
    top, distance = _top_points(xyz, cell)
    seen = xyz[top, 2]
    axis = np.arange(len(top)) * cell

    def width(metres: float) -> int:
        return 1 + 2 * round(metres / cell / 2)

    # Lidar sees into a crown, where the pulses split. A camera sees its outside alone.
    split = cloud.fields.get("number_of_returns", np.ones(len(xyz)))[top] > 1
    leafy = ndimage.uniform_filter(split * 1.0, width(2.5)) > 0.4
    gap, blur = log_uniform(0.3, 2, rng), log_uniform(0.1, 0.9, rng)
    closed = [ndimage.grey_closing(seen, width(size)) for size in (gap + rng.uniform(0.5, 2), gap)]
    surface = ndimage.gaussian_filter(np.where(leafy, *closed), blur / cell)
    source = np.where(
        surface - seen > _BURIED, _highest_near(top, seen, width(3 * blur + gap + 1)), top
    )
    codes = cloud.fields["classification"][source]
    codes[(surface - seen > _DOUBTFUL) & (source == top)] = NEVER_CLASSIFIED
    bare = cloud.fields["classification"][top] == GROUND
    if bare.any():
        nearest = ndimage.distance_transform_edt(~bare, return_indices=True)[1]
        rise, loose = np.abs(surface - seen[*nearest]), ~np.isin(codes, [WATER, BUILDING, BRIDGE])
        codes[loose & (rise < _SHRUBS)] = NEVER_CLASSIFIED
        codes[loose & ((rise < _LOW_GROWTH) | (bare & (rise < _DOUBTFUL)))] = GROUND
    lumpy = patches(axis, 15, rng.uniform(0.1, 0.8), rng) * np.where(codes == BUILDING, 0.3, 1)
    for length in (1.5, 4):
        spread = log_uniform(0.005, 0.03 * length, rng) + lumpy * rng.uniform(0, 0.11 * length)
        surface += bumps(axis, length, rng) * spread
    surface += bumps(axis, 0.8, rng) * log_uniform(0.02, 0.25, rng) * leafy

    steepness = np.hypot(1, np.hypot(*np.gradient(surface, cell))) ** rng.uniform(-1.5, 1.2)
    counts = rng.poisson(density * cell**2 * np.minimum(steepness, _MOST_ON_WALLS))
    cells = np.repeat(np.argwhere(distance < _WIDEST_HOLE), counts[distance < _WIDEST_HOLE], axis=0)
    places = cells + rng.uniform(-0.5, 0.5, cells.shape)
    z = ndimage.map_coordinates(surface, places.T, order=1, mode="nearest")
    points = np.column_stack([(places + 0.5) * cell, z])
    scatter = log_uniform(0.004, 0.05, rng) + log_uniform(0.005, 0.25, rng) * leafy[*cells.T]
    points += rng.normal(0, scatter[:, None], points.shape)

    # Intensity is missing, or is the grey of the pictures, which says little about lidar's.
    grey = 0.4 * bumps(axis, 4, rng) + rng.normal(0, 0.4, 256)[codes]
    intensity = np.exp(grey[*cells.T] + rng.normal(8, 0.15, len(z))) * (rng.random() < 0.5)
    returns = np.full(len(z), rng.random() < 0.4, np.uint8)
    fields = {
        "intensity": intensity.clip(0, 2**16 - 1).astype(np.uint16),
        "return_number": returns,
        "number_of_returns": returns,
        "classification": codes[*cells.T],
    }
    return PointCloud(points + origin, fields)


def _top_points(xyz: np.ndarray, cell: float) -> tuple[np.ndarray, np.ndarray]:
    """For a square grid, the highest point of the nearest cell that has one, and its distance."""
    cells, order = (xyz[:, :2] / cell).astype(int), np.argsort(xyz[:, 2])
    top = np.full((max(cells.max() + 1, 2),) * 2, -1)
    top[*cells[order].T] = order
    distance, nearest = ndimage.distance_transform_edt(top < 0, return_indices=True)
    return top[*nearest], distance * cell


def _highest_near(top: np.ndarray, heights: np.ndarray, width: int) -> np.ndarray:
    """The highest of the `top` points within a square of `width` cells."""
    order = heights.argsort(axis=None)
    ranks = order.argsort().reshape(top.shape)
    return np.asarray(top.ravel()[order[ndimage.maximum_filter(ranks, width)]])
