"""The arrays that a detector's first stage takes.

A scan is N x 5 float32: x, y, z, brightness, and seconds before the latest sweep. Brightness is
from 0 to 1, with the scan's mean intensity at a half, so any scale will do; it is -1 if unknown.
"""

from collections.abc import Sequence

import numpy as np

from pointmill.cloud import PointCloud, finite_points, scalar_field
from pointmill.detection.spec import DetectionSpec
from pointmill.geometry.pillars import Grid, make_pillars
from pointmill.runtime.tensors import Arrays

MAPS = "maps"  # the output: batch x channels x rows x columns
POINT_FEATURES = 13
BRIGHTNESS, LAG, UNKNOWN = 3, 4, -1


def scan_of(cloud: PointCloud) -> np.ndarray:
    cloud = cloud[finite_points(cloud.xyz)]
    scan = np.zeros((len(cloud), 5), np.float32)
    scan[:, :3], scan[:, BRIGHTNESS] = cloud.xyz, UNKNOWN
    if "intensity" in cloud.fields:
        intensity = np.nan_to_num(
            scalar_field(cloud, "intensity").astype(np.float32), posinf=0
        ).clip(0)
        if intensity.any():
            scan[:, BRIGHTNESS] = intensity / (intensity + intensity.mean())
    if "time_lag" in cloud.fields:
        scan[:, LAG] = np.nan_to_num(scalar_field(cloud, "time_lag"))
    return scan


def pillar_inputs(scan: np.ndarray, grid: Grid, spec: DetectionSpec) -> dict[str, np.ndarray]:
    """The first stage's inputs for a scan.

    `canvas` has the pillar of each cell, counted from 1. In place of its x and y, a point has its
    bearing and range: which sides of a thing can be seen, and with how many points, follows from
    those.
    """
    pillars = make_pillars(scan, grid, spec.network.pillar_points)
    canvas = np.zeros((1, grid.rows, grid.columns), np.int32)
    canvas.flat[pillars.cells] = np.arange(1, len(pillars.cells) + 1)
    if len(pillars.kept) < 2:  # BatchNorm needs two rows
        members = np.zeros((1, spec.network.pillar_points), np.int32)
        points = np.zeros((2, POINT_FEATURES), np.float32)
        pillar = np.zeros(2, np.int32)
        return {"points": points, "pillar": pillar, "members": members, "canvas": 0 * canvas}

    middles = grid.middles(pillars.cells)
    distance = np.hypot(*middles.T) + 1e-3
    shared = [middles, pillars.means, middles / distance[:, None], np.log1p(distance) - 3]
    shared += [np.log(pillars.counts) / 2]
    own, pillar = scan[pillars.kept].T, np.column_stack(shared).astype("f")[pillars.pillar].T
    features = np.empty((POINT_FEATURES, len(pillars.kept)), np.float32)
    features[:2] = (own[:2] - pillar[:2]) * (2 / grid.cell)
    features[2:5], features[5:9] = 2 * (own[:3] - pillar[2:5]), pillar[5:]
    features[9], features[10] = own[2] - spec.usual[:, 2].mean(), own[LAG]
    features[11] = own[BRIGHTNESS] >= 0
    features[12] = (2 * own[BRIGHTNESS] - 1) * features[11]
    tables = {"pillar": pillars.pillar, "members": pillars.members, "canvas": canvas}
    return {"points": np.ascontiguousarray(features.T), **tables}


def concatenate(samples: Sequence[Arrays]) -> dict[str, np.ndarray]:
    """A batch, of samples on grids of one size."""
    points = pillars = 0
    shifted = []
    for sample in samples:
        canvas = np.where(sample["canvas"], sample["canvas"] + pillars, 0)
        tables = {"pillar": sample["pillar"] + pillars, "members": sample["members"] + points}
        shifted.append({**sample, **tables, "canvas": canvas})
        points = points + len(sample["points"])
        pillars = pillars + len(sample["members"])
    return {name: np.concatenate([sample[name] for sample in shifted]) for name in samples[0]}
