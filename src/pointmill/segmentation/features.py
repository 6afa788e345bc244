"""From a patch of points to the arrays that the network takes.

| Name | Shape | |
|---|---|---|
| `points` | N x F | features of the points to label |
| `voxel` | N | the level 0 voxel of each |
| `features{l}` | M(l) x C | shape of the surroundings; at level 0, mean point features too |
| `xyz{l}` | M(l) x 3 | centroids, in voxels of that level |
| `neighbours{l}` | M(l) x k | nearest voxels of the same level |
| `children{l}`, `parent{l}` | M(l) x 8, M(l-1) | links between level l > 0 and the one below |

A network that subsamples at random has features at level 0 alone, k children for each voxel, and
one more level, at the bottom, that has no neighbours.
"""

from collections.abc import Sequence

import numpy as np

from pointmill.geometry.heights import local_heights
from pointmill.geometry.neighbours import nearest_points, nearest_voxels
from pointmill.geometry.voxels import (
    SHAPE_FEATURES,
    Voxels,
    average,
    children,
    coarsen,
    local_shape,
    voxelize,
)
from pointmill.runtime.bundle import Bundle
from pointmill.segmentation.fields import FieldLayout
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.tiling import Patch

Inputs = dict[str, np.ndarray]

OUTPUT = "logits"

