import numpy as np
import pytest

from pointmill.segmentation.one_surface import make_one_surface
from pointmill.segmentation.tiling import Patch

X, Y = np.mgrid[:20:0.25, :10:0.25].reshape(2, -1)
MIDDLE = (abs(X - 10) < 3) & (abs(Y - 5) < 3)


def called_ground(z, lead, context_logit):
    """Of points that all lean to ground, with these logits in the middle and 9 around it."""
    logits = np.column_stack([np.where(MIDDLE, lead, 9.0), 0 * z])
    odds = np.tile(np.where(MIDDLE, context_logit, 9), (4, 1))
    make_one_surface(
        logits, Patch(np.column_stack([X, Y, z]), None, z[None], odds, None, len(z)), [0]
    )
    return logits.argmax(axis=1) == 0


@pytest.mark.parametrize(("lead", "context_logit"), [(1, 9), (9, -1)])
def test_raised_ground_that_either_network_doubts_is_taken_out(lead, context_logit):
    np.testing.assert_array_equal(called_ground(3.0 * MIDDLE, lead, context_logit), ~MIDDLE)


@pytest.mark.parametrize(("z", "lead"), [(0.8 * X, 1), (-3.0 * MIDDLE, 1), (3.0 * MIDDLE, 9)])
def test_a_slope_and_a_hollow_stay_and_so_does_a_terrace_that_is_beyond_doubt(z, lead):
    assert called_ground(z, lead, 9).all()
