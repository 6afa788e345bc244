"""Batches: random crops for training, and fixed windows for validation."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from pointmill.config.classes import IGNORED
from pointmill.config.experiment import Training
from pointmill.loaders.augment import deform, thin, vary_buildings, vary_fields
from pointmill.loaders.cache import Prepared
from pointmill.tasks.segmentation.fields import FieldLayout
from pointmill.tasks.segmentation.inputs import Inputs, concatenate, network_inputs
from pointmill.tasks.segmentation.spec import SegmentationSpec

_MOST_POINTS = 100_000  # in a crop
_FEWEST_POINTS = 600  # that thinning leaves
_SCORED_POINTS = 3_000  # per crop; neighbouring points teach much the same
_WINDOW_CELLS = 6


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    codes: np.ndarray  # of the points in `inputs["points"]`


class Crops:
    """The batch for a step depends only on the seed, the step and the files that are ready.

    With two `views`, the second half of a batch has the points of the first, on shifted grids.
    """

    def __init__(
        self, files: Sequence[Prepared], spec: SegmentationSpec, settings: Training, pool: Executor
    ) -> None:
        """`files` may grow while training goes on."""
        self._files, self._spec, self._settings, self._pool = files, spec, settings, pool
        self.views = 2 if settings.consistency else 1
        self._layout = FieldLayout(spec.fields)
        self._index = spec.scheme.index_of_code
        self._class_points = np.empty((0, len(spec.scheme)))  # a row for each file

    def batch(self, step: int) -> Batch:
        for file in self._files[len(self._class_points) :]:
            row = self._spec.scheme.totals(file.code_points)
            self._class_points = np.vstack([self._class_points, row])
        seeds = np.random.SeedSequence([self._settings.seed, step]).spawn(self._settings.crops)
        views = self._pool.map(self._crop, map(np.random.default_rng, seeds))
        crops = [crop for view in zip(*views, strict=True) for crop in view]
        inputs = concatenate([crop.inputs for crop in crops])
        return Batch(inputs, np.concatenate([crop.codes for crop in crops]))

    def _crop(self, rng: np.random.Generator) -> list[Batch]:
        """Square roots give small files and lone houses more than their share of the crops."""
        settings, side = self._settings, self._settings.crop_cells
        totals = self._class_points.sum(axis=0)
        wanted = _draw(totals ** (1 - settings.class_balance) * (totals > 0), rng)
        file = self._files[_draw(np.sqrt(self._class_points[:, wanted]), rng)]
        tallies = file.tallies()
        tallies = tallies[self._index[tallies["code"]] == wanted]
        cell = tallies[_draw(np.sqrt(tallies["count"]), rng)]
        left, front = rng.integers(side, size=2)
        patch = file.read((cell["x"] - left, cell["y"] - front), side)

        share = settings.augmentation.thinning ** (rng.random() ** 2)
        points = np.clip(int(share * patch.core), _FEWEST_POINTS, _MOST_POINTS)
        patch = thin(patch, min(int(points), patch.core), rng)
        patch = vary_buildings(patch, settings.augmentation, rng)
        patch = deform(patch, settings.augmentation, rng)
        patch = vary_fields(patch, self._layout, settings.augmentation, rng)
        patch = replace(patch, core=min(patch.core, _SCORED_POINTS))
        shifts = rng.uniform(0, self._spec.coarsest_voxel, (self.views, 3)).astype(np.float32)
        views = (replace(patch, xyz=patch.xyz + shift) for shift in shifts)
        return [Batch(network_inputs(v, self._spec), v.codes[: v.core]) for v in views]


def validation_windows(
    files: Sequence[Prepared], spec: SegmentationSpec, points: int, pool: Executor
) -> list[Batch]:
    """Windows with margins that cover the labelled points, or about `points` of them at random."""
    rng, windows = np.random.default_rng(0), []
    for file in files:
        tallies = file.tallies()
        tallies = tallies[spec.scheme.index_of_code[tallies["code"]] != IGNORED]
        corners = np.column_stack([tallies["x"], tallies["y"]]) // _WINDOW_CELLS * _WINDOW_CELLS
        corners, window = np.unique(corners, axis=0, return_inverse=True)
        sizes = np.bincount(window.ravel(), tallies["count"])
        windows += [(file, corner, size) for corner, size in zip(corners, sizes, strict=True)]
    chosen = []
    for index in rng.permutation(len(windows)):
        if points > 0:
            chosen.append(windows[index])
            points -= windows[index][2]

    def build(window: tuple[Prepared, np.ndarray, float]) -> Batch:
        file, (x, y), _ = window
        patch = file.read((x, y), _WINDOW_CELLS, margin=1)
        return Batch(network_inputs(patch, spec), patch.codes[: patch.core])

    return list(pool.map(build, chosen))


def _draw(weights: np.ndarray, rng: np.random.Generator) -> int:
    return int(rng.choice(len(weights), p=weights / weights.sum()))