_PLANE_CELLS = (4, 2, 1)  # in voxels
_SUNKEN = 5.0  # metres under the surface, where only noise lies
_STEADY_WINDOW = 20  # metres; a narrower one gives a surface that may rest on a canopy
_LOCAL_FEATURES = 8
_PRIMES = np.array([0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


def feature_widths(spec: SegmentationSpec) -> tuple[int, list[int]]:
    """The number of columns in `points`, and in each level's `features`."""
    points = FieldLayout(spec.fields).width + spec.context_heights + _LOCAL_FEATURES
    points += (spec.scales > 1) + spec.context_odds + bool(spec.context_network)
    coarser = 0 if spec.network.subsampling else len(spec.network.widths) - 1
    return points, [points + SHAPE_FEATURES] + [SHAPE_FEATURES] * coarser


def check_graph(bundle: Bundle, spec: SegmentationSpec) -> None:
    """Check that the graph takes what the spec makes, and gives a logit for each class."""
    points, levels = feature_widths(spec)
    wanted = {"points": points, "neighbours0": spec.network.neighbours, OUTPUT: len(spec.classes)}
    wanted |= {f"features{level}": width for level, width in enumerate(levels)}
    tensors = bundle.manifest.inputs + bundle.manifest.outputs
    actual = {tensor.name: tensor.shape[-1] for tensor in tensors if tensor.shape}
    if not wanted.items() <= actual.items() or f"features{len(levels)}" in actual:
        raise bundle.damaged("its spec does not fit its graph")


def network_inputs(patch: Patch, spec: SegmentationSpec) -> Inputs:
    voxels = voxelize(patch.xyz, spec.voxel_size)
    points = _point_features(patch, voxels, spec)
    inputs = {"points": points[: patch.core], "voxel": voxels.owner[: patch.core]}
    levels = _random_levels if spec.network.subsampling else _grid_levels
    inputs |= levels(voxels, spec)
    inputs["features0"] = np.hstack([average(points, voxels), inputs["features0"]])
    return inputs


def _grid_levels(voxels: Voxels, spec: SegmentationSpec) -> Inputs:
    inputs = {}
    for level in range(len(spec.network.widths)):
        if level:
            voxels = coarsen(voxels)
            inputs[f"children{level}"], inputs[f"parent{level}"] = children(voxels), voxels.owner
        size, centroids = spec.voxel_size * 2**level, voxels.centroids
        neighbours = nearest_voxels(voxels.cells, centroids, spec.network.neighbours)
        inputs[f"features{level}"] = local_shape(voxels.moments, neighbours, size)
        inputs[f"xyz{level}"] = centroids / np.float32(size)
        inputs[f"neighbours{level}"] = neighbours
    return inputs


def _random_levels(voxels: Voxels, spec: SegmentationSpec) -> Inputs:
    """Make the coarser levels by random sampling.

    The draw is a hash of each voxel's place, so the same cloud always gets the same levels.
    """
    draws = (voxels.cells.astype(np.uint64) * _PRIMES).sum(axis=1)
    draws = (draws ^ draws >> np.uint64(29)) * _PRIMES[0]
    inputs, xyz, size = {}, voxels.centroids, spec.voxel_size
    for level, ratio in enumerate(spec.network.subsampling or ()):
        neighbours = nearest_points(xyz, xyz, spec.network.neighbours)
        inputs[f"xyz{level}"], inputs[f"neighbours{level}"] = xyz / np.float32(size), neighbours
        kept = np.sort(np.argsort(draws)[: -(-len(xyz) // ratio)])
        inputs[f"children{level + 1}"] = neighbours[kept]
        inputs[f"parent{level + 1}"] = nearest_points(xyz[kept], xyz, 1)[:, 0]
        xyz, draws, size = xyz[kept], draws[kept], size * ratio**0.5
    shape = local_shape(voxels.moments, inputs["neighbours0"], spec.voxel_size)
    return inputs | {"features0": shape, f"xyz{level + 1}": xyz / np.float32(size)}


def concatenate(batch: Sequence[Inputs]) -> Inputs:
    """One input that gives the outputs of several, one after another."""
    joined = {}
    for name in batch[0]:
        arrays = [inputs[name] for inputs in batch]
        if (level := _level_indexed(name)) is not None:
            starts = np.cumsum([0] + [len(inputs[f"xyz{level}"]) for inputs in batch]).tolist()
            arrays = [array + start for array, start in zip(arrays, starts, strict=False)]
        joined[name] = np.concatenate(arrays)
    return joined


def _level_indexed(name: str) -> int | None:
    """The level whose voxels the array's values stand for."""
    kind = name.rstrip("0123456789")
    level = int(name.removeprefix(kind) or 0)
    return {"voxel": 0, "neighbours": level, "parent": level, "children": level - 1}.get(kind)


def _point_features(patch: Patch, voxels: Voxels, spec: SegmentationSpec) -> np.ndarray:
    """The features of each point.

    Lengths are squashed into -1 to 1, each with the scale at which it reaches a half. What a
    context network adds comes first, so that the rest keep their places from the end.
    """
    size, surface = spec.voxel_size, np.searchsorted(spec.context_windows[:-1], _STEADY_WINDOW)
    coarse, middle, fine, gradient, depth = local_heights(
        patch.xyz, tuple(size * cells for cells in _PLANE_CELLS), patch.heights[surface] < -_SUNKEN
    )
    rise = patch.xyz[:, 2] - voxels.centroids[:, 2][voxels.owner]
    lengths = [
        *((height, 3.0) for height in patch.heights[: -1 if spec.context_network else None]),
        (coarse, 4 * size),
        (coarse, 0.5 * size),
        (middle, 2 * size),
        (middle, 0.25 * size),
        (fine, 0.15 * size),
        (gradient, 0.5),
        (depth, 2 * size),
        (rise, 0.15 * size),
    ]
    if spec.scales > 1:
        lengths.append((np.full_like(rise, np.log2(size)), 2.0))
    learnt = [(logit, 2.0) for logit in patch.odds]
    if spec.context_network:
        learnt += [(patch.heights[-1], 3.0), (patch.heights[-1], 0.5)]
    start, stop = len(learnt), len(learnt) + len(patch.fields)
    rows = np.empty((stop + len(lengths), len(patch.xyz)), np.float32)
    rows[start:stop] = patch.fields
    for row, (length, half) in zip([*rows[:start], *rows[stop:]], learnt + lengths, strict=True):
        np.abs(length, out=row)
        row += half
        np.divide(length, row, out=row)
    return np.ascontiguousarray(rows.T)
