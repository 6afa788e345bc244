"""A simulated site on a slope: a house, a tree that touches it, and a tree that stands alone."""

import numpy as np

from pointmill import PointCloud

ORIGIN = np.array([500_000, 6_600_000, 100])
SLOPE, HOUSE, TOUCHING, ALONE = range(4)
TOPS = {HOUSE: (15, 20), TOUCHING: (24, 20), ALONE: (45, 20)}


def site(codes=(2, 6, 6, 6), density=10):
    """The cloud, 60 m by 40 m, with these codes for its things; and the thing of each point."""
    rng = np.random.default_rng(0)
    xy = rng.uniform(0, [60, 40], (2400 * density, 2))
    z, things = 0.1 * xy[:, 0] + rng.normal(0, 0.02, len(xy)), np.zeros(len(xy), int)
    roof = (np.abs(xy - TOPS[HOUSE]) < [6, 5]).all(axis=1)
    z[roof], things[roof] = 9 - 0.6 * np.abs(xy[roof, 1] - 20), HOUSE
    for tree in (TOUCHING, ALONE):
        away = np.hypot(*(xy - TOPS[tree]).T) / 4
        crown = (away < 1) & (rng.random(len(xy)) < 0.85)
        depth = np.sqrt(1 - away[crown] ** 2) * rng.uniform(-1, 1, crown.sum())
        z[crown], things[crown] = 0.1 * TOPS[tree][0] + 8 + 3.5 * depth, tree
    xyz = np.column_stack([xy, z]).round(3) + ORIGIN
    return PointCloud(xyz, {"classification": np.uint8(codes)[things]}), things
