import numpy as np

from pointmill.visualization.top_view import top_view


def test_north_is_up_and_the_highest_point_shows():
    xy = np.random.default_rng(0).uniform(0, 50, (40_000, 2))
    roof = (xy[:, 1] > 25) & (np.arange(len(xy)) % 4 > 0)
    image = top_view(np.column_stack([xy, 5 * roof]), np.where(roof, 6, 2), {}, width=200)
    north, south = (np.median(np.asarray(image)[rows], axis=(0, 1)) for rows in np.s_[:90, 110:200])
    assert north[0] > 2 * north[1]  # orange
    assert south[0] < 1.2 * south[1]  # sand
