"""Count the wrong patches that someone would have to correct, in classified tiles of the surveys.

A patch is 10 or more touching cells of 1 m2 that are wrong in the same way: a false building, a
missed building, or terrain that is off by more than 1 m. Some are faults of the reference, so the
count cannot reach 0.
"""

import os
from collections import Counter
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # SciPy solves one tiny system for each triangle

import laspy
import numpy as np
import pyogrio.raw
import shapely
from scipy import ndimage
from scipy.interpolate import LinearNDInterpolator

KINDS, LEAST_CELLS = ("false", "missed", "terrain"), 10
MAY_BE_BUILDING, TERRAIN = [0, 6, 102], [2, 9]


def surface(xyz: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The triangulation of the highest point of each cell, at these places."""
    xyz = xyz[np.argsort(-xyz[:, 2])]
    xyz = xyz[np.unique(xyz[:, :2].astype(int) @ [1 << 20, 1], return_index=True)[1]]
    return (
        LinearNDInterpolator(xyz[:, :2], xyz[:, 2])(places)
        if len(xyz) > 3
        else np.full(len(places), np.nan)
    )


def wrong_cells(
    xyz: np.ndarray, truth: np.ndarray, guess: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A grid of the cells that have points, and one of the wrong cells of each kind."""
    cells = xyz[:, :2].astype(int)
    shape = cells.max(axis=0) + 1

    def count(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(cells[chosen] @ [shape[1], 1], minlength=shape.prod()).reshape(shape)

    surveyed, building, found = count(np.ones(len(xyz), bool)) > 0, truth == 6, guess == 6
    places, terrain = np.argwhere(surveyed) + 0.5, np.zeros(shape, bool)
    known, made = (surface(xyz[np.isin(codes, TERRAIN)], places) for codes in (truth, guess))
    terrain[surveyed] = np.abs(known - made) > 1
    false = count(found & ~np.isin(truth, MAY_BE_BUILDING)) > count(
        building | found & (truth == 102)
    )
    return surveyed, {
        "false": false,
        "missed": count(building & ~found) > count(building & found),
        "terrain": terrain,
    }


def flagged_cells(path: Path, surveyed: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The surveyed cells within a metre of a layer's places."""
    places = shapely.union_all(shapely.buffer(shapely.from_wkb(pyogrio.raw.read(path)[2]), 1))
    flagged = np.zeros_like(surveyed)
    flagged[surveyed] = shapely.contains_xy(places, np.argwhere(surveyed) + 0.5 + origin)
    return flagged


def tile_counts(path: Path, predicted: Path, issues: Path | None = None) -> Counter[str]:
    """The patches of each kind, and those that the places in `issues/TILE.gpkg` touch."""
    las, guess = laspy.read(path), np.asarray(laspy.read(predicted / path.name).classification)
    origin = las.xyz.min(axis=0)
    surveyed, wrong = wrong_cells(las.xyz - origin, np.asarray(las.classification), guess)
    flagged = surveyed & False
    if issues:
        flagged = flagged_cells(issues / f"{path.stem}.gpkg", surveyed, origin[:2])
    counts = Counter(area=int(surveyed.sum()), flagged=int(flagged.sum()))
    for kind, grid in wrong.items():
        patches = ndimage.label(grid, np.ones((3, 3)))[0].ravel()
        is_large = (np.bincount(patches) >= LEAST_CELLS)[1:]
        counts[kind] += int(is_large.sum())
        counts["touched"] += int((is_large & (np.bincount(patches, flagged.ravel())[1:] > 0)).sum())
    return counts
