"""Score the ground (code 2) of classified LAS/LAZ files against reference files of the same names.

Kappa is Cohen's, in percent, for ground against everything else, as papers on the ISPRS filter test
report it. Terrain RMSE compares the two triangulated ground surfaces on a 1 m grid; it suits
forest, where producers label only some of the true ground. Files are in metres. Reference noise,
water and overlap points are left out. The last line is the mean over the files.
"""

import argparse
from pathlib import Path

import laspy
import numpy as np
from scipy.interpolate import LinearNDInterpolator, NearestNDInterpolator

GROUND, LEFT_OUT = 2, [7, 9, 12, 18]


def kappa(truth: np.ndarray, guess: np.ndarray) -> float:
    chance = truth.mean() * guess.mean() + (1 - truth.mean()) * (1 - guess.mean())
    return float(100 * (np.mean(truth == guess) - chance) / (1 - chance))


def terrain_rmse(truth: np.ndarray, guess: np.ndarray) -> float:
    """Over the reference's extent, so that leaving out hard ground does not pay."""
    if len(guess) < 3:
        return np.inf
    axes = [
        np.arange(low, high)
        for low, high in zip(truth[:, :2].min(0), truth[:, :2].max(0), strict=False)
    ]
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    expected, found = (
        LinearNDInterpolator(each[:, :2], each[:, 2])(grid) for each in (truth, guess)
    )
    found = np.where(np.isnan(found), NearestNDInterpolator(guess[:, :2], guess[:, 2])(grid), found)
    return float(np.sqrt(np.nanmean((found - expected) ** 2)))


def score(reference: Path, predicted: Path) -> tuple[float, float]:
    las, guess = laspy.read(reference), np.asarray(laspy.read(predicted).classification) == GROUND
    codes = np.asarray(las.classification)
    if len(codes) != len(guess):
        raise SystemExit(f"{predicted}: {len(guess)} points, expected {len(codes)}")
    kept = ~np.isin(codes, LEFT_OUT)
    xyz, truth, guess = (las.xyz - las.xyz.min(0))[kept], codes[kept] == GROUND, guess[kept]
    return kappa(truth, guess), terrain_rmse(xyz[truth], xyz[guess])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="folder of labelled files")
    parser.add_argument("predicted", type=Path, help="folder of classified files")
    args = parser.parse_args()
    rows = {
        path.name: score(path, args.predicted / path.name)
        for path in sorted(args.reference.glob("*.la[sz]"))
    }
    if not rows:
        raise SystemExit(f"no LAS or LAZ files in {args.reference}")
    rows["mean"] = np.mean(list(rows.values()), axis=0)
    for name, (agreement, rmse) in rows.items():
        print(f"{name:32} kappa {agreement:5.1f}  terrain RMSE {rmse:.3f}")


if __name__ == "__main__":
    main()
