from itertools import combinations

import numpy as np

from pointmill.geometry.rectangles import touching_pairs


def pairs_of(boxes):
    return sorted(tuple(sorted((i, j))) for i, others in touching_pairs(boxes) for j in others)


def test_pairs_are_those_of_brute_force():
    rng = np.random.default_rng(0)
    low, sides = rng.uniform(-500, 500, (200, 2)), 10 ** rng.uniform(0, 3, (200, 2))
    boxes = np.stack([low, low + sides], axis=1)
    expected = [
        (i, j)
        for i, j in combinations(range(200), 2)
        if (boxes[i, 0] < boxes[j, 1]).all() and (boxes[j, 0] < boxes[i, 1]).all()
    ]
    assert pairs_of(boxes) == expected


def test_a_pile_is_passed_over():
    assert pairs_of(np.tile([[0.0, 0], [50, 50]], (1000, 1, 1))) == []
