import numpy as np
import pytest

from pointmill.geometry.inpainting import inpaint


@pytest.mark.parametrize("gap", [3, 20, 100])
def test_a_plane_is_carried_across_a_gap(gap):
    x, y = np.mgrid[:131, :150]
    plane, hole = 1000 + 0.2 * x - 0.1 * y, (abs(x - 65) < gap / 2) & (abs(y - 70) < gap / 2)
    surface = inpaint(np.where(hole, np.inf, plane), ~hole * 1.0)
    np.testing.assert_allclose(surface[~hole], plane[~hole])
    assert np.abs(surface - plane).max() < 0.1 + 0.02 * gap


def test_a_doubtful_value_pulls_the_surface_only_part_of_the_way():
    values, weights = np.zeros((9, 9)), np.ones((9, 9))
    values[4, 4], weights[4, 4] = 10, 0.25
    assert inpaint(values, weights)[4, 4] == pytest.approx(2.5)
