"""Euclidean clustering on a graph of nearest neighbours."""

import numpy as np

from pointmill.geometry.graphs import components
from pointmill.geometry.jit import kernel
from pointmill.geometry.neighbours import nearest_points

_FRAGMENT = 0.3  # the most points that one has, as a fraction of those of the cluster that it joins


def clusters(points: np.ndarray, reach: np.ndarray, neighbours: int) -> np.ndarray:
    """The cluster of each of N float32 points, counted from 0.

    A point is linked to those of its nearest `neighbours` that are within its `reach`. So sparse
    fragments join what is near them, while two dense objects stay apart across a narrow gap.
    """
    if not len(points):
        return np.empty(0, np.intp)
    roots = np.arange(len(points))
    _link(points, reach.astype(np.float32), nearest_points(points, points, neighbours), roots)
    return np.unique(roots, return_inverse=True)[1]


def linked(points: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The cluster of each point, in any dimensions. Two are linked within the reach of either."""
    from scipy import spatial  # it is slow to load

    if not len(points):
        return np.empty(0, np.intp)
    pairs = spatial.KDTree(points).query_pairs(reach.max(), output_type="ndarray").T
    is_near = np.linalg.norm(np.subtract(*points[pairs]), axis=1) <= reach[pairs].max(axis=0)
    first, second = pairs[:, is_near]
    return components(first, second, len(points))


def absorb_fragments(points: np.ndarray, numbers: np.ndarray, reach: float) -> np.ndarray:
    """The clusters once each has joined the nearest one within `reach` that is far larger.

    Occlusion and glass cut pieces off an object, while two whole objects are of a like size.
    """
    sizes = np.bincount(numbers)
    own, joined = sizes[numbers], np.arange(len(sizes))
    # The largest go first, so a fragment follows the one that it joins.
    for size in np.unique(sizes[sizes <= _FRAGMENT * sizes.max(initial=0)])[::-1]:
        small, large = np.flatnonzero(own == size), np.flatnonzero(_FRAGMENT * own >= size)
        nearest = large[nearest_points(points[large], points[small], 1)[:, 0]]
        gaps = np.linalg.norm(points[small] - points[nearest], axis=1)
        order = np.argsort(gaps)[: np.count_nonzero(gaps <= reach)]
        fragments, first = np.unique(numbers[small[order]], return_index=True)
        joined[fragments] = joined[numbers[nearest[order[first]]]]
    return np.unique(joined[numbers], return_inverse=True)[1]


@kernel
def _link(points: np.ndarray, reach: np.ndarray, table: np.ndarray, roots: np.ndarray) -> None:
    """A union-find forest, in which a parent always comes before its child."""
    for i in range(len(points)):
        for j in table[i]:
            x, y = points[i, 0] - points[j, 0], points[i, 1] - points[j, 1]
            z = points[i, 2] - points[j, 2]
            if x * x + y * y + z * z <= reach[i] * reach[i]:
                a, b = roots[i], roots[j]
                while roots[a] != a:
                    a = roots[a]
                while roots[b] != b:
                    b = roots[b]
                roots[a] = roots[b] = roots[i] = roots[j] = min(a, b)
    for i in range(len(points)):
        roots[i] = roots[roots[i]]


def modes(xyz: np.ndarray, weights: np.ndarray, reach: np.ndarray, most: int) -> np.ndarray:
    """For each place, the peak of density that it climbs to (Vedaldi and Soatto, 2008).

    Each step goes to the densest of its `most` nearest within `reach`, so a thin trail between two
    heaps does not join them.
    """
    from scipy.spatial import cKDTree

    own = np.arange(len(xyz))
    if not len(xyz):
        return own
    gaps, near = cKDTree(xyz).query(xyz, most, distance_upper_bound=reach.max())
    near = np.where(gaps <= reach[:, None], near, own[:, None])
    closeness = (1 - gaps / reach[:, None]).clip(0)
    ranks = np.argsort(np.argsort((weights[near] * closeness).sum(axis=1), kind="stable"))
    parents = near[own, ranks[near].argmax(axis=1)]
    while not np.array_equal(further := parents[parents], parents):
        parents = further
    return np.asarray(parents)
