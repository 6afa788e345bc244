"""The voxels and the features of their points, to the last rounding as another tool has them.

Many of a scan's coordinates lie just on the border of a voxel, so the order of the operations in
float32 decides where they go.
"""

import numpy as np

from pointmill.detection.published.conventions import Conventions
from pointmill.detection.scans import INTENSITY, LAG
from pointmill.detection.spec import DetectionSpec
from pointmill.geometry.pillars import Grid
from pointmill.geometry.voxel_grid import FilledVoxels

_FULL_SCALES = np.array([1, 255, 65535], np.float32)


def voxels_and_features(
    scan: np.ndarray, grid: Grid, spec: DetectionSpec, rules: Conventions
) -> tuple[FilledVoxels, np.ndarray]:
    """The voxels on a part of the whole grid, and a row for each point that they keep."""
    low, high = np.reshape(np.array(spec.range, np.float32), (2, 3))
    size, is_dynamic = np.array(spec.voxel_size, np.float32), rules.voxelizer == "dynamic"
    places, whole = scan[:, :3] - low, spec.whole_grid
    places = places * (1 / size) if rules.voxelizer == "sorted" else places / size
    cells = np.floor(places.clip(-1, 2**20)).astype(np.int64)
    if is_dynamic:
        cells[:, 2] = 0
    elif rules.voxelizer == "sorted":  # its count of cells is rounded down
        cells[(cells[:, :2] >= ((high - low) / size)[:2].astype(int)).any(axis=1)] = -1
        cells[:, 2] = np.where(spec.within_range(scan[:, :3].astype(float)), 0, -1)
    cells[(cells[:, :2] < 0).any(axis=1), 2] = -1
    corner = np.array([*whole.offset_of(grid), 0])
    most = len(scan) if is_dynamic else spec.network.pillar_points
    voxels = FilledVoxels.of(cells - corner, (grid.columns, grid.rows, spec.depth), most)
    on_grid = voxels.cells[:, 1] * grid.columns + voxels.cells[:, 0]
    ranks = on_grid if rules.voxelizer == "sorted" else voxels.kept[voxels.starts]
    voxels = voxels.first(rules.most_voxels, ranks)

    own = scan[voxels.kept]
    xyz = own[:, :3]
    columns = dict(zip("xyz", xyz.T, strict=True))
    gain = rules.intensity_scale / full_scale(scan) if rules.intensity_scale else 1
    columns["intensity"] = own[:, INTENSITY] * gain
    columns["time_lag"] = own[:, LAG]
    if not columns.keys() >= {*rules.features}:
        middles = (voxels.cells + corner).astype(np.float32) * size + (size / 2 + low)
        for name, centres in (("mean", voxels.means(xyz)), ("middle", middles)):
            offsets = xyz - centres.repeat(voxels.counts, axis=0)
            columns |= {f"{axis}_from_{name}": o for axis, o in zip("xyz", offsets.T, strict=True)}
        columns["distance"] = np.linalg.norm(xyz, axis=1)
    return voxels, np.column_stack([columns[name] for name in rules.features])


def full_scale(scan: np.ndarray) -> float:
    """What a scan's intensities go up to: 1, 255 or 65,535. A few strays do not decide it."""
    bright = np.quantile(scan[:, INTENSITY], 0.99) if len(scan) else 0
    return float(_FULL_SCALES[_FULL_SCALES[:-1].searchsorted(bright / 2)])
