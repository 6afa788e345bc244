"""What training shows a detector must decode to the boxes that it came from."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pointmill.boxes import wrap_angle
from pointmill.detection.config import NO_BOX_AUGMENTATION
from pointmill.detection.inference import coder_of
from pointmill.detection.roi import corrected, corrections_to
from pointmill.geometry.overlap import bev_iou
from pointmill.loaders import build_dataloader, get_dataset


def wrapper(drives, **settings):
    return get_dataset({"data": {"path": str(drives)}, **settings}, "train").datasets[0]


@pytest.mark.parametrize("name", ["CenterPoint", "PointPillars", "SECOND"])
def test_targets_decode_to_their_boxes(drives, name):
    sample = (own := wrapper(drives, network={"name": name}))[0]
    coding, scene, targets = coder_of(own.spec), sample["scene"], sample["targets"]
    cells, slots = np.nonzero(targets["scores"] == 1)
    codes = np.zeros((len(targets["scores"]) * coding.boxes, coding.width))
    codes[targets["rows"]] = targets["codes"]
    grid = sample["grid"].coarser(own.spec.network.output_stride)
    values, classes = coding.decode(
        codes.reshape(-1, coding.boxes * coding.width)[cells], cells, slots, grid
    )
    nearest = bev_iou(values, scene.values).argmax(axis=1)
    wanted = np.flatnonzero((scene.classes >= 0) & (grid.cells_of(scene.values) >= 0))
    assert set(nearest) == set(wanted) != set()
    assert_allclose(wrap_angle(values - scene.values[nearest]), 0, atol=1e-6)
    assert (classes == scene.classes[nearest]).all()


def test_corrections_lead_to_the_true_box(drives):
    rough, true = (wrapper(drives)[1]["proposals"][1][key] for key in ("rough", "true"))
    assert np.abs(rough - true).max() > 0.1
    assert_allclose(
        wrap_angle(corrected(rough, corrections_to(true, rough)) - true, np.pi), 0, atol=1e-9
    )


@pytest.mark.parametrize("scatter", [True, False])
def test_pasted_objects_keep_their_points_and_touch_nothing(drives, scatter):
    changes = {"scatter": scatter, "paste": 30, "occlusion": 0, "thinning": 1, "object_scale": 0.2}
    plain, pasted = (
        [wrapper(drives, training={"crop": 0, "augmentation": own})[n]["scene"] for n in range(2)]
        for own in (NO_BOX_AUGMENTATION, changes)
    )
    for before, after in zip(plain, pasted, strict=True):
        assert len(after.values) > len(before.values) + 3
        assert np.count_nonzero(bev_iou(after.values, after.values)) == len(after.values)
        assert np.median(after.counts[len(before.values) :]) > 15
        bases = after.values[:, 2] - after.values[:, 5] / 2
        assert np.ptp(bases) < 0.6


def test_a_loader_needs_only_the_name_of_a_dataset():
    cfg = {"data": {"train": [{"name": "SimulatedDrives", "options": {"scenes": 3}}]}}
    batch = next(iter(build_dataloader(cfg | {"dataloader": {"batchsize": 2}})))
    assert len(batch["inputs"]["canvas"]) == 2
    assert batch["inputs"]["canvas"].max() == len(batch["inputs"]["members"])
