"""Simulated airborne surveys, and real ones on simulated terrain. Lengths are in metres."""

import numpy as np

from pointmill.cloud import PointCloud
from pointmill.datasets.simulated.scanner import scan
from pointmill.datasets.simulated.scenes import random_scene
from pointmill.datasets.simulated.strays import with_strays


def simulate(size: float = 100, density: float = 12, seed: int = 0) -> PointCloud:
    """Simulate a square of village on rolling ground, at `density` pulses per square metre."""
    rng = np.random.default_rng(seed)
    return with_strays(scan(random_scene(size, rng), density, rng), 1e-4, rng)
