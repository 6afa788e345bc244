"""A model on whole surveys, beside PDAL's SMRF filter, with pictures of the worst tiles."""

import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import groupby, repeat
from multiprocessing import get_context
from pathlib import Path

import laspy
import numpy as np
from matplotlib.colors import LightSource
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.accuracy import copy_tiles
from benchmarks.measure import POINTMILL, SHARED, measure, print_header, print_row
from benchmarks.tools import score_patches
from benchmarks.tools import score_surveys as scorer
from benchmarks.whole_surveys import RAISED, with_pylons
from pointmill.config.classes import PYLON
from pointmill.geometry.tin import Tin

SURVEYS = SHARED / "data/surveys"

_TERRAIN, _SURE, _PICTURED = [2, 9], 0.9, 8
# SMRF refuses a file in which only some points have no return numbers.
_ONE_RETURN = [f"{name}=1 WHERE NumberOfReturns==0" for name in ("ReturnNumber", "NumberOfReturns")]
_RARE = ("water", "bridge", "wire", "pylon")
_COLOURS = {
    "ground": "#c8b48c",
    "vegetation": "#3c9646",
    "building": "#d2463c",
    "water": "#2864dc",
    "bridge": "#9632c8",
    "wire": "#ffdc00",
    "pylon": "#00c8dc",
    "other": "#303030",
}


def compare_on_surveys(model: str, reference: Path, out: Path) -> None:
    """Print the table by survey, and draw the worst tiles into `out / "pictures"`."""
    cleared = copy_tiles(reference, out / "cleared", None, clear=True)
    measure(POINTMILL, "predict", model, cleared, "--confidence", "--out", out / "classified")
    print_surveys(reference, out / "classified", smrf(cleared, out / "smrf"), out / "pictures")


def smrf(cleared: Path, out: Path) -> Path | None:
    """Run PDAL's SMRF at its defaults. None if `pdal` is not on the PATH."""
    if not shutil.which("pdal"):
        print("PDAL is not on the PATH, so SMRF is left out.")
        return None
    out.mkdir()

    def run(path: Path) -> None:
        stages = "assign", "smrf", *(f"--filters.assign.value={rule}" for rule in _ONE_RETURN)
        measure("pdal", "translate", path, out / path.name, *stages, "--writers.las.forward=all")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, cleared.iterdir()))
    return out


def print_surveys(reference: Path, classified: Path, peer: Path | None, pictures: Path) -> None:
    paths = sorted(reference.glob("*.laz"))
    surveys = {name: list(own) for name, own in groupby(paths, lambda p: p.name.split("_")[0])}
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        rows = list(pool.map(scorer.survey_scores, surveys.values(), repeat(classified)))
        if peer:
            theirs = pool.map(scorer.survey_scores, surveys.values(), repeat(peer))
            rows = [np.append(row, other[-2]) for row, other in zip(rows, theirs, strict=True)]
        tallies = dict(zip(paths, pool.map(_tally, paths, repeat(classified)), strict=True))
        worst = sorted(paths, key=lambda path: -tallies[path][2])[:_PICTURED]
        patches = pool.map(score_patches.tile_counts, paths, repeat(classified))
        counts = dict(zip(paths, patches, strict=True))
        pictures.mkdir(exist_ok=True)
        list(pool.map(draw, worst, repeat(classified), repeat(peer), repeat(pictures)))

    sure = (np.sum([tallies[path][1] for path in own], axis=0) for own in surveys.values())
    rows = [[*row, 100 * a / b, 100 * b / c] for row, (a, b, c) in zip(rows, sure, strict=True)]
    rows.append(np.ma.masked_invalid(rows).mean(axis=0).filled(np.nan))
    titles = [*map(str.title, scorer.CLASSES), "Whole", "Terrain", "mIoU"]
    print_header("Survey", *titles, *["SMRF's terrain"] * bool(peer), "Sure and right", "Sure")
    for name, row in zip([*surveys, "mean"], rows, strict=True):
        print_row(name, *("" if np.isnan(value) else f"{value:.1f}" for value in row))
    print_header("Patches to correct", *map(str.title, score_patches.KINDS), "All")
    for name, own in (surveys | {"all": paths}).items():
        kinds = [sum(counts[path][kind] for path in own) for kind in score_patches.KINDS]
        print_row(name, *kinds, sum(kinds))
    rare = dict(zip(scorer.CLASSES, sum(own[0] for own in tallies.values()), strict=True))
    print_header("Class", "Precision", "Recall")
    rare["pylon"] = sum(
        (pylon_counts(p, classified) for p in surveys.get("corridors", ())), np.zeros(3)
    )
    for name in _RARE:
        hits, misses, false = rare[name]
        print_row(name, *(f"{100 * hits / max(hits + wrong, 1):.1f}" for wrong in (false, misses)))


