import numpy as np
import pytest

from pointmill.config.classes import Classes
from pointmill.segmentation.context_network import ODDS
from pointmill.segmentation.one_surface import make_one_surface
from pointmill.segmentation.tiling import Patch

X, Y = np.mgrid[:20:0.25, :10:0.25].reshape(2, -1)
MIDDLE = (abs(X - 10) < 3) & (abs(Y - 5) < 3)
CLASSES = Classes.of({"ground": [2], "vegetation": [5], "building": [6]})


def called_ground(z, lead, context_logit, rival=2, middle=MIDDLE):
    """Of points that all lean to ground, with these logits in the middle and 9 around it."""
    logits = np.tile([0.0, -9, -9], (len(z), 1))
    logits[:, 0], logits[:, rival] = np.where(middle, lead, 9.0), 0
    odds = np.full((len(ODDS), len(z)), -9)
    odds[ODDS.index("terrain")] = np.where(middle, context_logit, 9)
    patch = Patch(np.column_stack([X, Y, z]), None, z[None], odds, None, len(z))
    make_one_surface(logits, patch, CLASSES, 0.625)
    return logits.argmax(axis=1) == 0


@pytest.mark.parametrize(("lead", "context_logit"), [(1, 9), (9, -1)])
def test_raised_ground_that_either_network_doubts_is_taken_out(lead, context_logit):
    np.testing.assert_array_equal(called_ground(3.0 * MIDDLE, lead, context_logit), ~MIDDLE)


@pytest.mark.parametrize(("z", "lead"), [(0.8 * X, 1), (-3.0 * MIDDLE, 1), (3.0 * MIDDLE, 9)])
def test_a_slope_and_a_hollow_stay_and_so_does_a_terrace_that_is_beyond_doubt(z, lead):
    assert called_ground(z, lead, 9).all()


@pytest.mark.parametrize(("rival", "stays"), [(1, True), (2, False)], ids=["crag", "roof"])
def test_far_from_sure_ground_only_what_may_be_built_is_taken_out(rival, stays):
    ground = called_ground(8.0 * (X > 5), 1, 9, rival, middle=X > 5)
    assert not ground[(X > 5.5) & (X < 7)].any()
    assert (ground[X > 12] == stays).all()


@pytest.mark.parametrize(("depth", "stays"), [(0.5, False), (15, True)], ids=["crop", "wood"])
def test_specks_of_raised_ground_stay_only_under_something_tall(depth, stays):
    is_speck = (X > 12) & (X % 2 == 0) & (Y % 2 == 0)
    z = (X > 5) * (2 + depth * ~is_speck)
    ground = called_ground(z, np.where(is_speck, 1, -5), 9, rival=1, middle=X > 5)
    assert (ground[is_speck] == stays).all()
