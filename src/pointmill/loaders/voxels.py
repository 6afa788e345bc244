"""Sparse voxels beside the points, in the form that sparse convolutions take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from pointmill.config.tree import Tree
from pointmill.datasets.samples import POINT_KEYS
from pointmill.errors import PointmillError

_DEFAULT_SIZE = 0.1  # metres
_OWN = ("voxel_coords", "voxel_feats", "p2v_map", "v2p_map")


class VoxelDatasetWrapper:
    """A wrapper that adds sparse voxels to each sample, and joins them in each batch.

    - `voxel_coords`, M x 4: the sample's place in the batch, then x, y and z in voxels;
    - `voxel_feats`, M x C: the mean of `feat`, or else of all columns of the points;
    - `p2v_map`, N: the voxel of each point;
    - `v2p_map`, M: the first point of each voxel.
    """

    def __init__(self, cfg: Any, dataset: Any, split: str | None = None) -> None:
        self.dataset, self._size = dataset, Tree.of(cfg).at("data.voxel_size", _DEFAULT_SIZE)
        self.seeds_itself = getattr(dataset, "seeds_itself", False)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.dataset[index]
        keys = [
            k for k in (*POINT_KEYS, "scene_pcds") if isinstance(sample, Mapping) and k in sample
        ]
        if not keys:
            raise PointmillError(
                f"data.use_voxel needs samples with points under one of: {', '.join(POINT_KEYS)}."
            )
        points = np.asarray(sample[keys[0]])
        given = next(
            (sample[k] for k in ("feat", "feats", "features") if sample.get(k) is not None), points
        )
        features = np.asarray(given, np.float64)
        features = features[:, None] if features.ndim == 1 else features
        cells = np.floor(points[:, :3] / self._size).astype(np.int64)
        cells -= cells.min(axis=0) if len(cells) else 0
        cells, first, owner = np.unique(cells, return_index=True, return_inverse=True, axis=0)
        sums = np.zeros((len(cells), features.shape[1]))
        np.add.at(sums, owner, features)
        means = (sums / np.bincount(owner)[:, None]).astype(np.float32)
        coords = np.pad(cells, [(0, 0), (1, 0)]).astype(np.int32)
        return {
            **sample,
            **dict(zip(_OWN, map(torch.from_numpy, (coords, means, owner, first)), strict=True)),
        }

    def collate_fn(self, samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
        collate: Callable[..., Any] = getattr(self.dataset, "collate_fn", None) or _stack_or_list
        batch = collate([{k: v for k, v in sample.items() if k not in _OWN} for sample in samples])
        parts, points, voxels = [], 0, 0
        for place, sample in enumerate(samples):
            coords, means, owner, first = (sample[key] for key in _OWN)
            shift = torch.tensor([place, 0, 0, 0], dtype=coords.dtype)
            parts.append((coords + shift, means, owner + voxels, first + points))
            points, voxels = points + len(owner), voxels + len(first)
        own = dict(zip(_OWN, map(torch.cat, zip(*parts, strict=True)), strict=True))
        return {**batch, **own} if isinstance(batch, Mapping) else {"samples": batch, **own}


def _stack_or_list(samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Clouds seldom have equally many points."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    even = {key for key, c in columns.items() if len({getattr(v, "shape", ()) for v in c}) == 1}
    return {key: default_collate(c) if key in even else c for key, c in columns.items()}
