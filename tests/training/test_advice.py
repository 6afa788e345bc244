from types import SimpleNamespace

import pytest

from pointmill.training.advice import readiness

FLAT, RISING = ({"val/miou": [(500, 60), (900, last)]} for last in (60.2, 68))


@pytest.mark.parametrize(
    ("roof", "history", "note", "unfinished", "expected"),
    [
        (91, FLAT, "", "", "is ready to try: its weakest class, roof, has an IoU of 91"),
        (40, RISING, "", "", "not ready: roof has an IoU of 40, under 70. Its scores were still"),
        (40, {"val/miou": [(10, 60), (20, 55)]}, "", "", "It has had few steps"),
        (40, FLAT, "", "", "label more of roof"),
        (91, FLAT, "A class is absent.", "", "It is not known whether"),
        (91, FLAT, "", "it was stopped", "since it was stopped. To go on, run: RESUME"),
    ],
)
def test_a_report_says_whether_the_model_is_ready(roof, history, note, unfinished, expected):
    validation = SimpleNamespace(scalars={"miou": 1, "iou/ground": 97, "iou/roof": roof}, note=note)
    assert expected in readiness(validation, history, unfinished, "RESUME")
