import numpy as np
import pytest
from scipy.interpolate import LinearNDInterpolator

from pointmill.geometry.tin import Tin


def test_heights_are_those_of_qhulls_triangles():
    rng = np.random.default_rng(0)
    xyz, places = (
        rng.integers(0, 102_400, (5000, 3)) / 1024,
        rng.integers(-9, 109, (3000, 2)) + 0.25,
    )
    xyz = xyz[np.hypot(xyz[:, 0] - 50, xyz[:, 1] - 50) > 20]
    z, inside = Tin(np.add(xyz, [6e5, 7e6, 0])).heights(np.add(places, [6e5, 7e6]))
    expected = LinearNDInterpolator(xyz[:, :2], xyz[:, 2])(places)
    np.testing.assert_array_equal(inside, np.isfinite(expected))
    np.testing.assert_allclose(z[inside], expected[inside], atol=1e-6)
    assert np.isfinite(z).all()


@pytest.mark.parametrize("shape", [(30, 30), (30, 1), (1, 1)])
def test_grids_lines_and_repeated_points(shape):
    xy = np.tile(np.argwhere(np.ones(shape)), (2, 1))
    z, inside = Tin(np.column_stack([xy, xy @ [2.0, 3.0]])).heights(xy.astype(float))
    np.testing.assert_allclose(z, xy @ [2, 3], atol=1e-9)
    assert inside.all()
