"""Score classified files against tiles of data/surveys, survey by survey.

A reference code stands for one class or for several (see docs/benchmarks.md). For a class, misses
are counted among the points known to be of it, and false finds among those known not to be. A class
is scored in a survey that has 1,000 points of it. mIoU is the mean of ground, vegetation and
building. "Whole" is the share of buildings (connected, 20 m2 or more) with 90% of their points
found. "Terrain" is the share of the area on which the triangulated ground and water is right to 1
m, so a few roof points called ground cost much there. Files are in metres. The last line is the
mean over the surveys, each of which counts once.
"""

import argparse
import os
from collections import defaultdict
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # SciPy solves one tiny system for each triangle

import laspy
import numpy as np
from scipy import ndimage
from scipy.interpolate import LinearNDInterpolator, NearestNDInterpolator

CLASSES = {
    "ground": [2],
    "vegetation": [5, 3, 4],
    "building": [6],
    "water": [9],
    "bridge": [17],
    "wire": [14, 13],
}
MAY_BE = {
    0: list(CLASSES),
    9: ["ground"],  # a miss for water, but no false ground
    15: ["wire"],
    100: ["ground", "vegetation", "water"],
    101: ["vegetation", "wire"],
    102: ["vegetation", "building", "bridge", "wire"],
}
LEAST_POINTS, LEAST_AREA, WHOLE = 1000, 20, 0.9


def class_counts(truth: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Hits, misses and false finds, a row for each class."""
    rows = []
    for name, codes in CLASSES.items():
        known, found = np.isin(truth, codes), np.isin(guess, codes)
        possible = known | np.isin(truth, [code for code, names in MAY_BE.items() if name in names])
        rows.append([np.sum(known & found), np.sum(known & ~found), np.sum(found & ~possible)])
    return np.array(rows)


def buildings_whole(xy: np.ndarray, found: np.ndarray) -> list[bool]:
    if not len(xy):
        return []
    cells = tuple((xy - xy.min(0)).astype(int).T)
    covered = np.zeros([axis.max() + 1 for axis in cells], bool)
    covered[cells] = True
    parts, count = ndimage.label(covered, np.ones((3, 3)))
    area = np.bincount(parts[covered], minlength=count + 1)
    share = np.bincount(parts[cells], found) / np.maximum(np.bincount(parts[cells]), 1)
    return (share[area >= LEAST_AREA] >= WHOLE).tolist()


def highest_in_cells(xyz: np.ndarray) -> np.ndarray:
    xyz = xyz[np.argsort(-xyz[:, 2])]
    return xyz[np.unique(xyz[:, :2].astype(int) @ [1 << 20, 1], return_index=True)[1]]


def terrain_right(xyz: np.ndarray, truth: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """One answer for each square metre that has a point and lies within the reference ground."""
    if truth.sum() < 3:
        return np.zeros(0, bool)
    places = np.floor(highest_in_cells(xyz)[:, :2]) + 0.5
    known, found = highest_in_cells(xyz[truth]), highest_in_cells(xyz[guess])
    expected = LinearNDInterpolator(known[:, :2], known[:, 2])(places)
    inside = ~np.isnan(expected)
    if len(found) < 3:
        return np.zeros(inside.sum(), bool)
    heights = LinearNDInterpolator(found[:, :2], found[:, 2])(places)
    heights = np.where(
        np.isnan(heights), NearestNDInterpolator(found[:, :2], found[:, 2])(places), heights
    )
    return np.abs(heights - expected)[inside] <= 1


def survey_scores(files: list[Path], predicted: Path) -> np.ndarray:
    counts, whole, terrain = 0, [], []
    for path in files:
        las = laspy.read(path)
        truth, guess = (
            np.asarray(las.classification),
            np.asarray(laspy.read(predicted / path.name).classification),
        )
        if len(truth) != len(guess):
            raise SystemExit(f"{predicted / path.name}: {len(guess)} points, expected {len(truth)}")
        counts += class_counts(truth, guess)
        whole += buildings_whole(las.xyz[truth == 6, :2], guess[truth == 6] == 6)
        terrain += terrain_right(
            las.xyz - las.xyz.min(0), np.isin(truth, [2, 9]), np.isin(guess, [2, 9])
        ).tolist()
    iou = np.where(
        counts[:, :2].sum(1) >= LEAST_POINTS, counts[:, 0] / np.maximum(counts.sum(1), 1), np.nan
    )
    shares = [np.mean(answers) if len(answers) >= 5 else np.nan for answers in (whole, terrain)]
    return 100 * np.array([*iou, *shares, np.nanmean(iou[:3])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="folder of SURVEY_place.laz")
    parser.add_argument("predicted", type=Path, help="folder of classified files")
    args = parser.parse_args()
    surveys = defaultdict(list)
    for path in sorted(args.reference.glob("*.laz")):
        surveys[path.name.split("_")[0]].append(path)
    if not surveys:
        raise SystemExit(f"no LAZ files in {args.reference}")
    rows = {name: survey_scores(files, args.predicted) for name, files in surveys.items()}
    rows["mean"] = np.ma.masked_invalid(list(rows.values())).mean(axis=0).filled(np.nan)
    for name, scores in rows.items():
        print(
            f"{name:12}",
            "  ".join(
                f"{c} {s:5.1f}"
                for c, s in zip([*CLASSES, "whole", "terrain", "mIoU"], scores, strict=False)
            ),
        )


if __name__ == "__main__":
    main()
