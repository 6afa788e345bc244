import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pointmill.geometry.neighbours import nearest_points


@given(st.integers(1, 600), st.integers(1, 20), st.sampled_from([0, 1, 6]))
def test_against_brute_force(count, k, decimals):
    """With no decimals, most points are duplicates."""
    rng = np.random.default_rng(count)
    points, queries = (
        rng.normal(0, [3, 1, 0.2], (n, 3)).round(decimals).astype("f4") for n in (count, 40)
    )
    distances = np.linalg.norm(queries[:, None] - points, axis=2)
    table = nearest_points(points, queries, k)
    found = np.take_along_axis(distances, table, axis=1)
    np.testing.assert_allclose(found[:, :count], np.sort(distances)[:, :k], atol=1e-5)
    assert all(len(set(row)) == min(k, count) for row in table.tolist())
