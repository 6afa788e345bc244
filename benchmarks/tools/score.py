"""Score classified LAS/LAZ files against reference files of the same names.

Independent of pointmill's own metrics. Classes: ground (2), vegetation (3, 4, 5) and building (6).
Reference points with another code are left out; a prediction with another code is a miss. "Strict
building" also counts unclassified (1) reference points called buildings, such as cars. The last
line pools the points of all files.
"""

import argparse
from pathlib import Path

import laspy
import numpy as np

CLASSES = {"ground": [2], "vegetation": [3, 4, 5], "building": [6]}
BUILDING, UNCLASSIFIED, OTHER = 2, 3, 4


def labels(path: Path) -> np.ndarray:
    table = np.full(256, OTHER)
    table[1] = UNCLASSIFIED
    for index, codes in enumerate(CLASSES.values()):
        table[codes] = index
    return table[np.asarray(laspy.read(path).classification)]


def confusion(reference: Path, predicted: Path) -> np.ndarray:
    """Rows are reference classes, columns predicted ones."""
    truth, guess = labels(reference), labels(predicted)
    if len(truth) != len(guess):
        raise SystemExit(f"{predicted}: {len(guess)} points, expected {len(truth)}")
    size = OTHER + 1
    return np.bincount(truth * size + guess, minlength=size * size).reshape(size, size)


def iou(counts: np.ndarray) -> np.ndarray:
    """Percent per class, over the reference rows given; NaN for a class that those lack."""
    hits, present = np.diag(counts), counts.sum(1)
    union = np.maximum(present + counts.sum(0)[: len(counts)] - hits, 1)
    return np.where(present > 0, 100 * hits / union, np.nan)


def row(name: str, counts: np.ndarray) -> str:
    scores, strict = iou(counts[:UNCLASSIFIED]), iou(counts[:OTHER])[BUILDING]
    cells = "  ".join(f"{c} {s:5.1f}" for c, s in zip(CLASSES, scores, strict=False))
    return f"{name:28} {cells}  strict building {strict:5.1f}  mIoU {np.nanmean(scores):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="folder of labelled files")
    parser.add_argument("predicted", type=Path, help="folder of classified files")
    args = parser.parse_args()
    files = sorted(args.reference.glob("*.la[sz]"))
    if not files:
        raise SystemExit(f"no LAS or LAZ files in {args.reference}")
    counts = [confusion(path, args.predicted / path.name) for path in files]
    for path, each in zip(files, counts, strict=False):
        print(row(path.name, each))
    print(row("pooled", np.sum(counts, axis=0)))


if __name__ == "__main__":
    main()
