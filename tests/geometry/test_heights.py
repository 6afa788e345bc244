import numpy as np
import pytest

from pointmill.geometry import heights


def local_heights(xyz, cells):
    return heights.local_heights(xyz, cells, xyz[:, 2] < -100)


def slope_with_bushes(gradient, count=4000):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-8, 8, (2, count))
    height = rng.uniform(0.5, 6, count) * (rng.random(count) < 0.5)
    return np.float32([x, y, gradient * x + height]).T.copy(), height


def test_heights_match_weighted_least_squares():
    xyz, _ = slope_with_bushes(0.3, count=300)
    size, points = 2.0, xyz.astype(float)
    cells = np.floor(points[:, :2] / size)
    lowest = [
        min(np.flatnonzero((cells == cell).all(axis=1)), key=lambda i: points[i, 2])
        for cell in np.unique(cells, axis=0)
    ]
    height, gradient, depth = local_heights(xyz, (size,))
    for i, point in enumerate(points):
        near = points[[j for j in lowest if np.abs(cells[j] - cells[i]).max() <= 1]]
        design = np.column_stack([np.ones(len(near)), near[:, :2] - point[:2]])
        above = near[:, 2] - near[:, 2].min()
        for _ in range(3):
            weighted = design.T / (1 + (above.clip(min=0) / (size / 4)) ** 2) ** 2
            damping = np.diag([0, 1, 1]) * 0.01 * size**2
            plane = np.linalg.solve(weighted @ design + damping, weighted @ near[:, 2])
            above = near[:, 2] - design @ plane
        top = points[(cells == cells[i]).all(axis=1), 2].max()
        expected = [point[2] - plane[0], np.hypot(*plane[1:]), top - point[2]]
        np.testing.assert_allclose([height[i], gradient[i], depth[i]], expected, atol=1e-3)


@pytest.mark.parametrize("gradient", [0, 0.3, 0.9])
def test_heights_follow_a_slope_under_vegetation(gradient):
    xyz, truth = slope_with_bushes(gradient)
    found = local_heights(xyz, (2.5, 1.25, 0.625))
    assert np.percentile(np.abs(found[2] - truth), 90) < 0.1
    assert np.median(found[3]) == pytest.approx(gradient, abs=0.05)


def test_sunken_points_move_no_plane():
    xyz, _ = slope_with_bushes(0.3)
    found = local_heights(np.vstack([xyz, np.float32([[1, 1, -200], [40, 0, -200]])]), (2.0, 1.0))
    np.testing.assert_array_equal(found[:, :-2], local_heights(xyz, (2.0, 1.0)))
    assert np.isfinite(found).all()


def test_order_does_not_matter_even_where_heights_tie():
    xyz, _ = slope_with_bushes(0.1)
    xyz[:, 2] = xyz[:, 2].round(1)
    order = np.random.default_rng(1).permutation(len(xyz))
    np.testing.assert_array_equal(
        local_heights(xyz[order], (2.0, 1.0)), local_heights(xyz, (2.0, 1.0))[:, order]
    )
