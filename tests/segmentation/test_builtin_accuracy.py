"""Floors for the built-in model, by survey and by class, on real data that it never trained on.

Each is the best score that a built-in model has had. None is ever lowered to let a worse one pass.
"""

import laspy
import numpy as np
import pytest

from benchmarks.tools import score_surveys as scorer

SLACK = 0.3  # for other processors, on which a few points get another class
# IoU in percent, the share of whole buildings, and that of the area where the terrain is right.
FLOORS = {
    "val/andrews": {"ground": 84.5, "terrain": 98.3},
    "val/auckland": {"ground": 98.2, "vegetation": 96.7, "building": 96.0, "bridge": 85.9}
    | {"whole": 78.1, "terrain": 95.1},
    "val/bogor": {"ground": 78.1, "terrain": 84.4},
    "val/corridors": {"ground": 100, "wire": 100, "terrain": 100},
    "val/jujuy": {"vegetation": 99.2, "building": 83.1},
    "val/lyttelton": {"ground": 90.2, "water": 94.0, "terrain": 97.5},
    "val/neuchatel": {"ground": 99.9, "vegetation": 99.8, "building": 91.5, "terrain": 99.6},
    "val/saopaulo": {"ground": 98.4, "vegetation": 95.0, "building": 99.0}
    | {"whole": 92.9, "terrain": 97.5},
    "test/colorado": {"ground": 98.1, "vegetation": 99.1, "water": 93.2, "terrain": 100},
    "test/costarica": {"ground": 88.8, "vegetation": 97.3, "building": 87.8, "water": 76.3}
    | {"whole": 84.9, "terrain": 96.8},
    "test/hawaii": {"ground": 98.4, "vegetation": 99.7, "terrain": 100},
    "test/lososos": {"ground": 97.3, "terrain": 99.4},
    "test/seville": {"ground": 95.8, "vegetation": 74.6, "building": 90.2}
    | {"whole": 86.7, "terrain": 98.1},
    "test/wedel": {"ground": 99.8, "building": 99.3, "terrain": 100},
}
FRENCH_FLOORS = {
    "0563_6449_village": {"ground": 98.0, "vegetation": 90.8, "building": 85.0},
    "0737_6385_forest": {"ground": 90.6, "vegetation": 97.8},
}


def cleared(paths, folder):
    folder.mkdir()
    for path in paths:
        las = laspy.read(path)
        las.classification[:] = 1
        las.write(folder / path.name)
    return folder


def shortfalls(scores, floors):
    return {name: scores[name] for name in floors if not scores[name] >= floors[name] - SLACK}


@pytest.mark.parametrize("tile", FRENCH_FLOORS)
def test_no_class_gets_worse_in_france(aerial, shared, tmp_path, tile):
    reference = shared / f"data/aerial/test/{tile}.laz"
    found = next(aerial(cleared([reference], tmp_path / "in"))).labels
    truth = np.array(laspy.read(reference).classification)
    scored = np.isin(truth, range(2, 7))
    counts = scorer.class_counts(truth[scored], found[scored])
    iou = dict(zip(scorer.CLASSES, 100 * counts[:, 0] / counts.sum(axis=1).clip(1), strict=True))
    assert shortfalls(iou, FRENCH_FLOORS[tile]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("survey", FLOORS)
def test_no_class_gets_worse_in_any_survey(aerial, shared, tmp_path, survey):
    tiles = sorted((shared / "data/surveys").glob(f"{survey}_*.laz"))
    assert not aerial.predict_files(cleared(tiles, tmp_path / "in"), tmp_path / "out").failed
    scores = scorer.survey_scores(tiles, tmp_path / "out")
    named = dict(zip([*scorer.CLASSES, "whole", "terrain", "miou"], scores, strict=True))
    assert shortfalls(named, FLOORS[survey]) == {}


def test_every_survey_has_floors(shared):
    tiles = [t for split in ("val", "test") for t in shared.glob(f"data/surveys/{split}/*.laz")]
    assert {f"{tile.parent.name}/{tile.name.split('_')[0]}" for tile in tiles} == FLOORS.keys()
