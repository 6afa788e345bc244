"""Clouds that are given in memory."""

import numpy as np

from pointmill.cloud import PointCloud
from pointmill.errors import PointmillError


def cloud_of(given: object) -> PointCloud:
    """A `PointCloud` from one, or from an N x 3 or N x 4 array with intensity last."""
    if isinstance(given, PointCloud):
        return given
    if not isinstance(given, np.ndarray):
        raise PointmillError(
            f"Cannot take a {type(given).__name__}. Give a path, a PointCloud or a NumPy array."
        )
    if given.ndim != 2 or given.shape[1] not in (3, 4) or given.dtype.kind not in "fiu":
        raise PointmillError(
            f"Cannot take an array of shape {given.shape} and type {given.dtype}. "
            "Give N x 3 numbers (x, y, z), or N x 4 with intensity last."
        )
    return PointCloud(given[:, :3], {"intensity": given[:, 3]} if given.shape[1] == 4 else {})
