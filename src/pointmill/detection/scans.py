"""Scans as detectors take them.

A scan is N x 6 float32: x, y, z, brightness, seconds before the latest sweep, and intensity as it
was given. Brightness is from 0 to 1, with the scan's mean intensity at a half, so any scale will
do; it is -1 if unknown.

Inside a detector that gives velocities, a box's seven values are followed by vx and vy.
"""

import numpy as np

from pointmill.cloud import PointCloud, finite_points, scalar_field

BRIGHTNESS, LAG, INTENSITY, COLUMNS = 3, 4, 5, 6
UNKNOWN = -1
VELOCITY = slice(7, None)

_OLDEST = 10  # seconds


def are_ages(lags: np.ndarray) -> bool:
    """Whether these can be seconds before the latest sweep, which itself takes up to a tenth."""
    return not len(lags) or bool(lags.min() >= -0.11 and lags.max() <= _OLDEST)


def scan_of(cloud: PointCloud) -> np.ndarray:
    cloud = cloud[finite_points(cloud.xyz)]
    scan = np.zeros((len(cloud), COLUMNS), np.float32)
    scan[:, :3], scan[:, BRIGHTNESS] = cloud.xyz, UNKNOWN
    if "intensity" in cloud.fields:
        intensity = np.nan_to_num(
            scalar_field(cloud, "intensity").astype(np.float32), posinf=0
        ).clip(0)
        if intensity.any():
            scan[:, BRIGHTNESS] = intensity / (intensity + intensity.mean())
            scan[:, INTENSITY] = intensity
    if "time_lag" in cloud.fields:
        scan[:, LAG] = np.nan_to_num(scalar_field(cloud, "time_lag"))
    return scan
