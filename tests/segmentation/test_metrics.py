import numpy as np
import pytest

from pointmill.config.classes import Classes
from pointmill.segmentation.metrics import Scores, count_pairs


def test_scores_worked_by_hand():
    classes = Classes.of({"ground": 2, "tree": (5, 3), "roof": 6})
    truth = np.uint8([2, 2, 2, 3, 5, 5, 1, 1])
    guess = np.uint8([2, 2, 5, 5, 3, 9, 6, 2])
    scores = Scores.of(count_pairs(truth, guess), classes, classes)
    assert scores.iou == {"ground": pytest.approx(200 / 3), "tree": 50, "roof": None}
    assert scores.miou == pytest.approx((200 / 3 + 50) / 2)
    assert scores.accuracy == pytest.approx(400 / 6)
    assert scores.to_dict()["ignored"] == {"1": [1, 0, 1, 0]}
