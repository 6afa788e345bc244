import numpy as np
import pytest

from pointmill.segmentation.context_network import ODDS
from pointmill.segmentation.priors import doubt_low_buildings, level_water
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
    odds = np.full((len(ODDS), 1), context_logit)
    patch = Patch(np.zeros((1, 3)), None, np.array([[height]]), odds, None, 1)
    doubt_low_buildings(logits, patch, BUILDING, [GROUND, WATER])
    assert logits.argmax() == winner


def test_water_spreads_only_to_doubtful_terrain_that_is_near_and_level_with_it():
    is_bank, is_boat, is_dry = Y > 8, (Y < 1) & (X > 10), (Y == 5) & (X > 10)
    logits = np.tile([0.0, -1, -9, -9], (len(X), 1))
    logits[X <= 9, WATER], logits[is_boat, OTHER], logits[is_dry, WATER] = 5, 0.5, -4
    logits[is_bank, WATER] = -1
    level_water(logits, np.column_stack([X, Y, 70 + 0.3 * is_bank]), GROUND, WATER)
    is_water = (X < 20) & ~(is_bank | is_boat | is_dry)
    np.testing.assert_array_equal(logits.argmax(axis=1) == WATER, is_water)
