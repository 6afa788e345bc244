"""Finding the points that lie in each of many polygons."""

import numpy as np
import shapely

from pointmill.geometry.jit import kernel


class PlanIndex:
    """Points sorted from south to north, so that an edge meets only those beside it."""

    def __init__(self, xy: np.ndarray) -> None:
        self._order = np.argsort(xy[:, 1])
        self._x, self._y = xy[:, 0].take(self._order), xy[:, 1].take(self._order)

    def inside(self, shape: shapely.Geometry) -> np.ndarray:
        """The indices of the points in a polygon. One on a shared border is in one of the two."""
        if shape.is_empty:
            return self._order[:0]
        west, south, east, north = shape.bounds
        start, end = np.searchsorted(self._y, [south, north])
        near = start + np.flatnonzero((self._x[start:end] >= west) & (self._x[start:end] <= east))
        rings = shapely.get_rings(shapely.get_parts(shape))
        corners, ring = shapely.get_coordinates(rings, return_index=True)
        edges = np.stack([corners[:-1], corners[1:]], axis=1)[ring[:-1] == ring[1:]]
        edges = np.where(edges[:, :1, 1:] > edges[:, 1:, 1:], edges[:, ::-1], edges)  # northwards
        x, y, is_inside = self._x[near], self._y[near], np.zeros(len(near), bool)
        _cross(x, y, edges, np.searchsorted(y, edges[..., 1]), is_inside)
        return np.asarray(self._order[near[is_inside]])


@kernel
def _cross(
    x: np.ndarray, y: np.ndarray, edges: np.ndarray, spans: np.ndarray, is_inside: np.ndarray
) -> None:
    """Flip the points that lie to the west of each edge."""
    for n in range(len(edges)):
        east, north = edges[n, 1, 0] - edges[n, 0, 0], edges[n, 1, 1] - edges[n, 0, 1]
        for i in range(spans[n, 0], spans[n, 1]):
            is_inside[i] ^= (x[i] - edges[n, 0, 0]) * north < (y[i] - edges[n, 0, 1]) * east
