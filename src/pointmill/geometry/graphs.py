"""The groups that links between things make, and the members of each."""

import numpy as np


def components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """The group of each of `count` things, from 0, where each of `first` is linked to `second`."""
    from scipy import sparse  # trees do without it, and it is slow to load

    links = sparse.coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return np.asarray(sparse.csgraph.connected_components(links, directed=False)[1])


def members(groups: np.ndarray) -> list[np.ndarray]:
    """The rising indices of each group's things, in the order of the groups' numbers."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else []
