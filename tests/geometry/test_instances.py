import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from pointmill.geometry.instances import CONNECTED, Peaks, find_objects


@given(st.integers(0, 1000), st.sampled_from([0.1, 0.4, 0.9]))
def test_connected_objects_are_those_of_scipy_and_go_by_their_highest_cell(seed, fill):
    rng = np.random.default_rng(seed)
    heights = np.where(rng.random((23, 31)) < fill, rng.integers(0, 4, (23, 31)), np.nan)
    peaks, (labels, count) = (
        find_objects(heights, 1, CONNECTED),
        ndimage.label(heights >= 0, np.ones((3, 3))),
    )
    assert (peaks[labels == 0] == -1).all()
    for own in (labels == number for number in range(1, count + 1)):
        [peak] = set(peaks[own])
        assert own.flat[peak]
        assert heights.flat[peak] == heights[own].max()


def test_a_peak_must_be_high_enough_and_far_enough_to_stand_alone():
    ridge = np.array([[9, 5, 4, 6, 3.0]])
    assert find_objects(ridge, 1, Peaks(1.5, 2, 0)).tolist() == [[0, 0, 3, 3, 3]]
    for rule in (Peaks(2.5, 2, 0), Peaks(1.5, 4, 0), Peaks(1.5, 2, 0.2)):
        assert not find_objects(ridge, 1, rule).any()
