"""The arrays that a detector's first stage takes.

`points` has a row of features for each point of a pillar, or for each voxel. `canvas` has the
pillar or the stack of voxels in each cell, counted from 1.
"""

from collections.abc import Sequence

import numpy as np

from pointmill.detection.lifting import Picture, lifting_inputs
from pointmill.detection.published.inputs import voxels_and_features
from pointmill.detection.scans import BRIGHTNESS, LAG
from pointmill.detection.spec import DetectionSpec
from pointmill.geometry.kernel_maps import kernel_map
from pointmill.geometry.pillars import Grid, make_pillars
from pointmill.geometry.voxel_grid import FilledVoxels, halvings
from pointmill.runtime.tensors import Arrays

MAPS = "maps"  # the output: batch x channels x rows x columns

_PILLAR_FEATURES, _VOXEL_FEATURES = 13, 11
_LAG_SPAN = 6
_FEWEST_ROWS = 2  # that BatchNorm takes


def point_features(spec: DetectionSpec) -> int:
    if rules := spec.network.conventions:
        return len(rules.features)
    return _VOXEL_FEATURES if spec.network.backbone == "voxels" else _PILLAR_FEATURES


def network_inputs(
    scan: np.ndarray, grid: Grid, spec: DetectionSpec, pictures: Sequence[Picture] = ()
) -> dict[str, np.ndarray]:
    """The first stage's inputs for a scan, on a grid that lies along the whole one."""
    inputs, cameras = _lidar_inputs(scan, grid, spec), spec.network.cameras
    return inputs | lifting_inputs(pictures, grid, spec, cameras) if cameras else inputs


def _lidar_inputs(scan: np.ndarray, grid: Grid, spec: DetectionSpec) -> dict[str, np.ndarray]:
    rules, has_voxels = spec.network.conventions, spec.network.backbone == "voxels"
    if not rules:
        return (_own_voxels if has_voxels else _own_pillars)(scan, grid, spec)
    voxels, points = voxels_and_features(scan, grid, spec, rules)
    if has_voxels:
        return _with_voxel_tables(voxels.means(points), voxels.cells, grid, spec)
    pillar = np.arange(len(voxels.cells), dtype=np.int32)
    short = pillar[(voxels.counts < spec.network.pillar_points) & (rules.voxelizer != "dynamic")]
    points = np.pad(points, [(0, len(short)), (0, 0)])  # one row of zeros stands for them all
    pillar, members = np.append(pillar.repeat(voxels.counts), short), voxels.starts[:, None]
    cells = voxels.cells[:, 1] * grid.columns + voxels.cells[:, 0]
    return _with_pillar_tables(points, pillar, members.astype(np.int32), cells, grid)


def concatenate(samples: Sequence[Arrays]) -> dict[str, np.ndarray]:
    """A batch, of samples on grids and with images of one size."""
    batch, listed = {}, _listed_rows(samples[0]) | {"pixels": "depths"}
    for name in samples[0]:
        arrays, start = [sample[name] for sample in samples], 0
        for number, sample in enumerate(samples if name in listed else ()):
            is_row = arrays[number] >= (name == "canvas")
            arrays[number] = np.where(is_row, arrays[number] + start, arrays[number])
            start += len(sample[listed[name]])
        batch[name] = np.concatenate(arrays)
    return batch


def _listed_rows(inputs: Arrays) -> dict[str, str]:
    """For each table, an input that has as many rows as it chooses from."""
    if "members" in inputs:
        return {"pillar": "members", "members": "points", "canvas": "members"}
    levels = ["points", *(name for name in inputs if name.startswith("down"))]
    tables = {f"{kind}{n}": own for n, own in enumerate(levels) for kind in ("kernel_map", "down")}
    return tables | {"stacks": levels[-1], "canvas": "stacks"}


