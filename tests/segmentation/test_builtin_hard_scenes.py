"""Floors for the built-in model on each kind of hard scene, which are its published scores.

Many are low, since it has yet to learn those kinds. A better model raises them.
"""

import numpy as np
import pytest

import pointmill
from benchmarks.hard_scenes import CASES, classifier, kind_scores

SLACK = 1  # for other processors, and other releases of NumPy
# The IoU of the kind's class, and the share of the terrain that is right to 1 m, in percent.
FLOORS = {
    "hedges": (61.4, 100.0),
    "crowns": (78.7, 100.0),
    "crops": (83.0, 84.4),
    "vineyards": (98.9, 100.0),
    "closed_canopy": (95.7, 100.0),
    "sheds": (95.9, 100.0),
    "green_roofs": (96.1, 100.0),
    "greenhouses": (100.0, 100.0),
    "walls": (32.6, 100.0),
    "solar_farms": (3.6, 100.0),
    "containers": (1.3, 100.0),
    "pylons": (0.0, 100.0),
    "street_wires": (44.2, 100.0),
    "railway_wires": (6.7, 100.0),
    "stockpiles": (99.2, 99.7),
    "dunes": (93.5, 97.9),
    "snow": (99.0, 99.9),
    "dams": (98.7, 100.0),
    "pits": (95.5, 97.8),
    "crags": (81.7, 84.8),
    "headlands": (77.2, 83.9),
    "lakes": (36.5, 100.0),
    "canals": (36.9, 96.4),
    "photon_noise": (81.6, 92.3),
    "low_echoes": (19.4, 83.5),
    "cloud_layer": (0.1, 97.6),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FLOORS)
def test_no_kind_gets_worse(kind):
    with pointmill.Predictor("aerial", units="m", up="z", engine="onnxruntime") as predictor:
        scores = kind_scores(classifier(predictor), kind)
    assert np.greater_equal(scores, np.subtract(FLOORS[kind], SLACK)).all(), scores


@pytest.mark.usefixtures("shared")
def test_noise_from_a_single_photon_sensor_leaves_the_ground_where_it_is(aerial):
    cloud = pointmill.read(CASES / "photon_noise.laz")
    truth, found = cloud.fields["user_data"], classifier(aerial)(cloud)
    assert np.mean(found[truth == 2] == 2) > 0.95
    assert np.mean(found[truth == 7] == 7) > 0.9
