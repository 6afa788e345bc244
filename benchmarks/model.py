"""The built-in model on data that never went into it, and as a start for fine-tuning."""

import argparse
import json
import shutil
from pathlib import Path

import laspy
import numpy as np

import pointmill
from benchmarks.accuracy import copy_tiles
from benchmarks.hard_scenes import print_hard_scenes
from benchmarks.measure import (
    AERIAL,
    POINTMILL,
    SHARED,
    measure,
    print_header,
    print_row,
    run_parts,
    tool,
)
from benchmarks.multiply_adds import multiply_adds
from benchmarks.stability import print_stability
from benchmarks.surveys import SURVEYS, compare_on_surveys

AHN, ISPRS = SHARED / "data/ahn", SHARED / "data/isprs"

_AHN_CLASSES = ["--class", "ground=2", "--class", "building=6", "--class", "other=1"]
_STRAYS = 200  # on each side of each tile


def classify(model: str, reference: Path, out: Path, bare: bool = False) -> Path:
    """Copies whose labels, and with `bare` all other fields, were cleared."""
    cleared = copy_tiles(reference, out / "cleared", None, clear=True)
    for path in cleared.iterdir() if bare else ():
        las = laspy.read(path)
        for name in ("intensity", "return_number", "number_of_returns"):
            las[name][:] = 0
        las.write(path)
    measure(POINTMILL, "predict", model, cleared, "--out", out / "classified")
    return out / "classified"


def validation(model: str, out: Path) -> None:
    compare_on_surveys(model, SURVEYS / "val", out / "surveys-val")


def test(model: str, out: Path) -> None:
    compare_on_surveys(model, SURVEYS / "test", out / "surveys-test")


def hard(model: str, out: Path) -> None:
    print_hard_scenes(model)


def classes(model: str, out: Path) -> None:
    thinned = copy_tiles(AERIAL / "test", out / "thinned-reference", 2, clear=False)
    for name, reference, bare in [
        ("test", AERIAL / "test", False),
        ("val", AERIAL / "val", False),
        ("thinned", thinned, False),
        ("coordinates", AERIAL / "test", True),
        ("ahn", AHN / "test", False),
    ]:
        classified = classify(model, reference, out / name, bare)
        print(f"\n{name}\n{tool('score.py', reference, classified)}")
        if name in ("test", "val"):
            print(tool("score_ground.py", reference, classified))
    own = json.loads(measure(POINTMILL, "evaluate", model, AERIAL / "test", "--json").stdout)
    print("`evaluate`:", *(file["terrain"] for file in own["files"].values()), own["terrain"])


def ground(model: str, out: Path) -> None:
    print(f"\nisprs\n{tool('score_ground.py', ISPRS, classify(model, ISPRS, out / 'isprs'))}")


def noise(model: str, out: Path) -> None:
    """Strays lie 5 to 100 m under a ground point, or 20 to 300 m over the highest within 10 m."""
    rng = np.random.default_rng(0)
    predictor = pointmill.Predictor(model, keep=())
    print_header("Tile", "Low found", "High found", "Called ground", "Real points called noise")
    for path in sorted((AERIAL / "test").glob("*.laz")):
        cloud = pointmill.read(path)
        low = cloud[rng.choice(np.flatnonzero(cloud.fields["classification"] == 2), _STRAYS)]
        high = cloud[rng.choice(len(cloud), _STRAYS)]
        low.xyz[:, 2] -= 5 * 20 ** rng.random(_STRAYS)
        for point in high.xyz:
            near = np.abs(cloud.xyz[:, :2] - point[:2]).max(axis=1) < 10
            point[2] = cloud.xyz[near, 2].max() + 20 * 15 ** rng.random()
        parts, names = (cloud, low, high), set(cloud.fields) - {"classification"}
        fields = {name: np.concatenate([part.fields[name] for part in parts]) for name in names}
        noisy = pointmill.PointCloud(np.vstack([part.xyz for part in parts]), fields)
        real, below, above = np.split(next(predictor(noisy)).labels, [len(cloud), -_STRAYS])
        found = (f"{np.mean(codes == code):.1%}" for codes, code in ((below, 7), (above, 18)))
        print_row(
            path.stem, *found, (below == 2).sum() + (above == 2).sum(), np.isin(real, [7, 18]).sum()
        )


def towns(model: str, out: Path) -> None:
    """Terrain among canals and tall roofs. These tiles are among the training data."""
    (reference := out / "towns/reference").mkdir(parents=True)
    for path in AHN.glob("train/amsterdam_25gn1_*"):
        shutil.copyfile(path, reference / path.name)
    print(
        f"\ntowns\n{tool('score_ground.py', reference, classify(model, reference, out / 'towns'))}"
    )


def cost(model: str, out: Path) -> None:
    print_header("Tile", "Multiply-adds for each point")
    for path in [*sorted((AERIAL / "test").glob("*.laz")), SURVEYS / "train/espoo_otaniemi.laz"]:
        print_row(path.stem, f"{multiply_adds(Path(model), path):,.0f}")


def stability(model: str, out: Path) -> None:
    cleared = copy_tiles(AERIAL / "test", out / "stability/cleared", None, clear=True)
    print_stability(Path(model), sorted(cleared.iterdir()))


def tuning(model: str, out: Path) -> None:
    print_header("Run on AHN", "Ground", "Building", "Other", "mIoU")
    for name, options in {
        "fine-tuned": ["--init", model, "--time", "1m"],
        "from-scratch": ["--time", "5m"],
    }.items():
        run = out / name
        arguments = [AHN, *_AHN_CLASSES, *options, "--out", run]
        measure(POINTMILL, "train", *arguments, POINTMILL_CACHE=run / "cache")
        shutil.rmtree(run / "cache")
        classified = classify(str(run), AHN / "test", run)
        scores = measure(POINTMILL, "evaluate", classified, AHN / "test", *_AHN_CLASSES, "--json")
        own = json.loads(scores.stdout)
        print_row(name, *(f"{value:.1f}" for value in (*own["iou"].values(), own["miou"])))
        print(tool("score.py", AHN / "test", classified).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="aerial")
    run_parts(
        parser,
        [validation, test, hard, classes, ground, towns, noise, cost, stability, tuning],
        "runs/model",
    )


if __name__ == "__main__":
    main()