def _view(middles: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The bearing, the range and the number of points of each cell, in place of its x and y.

    Which sides of a thing can be seen, and with how many points, follows from those.
    """
    distance = np.hypot(*middles.T) + 1e-3
    return np.column_stack(
        [middles / distance[:, None], np.log1p(distance) - 3, np.log(counts) / 2]
    )


def _own_pillars(scan: np.ndarray, grid: Grid, spec: DetectionSpec) -> dict[str, np.ndarray]:
    pillars = make_pillars(scan, grid, spec.network.pillar_points)
    middles = grid.middles(pillars.cells)
    shared = np.column_stack([middles, pillars.means, _view(middles, pillars.counts)])
    own, pillar = scan[pillars.kept].T, shared.astype("f")[pillars.pillar].T
    features = np.empty((_PILLAR_FEATURES, len(pillars.kept)), np.float32)
    features[:2] = (own[:2] - pillar[:2]) * (2 / grid.cell)
    features[2:5], features[5:9] = 2 * (own[:3] - pillar[2:5]), pillar[5:]
    features[9:] = _looks(own, spec)
    points = np.ascontiguousarray(features.T)
    return _with_pillar_tables(points, pillars.pillar, pillars.members, pillars.cells, grid)


def _own_voxels(scan: np.ndarray, grid: Grid, spec: DetectionSpec) -> dict[str, np.ndarray]:
    places = (scan[:, :3] - [grid.x, grid.y, spec.range[2]]) / spec.voxel_size
    cells, shape = np.floor(places).astype(np.int64), (grid.columns, grid.rows, spec.depth)
    voxels = FilledVoxels.of(cells, shape, spec.network.pillar_points)
    own, within = voxels.means(scan[voxels.kept]), voxels.means(places[voxels.kept]) - voxels.cells
    features = np.column_stack(
        [4 * within - 2, _view(own[:, :2], voxels.counts), *_looks(own.T, spec)]
    )
    return _with_voxel_tables(features.astype(np.float32), voxels.cells, grid, spec)


def _looks(own: np.ndarray, spec: DetectionSpec) -> list[np.ndarray]:
    is_known, lag = own[BRIGHTNESS] >= 0, own[LAG]
    if spec.network.velocity and spec.sweeps:  # in seconds, it would be lost among the others
        lag = _LAG_SPAN * (lag / max(spec.sweeps.seconds, 1e-3) - 0.5)
    return [
        own[2] - spec.usual[:, 2].mean(),
        lag,
        is_known,
        (2 * own[BRIGHTNESS] - 1) * is_known,
    ]


def _canvas(cells: np.ndarray, grid: Grid) -> np.ndarray:
    canvas = np.zeros((1, grid.rows, grid.columns), np.int32)
    canvas.flat[cells] = np.arange(1, len(cells) + 1)
    return canvas


def _with_pillar_tables(
    points: np.ndarray, pillar: np.ndarray, members: np.ndarray, cells: np.ndarray, grid: Grid
) -> dict[str, np.ndarray]:
    if len(points) < _FEWEST_ROWS:
        points, pillar = np.zeros((2, points.shape[1]), np.float32), np.zeros(2, np.int32)
        members, cells = np.zeros((1, members.shape[1]), np.int32), cells[:0]
    return {"points": points, "pillar": pillar, "members": members, "canvas": _canvas(cells, grid)}


def _with_voxel_tables(
    points: np.ndarray, cells: np.ndarray, grid: Grid, spec: DetectionSpec
) -> dict[str, np.ndarray]:
    """`down{l}` is the kernel map from level l to the next. A short table gets empty rows."""

    def filled(rows: np.ndarray, value: int = -1) -> np.ndarray:
        lacking = _FEWEST_ROWS - len(rows)
        return np.pad(rows, [(0, lacking), (0, 0)], constant_values=value) if lacking > 0 else rows

    network, shape = spec.network, (grid.columns, grid.rows, spec.depth + 1)
    inputs = {"points": filled(points, 0)}
    for level, step in enumerate(halvings(len(network.voxel_widths))):
        if not level or network.voxel_blocks[level]:
            inputs[f"kernel_map{level}"] = filled(kernel_map(cells.astype(np.int32)))
        (cells, table), shape = step.table(cells, shape), step.shape_after(shape)
        inputs[f"down{level}"] = filled(table)
    places, owners = np.unique(cells[:, 1] * shape[0] + cells[:, 0], return_inverse=True)
    stacks = np.full((len(places), shape[2]), -1, np.int32)
    stacks[owners, cells[:, 2]] = np.arange(len(cells))
    return inputs | {
        "stacks": filled(stacks),
        "canvas": _canvas(places, grid.coarser(network.canvas_stride)),
    }