def pylon_counts(path: Path, classified: Path) -> np.ndarray:
    """Hits, misses and false finds in a corridor. A rule stands in for labels of pylons."""
    las = laspy.read(path)
    truth = with_pylons(las.xyz, np.array(las.classification))
    is_true, found = truth == PYLON, laspy.read(classified / path.name).classification == PYLON
    return np.sum([is_true & found, is_true & ~found, found & ~is_true & (truth != RAISED)], axis=1)


def is_right(truth: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Whether each point has a class that its reference code allows."""
    named = np.concatenate(list(scorer.CLASSES.values()))
    right = ~np.isin(guess, named) & ~np.isin(truth, named)
    for name, codes in scorer.CLASSES.items():
        possible = [*codes, *(code for code, names in scorer.MAY_BE.items() if name in names)]
        right |= np.isin(guess, codes) & np.isin(truth, possible)
    return right


def _tally(path: Path, classified: Path) -> tuple[np.ndarray, list[int], float]:
    """The class counts; the sure points that are right, the sure and all; and the error rate."""
    truth, las = np.asarray(laspy.read(path).classification), laspy.read(classified / path.name)
    guess, known = np.asarray(las.classification), truth != 0
    right, sure = is_right(truth, guess)[known], np.asarray(las.class_confidence)[known] >= _SURE
    return (
        scorer.class_counts(truth, guess),
        [(right & sure).sum(), sure.sum(), known.sum()],
        1 - right.mean(),
    )


def draw(path: Path, classified: Path, peer: Path | None, out: Path) -> None:
    """Draw the classes and the wrong points of a tile, above hillshades of its terrains."""
    las = laspy.read(path)
    xyz, truth = las.xyz - las.xyz.min(axis=0), np.asarray(las.classification)
    codes = {"reference": truth}
    for name, folder in {"pointmill": classified, "SMRF": peer}.items():
        if folder:
            codes[name] = np.asarray(laspy.read(folder / path.name).classification)
    pixel = max(xyz[:, :2].max() / 400, 1.5 * np.sqrt(xyz[:, :2].max(axis=0).prod() / len(xyz)))
    shape = (xyz[:, :2].max(axis=0) / pixel).astype(int) + 1
    places = (np.argwhere(np.ones(shape)) + 0.5) * pixel

    def from_above(own: np.ndarray, shown: np.ndarray) -> np.ndarray:
        colours = np.tile(_rgb(_COLOURS["other"]), (256, 1))
        colours[100:] = 170  # codes that stand for several classes
        for name, members in (scorer.CLASSES | {"pylon": [PYLON]}).items():
            colours[members] = _rgb(_COLOURS[name])
        order = np.flatnonzero(shown)[np.argsort(xyz[shown, 2])]
        image = np.full((*shape, 3), 255, np.uint8)
        image[*(xyz[order, :2] / pixel).astype(int).T] = colours[own[order]]
        return image

    ours = codes["pointmill"]
    panels = {
        "Reference": from_above(truth, truth != 0),
        "pointmill": from_above(ours, np.ones(len(xyz), bool)),
        "Wrong points, as pointmill has them": from_above(ours, ~is_right(truth, ours)),
    }
    for name, own in codes.items():
        if (ground := np.isin(own, _TERRAIN)).sum() > 2:
            heights = Tin(xyz[ground]).heights(places)[0].reshape(shape)
            panels[f"Terrain: {name}"] = LightSource().hillshade(heights, dx=pixel, dy=pixel)
    figure = Figure((15, 10.5), layout="constrained")
    figure.suptitle(f"{path.stem}, {xyz[:, 0].max():.0f} m wide")
    for number, (title, image) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(2, 3, number, title=title, xticks=[], yticks=[])
        axes.imshow(image.swapaxes(0, 1), "gray", origin="lower", interpolation="nearest")
    legend = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend))
    figure.savefig(out / f"{path.stem}.png", dpi=90)


def _rgb(colour: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(colour[1:]), np.uint8)
