import numpy as np
import pytest

from pointmill.boxes import rotate_z
from pointmill.detection.config import BoxAugmentation
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.detection.scans import scan_of
from pointmill.detection.train.augment import LabelledScan, vary_objects, vary_scene
from pointmill.geometry.overlap import bev_iou


@pytest.fixture(scope="module")
def scene():
    cloud, boxes = simulate_drive(0)
    return LabelledScan(scan_of(cloud), boxes.values, np.zeros(len(boxes), int))


def within_boxes(scene, owners):
    """Where each owned point lies along and up its box, in shares of the box's size."""
    boxes = scene.values[owners[owners >= 0]]
    local = rotate_z(scene.scan[owners >= 0, :3] - boxes[:, :3], -boxes[:, 6])
    return (local / boxes[:, 3:6])[:, [0, 2]]


@pytest.mark.parametrize("seed", range(6))
def test_points_keep_their_place_in_their_box(scene, seed):
    settings = BoxAugmentation(thinning=1, reverse=True, mirror=True, turn=3)
    rng, owners = np.random.default_rng(seed), scene.owners
    objects = vary_objects(scene, settings, rng)
    assert not (bev_iou(objects.values, objects.values) > np.eye(len(scene.values))).any()
    np.testing.assert_array_equal(objects.scan[owners < 0], scene.scan[owners < 0])
    whole, spot = vary_scene(scene, scene.values[0, :2], settings, rng)
    np.testing.assert_allclose(spot, whole.values[0, :2])
    for varied in (objects, whole):
        assert not np.allclose(varied.values, scene.values)
        np.testing.assert_allclose(*(within_boxes(s, owners) for s in (varied, scene)), atol=1e-3)
