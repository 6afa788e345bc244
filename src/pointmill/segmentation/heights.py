"""Heights above the ground that a model found, and vegetation split by them."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress

import numpy as np

from pointmill.config.classes import GROUND, VEGETATION, VEGETATION_LAYERS, Classes
from pointmill.errors import PointmillError
from pointmill.geometry.ground import TerrainModel
from pointmill.geometry.squares import Square
from pointmill.segmentation.keeping import KeptCodes
from pointmill.segmentation.tiling import TiledCloud
from pointmill.spill import Spill
from pointmill.threads import map_ahead

USUAL_LAYERS = (0.5, 1.5)  # metres, as in France's Lidar HD

_TILES_AHEAD = 64


def vegetation_limits(given: bool | str | Sequence[float]) -> tuple[float, float] | None:
    """The heights at which to split vegetation, or None for False.

    `given` is True, or the tops of low and of medium vegetation, as numbers or as `0.5,2`.
    """
    if isinstance(given, bool):
        return USUAL_LAYERS if given else None
    with suppress(TypeError, ValueError):
        low, medium = map(float, re.split("[,;]", given) if isinstance(given, str) else given)
        if 0 <= low <= medium:
            return low, medium
    raise PointmillError(
        f"Cannot split vegetation at {given!r}. Give two rising heights in metres, as in 0.5,2."
    )


def require_classes(classes: Classes, split: bool) -> None:
    if classes.ground is None:
        raise PointmillError("Heights need a model with a class for ground (code 2). Use another.")
    standard = (
        classes.follows_las and classes.written[classes.ground] == GROUND
    )  # else 3, 4 and 5 may be anything
    if split and not (standard and np.isin(classes.written, VEGETATION_LAYERS).any()):
        raise PointmillError(
            f"Splitting needs a model that writes ground as {GROUND} and plants as {VEGETATION}."
        )


def measure_heights(
    cloud: TiledCloud,
    labels: Spill,
    kept: KeptCodes,
    heights: Spill,
    pool: Executor,
    tick: Callable[[], None],
) -> None:
    """Fill `heights` with each point's height above the ground, in metres.

    Both it and the class indices in `labels` go by slot. `tick` may raise to stop the work.
    """
    cores, terrain = cloud.store.cores, cloud.spec.scheme.terrain
    if kept.closes_ground(cloud.code_counts):
        terrain = []  # the file's own is the only one

    def measure(tile: Square) -> None:
        xyz = cores.xyz.gather(runs := cores.runs[tile])
        heights.scatter(runs, xyz[:, 2] - ground.heights(tile, xyz)[0])

    with closing(TerrainModel(cloud.store.size)) as ground:
        for runs in cores.pieces():
            codes, predicted = cores.values.gather(runs)[:, -1], class_indices(labels.gather(runs))
            is_ground = np.where(
                kept.stays[codes], kept.is_ground[codes], np.isin(predicted, terrain)
            )
            ground.add(cores.xyz.gather(runs)[is_ground])
        ground.squares()
        with closing(map_ahead(pool, measure, cloud.tiles(), _TILES_AHEAD)) as done:
            for _ in done:
                tick()


def class_indices(rows: np.ndarray) -> np.ndarray:
    """The class index of each point, from indices or from rows of scores."""
    return np.asarray(rows.argmax(axis=1)) if rows.ndim > 1 else rows


def split_vegetation(codes: np.ndarray, heights: np.ndarray, limits: Sequence[float]) -> np.ndarray:
    """Recode vegetation as low, medium or high.

    A plant with no ground within reach counts as high.
    """
    layers = np.array(VEGETATION_LAYERS, np.uint8)[np.searchsorted(limits, heights, "right")]
    return np.where(np.isin(codes, VEGETATION_LAYERS), layers, codes)
