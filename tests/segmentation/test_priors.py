import numpy as np
import pytest

import pointmill
from pointmill import PointmillError
from pointmill.segmentation.context_network import ODDS
from pointmill.segmentation.priors import (
    doubt_high_wires,
    doubt_low_buildings,
    doubt_unstrung_pylons,
    favour_garages,
    level_water,
)
from pointmill.segmentation.tiling import Patch

GROUND, WATER, BUILDING, OTHER = range(4)
X, Y = np.mgrid[:80:0.5, :10:0.5].reshape(2, -1)


@pytest.mark.parametrize(
    ("height", "context_logit", "lead", "runner_up", "winner"),
    [
        (1.5, -5, 1, OTHER, OTHER),
        (3.0, -5, 1, OTHER, BUILDING),
        (1.5, 2, 1, OTHER, BUILDING),
        (1.5, -5, 4, OTHER, BUILDING),
        (1.5, -5, 1, GROUND, BUILDING),
    ],
    ids=["woodpile", "shed", "foot of a wall", "beyond doubt", "roof taken for terrain"],
)
def test_only_a_low_and_lone_building_is_doubted(height, context_logit, lead, runner_up, winner):
    logits = np.full((1, 4), -9.0)
    logits[0, [BUILDING, runner_up]] = lead, 0
    doubt_low_buildings(logits, lone_point(height, context_logit), BUILDING, [GROUND, WATER])
    assert logits.argmax() == winner


def test_water_spreads_only_to_doubtful_terrain_that_is_near_and_level_with_it():
    is_bank, is_boat, is_dry = Y > 8, (Y < 1) & (X > 10), (Y == 5) & (X > 10)
    logits = np.tile([0.0, -1, -9, -9], (len(X), 1))
    logits[X <= 9, WATER], logits[is_boat, OTHER], logits[is_dry, WATER] = 5, 0.5, -4
    logits[is_bank, WATER] = -1
    level_water(logits, np.column_stack([X, Y, 70 + 0.3 * is_bank]), GROUND, WATER)
    is_water = (X < 20) & ~(is_bank | is_boat | is_dry)
    np.testing.assert_array_equal(logits.argmax(axis=1) == WATER, is_water)


def lone_point(height, context_logit):
    odds = np.full((len(ODDS), 1), context_logit)
    return Patch(np.zeros((1, 3)), None, np.array([[height]]), odds, None, 1)


@pytest.mark.parametrize(
    ("height", "context_logit", "lead", "winner"),
    [(2.5, -3, 2, BUILDING), (1.5, -3, 2, OTHER), (2.5, -7, 2, OTHER), (2.5, -3, 4, OTHER)],
    ids=["garage", "car", "van in the open", "container"],
)
def test_a_doubtful_box_as_high_as_a_door_is_a_garage(height, context_logit, lead, winner):
    logits = np.array([[-9.0, -9, 0, lead]])
    favour_garages(logits, lone_point(height, context_logit), BUILDING, OTHER)
    assert logits.argmax() == winner


@pytest.mark.parametrize(("height", "lead", "stays"), [(40, 1, 1), (150, 2, 0), (300, 8, 1)])
def test_a_wire_far_above_the_land_must_be_beyond_doubt(height, lead, stays):
    doubt_high_wires(logits := np.array([[0.0, lead]]), lone_point(height, -9), 1)
    assert logits.argmax() == stays


def test_only_a_pylon_with_wires_near_it_stays():
    wire, pylon = 2, 3
    logits = np.tile([0.0, -9, -9, -9], (len(X), 1))
    logits[(X < 10) & (Y == 1), wire], logits[np.isin(X, [12, 70]), pylon] = 5, 5
    doubt_unstrung_pylons(logits, np.column_stack([X, Y, 0 * X]), pylon, wire)
    np.testing.assert_array_equal(logits.argmax(axis=1) == pylon, X == 12)


def test_priors_without_a_context_network_are_refused(small_survey, tmp_path):
    with pytest.raises(PointmillError, match=r"needs data\.context_network"):
        pointmill.train(small_survey, out=tmp_path, steps=1, settings={"data.priors": True})
