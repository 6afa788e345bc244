from itertools import combinations

import numpy as np
import pytest
from skimage.color import deltaE_ciede2000, rgb2lab

from pointmill.config.classes import Classes
from pointmill.visualization.colours import PAPER, RIGHT, UNSCORED, WRONG, class_for_each, palette

# Machado, Oliveira and Fernandes (2009), at full severity, for linear RGB.
SIGHTS = {
    "normal": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def least_difference(colours, sight):
    linear = (np.array(colours) / 255) ** 2.2 @ np.transpose(SIGHTS[sight])
    seen = rgb2lab(linear.clip(0, 1) ** (1 / 2.2))
    return min(deltaE_ciede2000(*pair) for pair in combinations(seen, 2))


@pytest.mark.parametrize("sight", SIGHTS)
def test_the_colour_blind_can_tell_the_classes_apart(sight):
    assert least_difference(palette(class_for_each([1, 2, 5, 6], {})), sight) > 12
    assert least_difference(palette(class_for_each(range(20), {})), sight) > 7
    assert least_difference([RIGHT, WRONG, UNSCORED], sight) > 7
    assert least_difference([RIGHT, WRONG, PAPER], sight) > 10


def test_a_name_that_surveyors_know_counts_for_more_than_a_code():
    ground, building = palette(class_for_each([2, 6], {}))
    own = palette(Classes.of({"Ground": 0, "car": 2, "Buildings": 1}))
    assert (own[0], own[2]) == (ground, building)
    assert own[1] not in (ground, building)


def test_codes_of_another_scheme_get_no_names_or_colours_from_las():
    usual = set(palette(class_for_each([2, 6, 7, 9], {})))
    assert class_for_each([2, 6, 7], {7: "table"}).names == ("table", "class_2", "class_6")
    for classes in (
        class_for_each([2, 6, 7], {7: "table"}),
        class_for_each([2, 6], {}, las=False),
        class_for_each([9], {}, las=False),
    ):
        assert not usual & set(palette(classes))
