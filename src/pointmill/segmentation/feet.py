"""A small learnt check for coordinates in feet that are being taken for metres.

Such a cloud has roofs too steep, or houses and cars too large. A network describes each voxel of a
sample, and decides by the mean of those descriptions, as in Deep Sets (Zaheer et al.). Trees and
rocks come in every size, so it has learnt to pass a place that has no buildings.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np

from pointmill.geometry.context import wide_context
from pointmill.geometry.neighbours import nearest_voxels
from pointmill.geometry.raster import Raster, rasterize
from pointmill.geometry.squares import group_by_square
from pointmill.geometry.voxels import local_shape, voxelize
from pointmill.runtime.bundle import BUILT_IN

WEIGHTS = BUILT_IN / "feet.npz"
FEATURES = 13
EPSILON = 0.01  # added to a mean before its logarithm, so that a few roofs in a field count

_POINTS, _HALF_WIDTH, _WIDEST = 30_000, 70.0, 400.0  # of the sample; widths in metres
_CELL, _WINDOWS, _NEIGHBOURS = 2.5, (8, 20, 50), 9
_MOST_VOXELS = 6_000
_THICKNESS, _HEIGHT = 0, 8  # columns of `voxel_features`
_LEAST_CLUTTER = 0.1  # of the voxels; bare planes and boxes give no sense of scale


def odds_of_feet(xyz: np.ndarray) -> tuple[float, float]:
    """The log odds, against metres, that z alone is in feet, and that all three axes are."""
    features = voxel_features(xyz[middle_sample(xyz)])
    clutter = (features[:, _THICKNESS] > 0.45) & (features[:, _HEIGHT] > 0.4)  # rough and raised
    if clutter.mean() < _LEAST_CLUTTER:
        return -np.inf, -np.inf
    metres, z_alone, everything = _forward(features, _weights())
    return z_alone - metres, everything - metres


def _forward(features: np.ndarray, weights: Mapping[str, np.ndarray]) -> list[float]:
    """The logits for metres, for z in feet and for all in feet."""

    def layer(x: np.ndarray, name: str) -> np.ndarray:
        return np.asarray(x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"])

    described = layer(layer(features, "first").clip(0), "second").clip(0)
    pooled = np.log(described.mean(axis=0) + EPSILON)
    return list(layer(layer(pooled, "third").clip(0), "last").tolist())


def voxel_features(xyz: np.ndarray) -> np.ndarray:
    """The shapes and heights of some voxels of a `middle_sample`."""
    xyz = np.clip(xyz - np.median(xyz[::16], axis=0), -1e4, 1e4)
    dense = len(xyz) > 0.8 * 25 * len(group_by_square(xyz, 5.0).counts)
    size = _CELL / 2 if dense else _CELL
    voxels = voxelize(xyz.astype(np.float32), size)
    neighbours = nearest_voxels(voxels.cells, voxels.centroids, _NEIGHBOURS)
    chosen = slice(None, None, -(-len(voxels) // _MOST_VOXELS))
    shape, centres = local_shape(voxels.moments, neighbours, size)[chosen], voxels.centroids[chosen]

    raster, nothing = Raster(_CELL), np.zeros(len(xyz), np.uint16)
    raster.merge(rasterize(xyz, nothing, nothing > 0, _CELL))
    cells = np.floor(centres[:, :2] / _CELL).astype(np.int64)
    first, last = cells.min(axis=0), cells.max(axis=0)
    context = wide_context(raster, first, last, _WINDOWS, skip_strays=True)
    levels = np.array([*context.surfaces, context.floor, context.top])[:, *(cells - first).T]
    heights = np.arcsinh(np.nan_to_num(centres[:, 2] - levels, posinf=0, neginf=0)) / 2
    points = np.log(voxels.moments[chosen, 0])
    return np.column_stack([shape, heights.T, points, np.full(len(points), dense)]).astype("f4")


def middle_sample(xyz: np.ndarray) -> np.ndarray:
    """The indices of an even sample of a square in the middle of N x 3 finite points."""
    few = xyz[:: -(-len(xyz) // 1000)]
    centre = few[np.abs(few[:, :2] - np.median(few[:, :2], axis=0)).sum(axis=1).argmin()]
    distance = np.maximum(np.abs(xyz[:, 0] - centre[0]), np.abs(xyz[:, 1] - centre[1]))
    near = np.flatnonzero(distance <= _HALF_WIDTH)
    if len(near) < _POINTS:
        enough = min(_POINTS, len(xyz) - 1)
        near = np.flatnonzero(distance <= min(np.partition(distance, enough)[enough], _WIDEST))
    picked = np.random.default_rng(0).choice(near, min(_POINTS, len(near)), replace=False)
    return np.sort(picked)


@cache
def _weights() -> dict[str, np.ndarray]:
    with np.load(WEIGHTS) as stored:
        return dict(stored)
