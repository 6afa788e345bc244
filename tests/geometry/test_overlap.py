import numpy as np
import pytest
import shapely
from numpy.testing import assert_allclose, assert_array_equal
from shapely import affinity

from pointmill.boxes import corners
from pointmill.geometry.overlap import bev_iou, box_of_points, nms, paired_iou
from pointmill.geometry.pillars import Grid, make_pillars


def random_boxes(count, seed, square=False):
    """Square ones lie on a lattice, so that their edges and corners coincide."""
    rng = np.random.default_rng(seed)
    boxes = rng.uniform([-3, -3, -1, 0.6, 0.6, 0.6, -7], [3, 3, 1, 5, 3, 2, 7], (count, 7))
    return boxes.round() * [1, 1, 1, 1, 1, 1, np.pi / 2] if square else boxes


def footprint(box):
    x, y, _, length, width, _, yaw = box
    flat = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
    return shapely.set_precision(affinity.rotate(flat, yaw, use_radians=True), 1e-9)


@pytest.mark.parametrize("square", [False, True])
def test_iou_is_shapelys(square):
    a, b = random_boxes(500, 0, square), random_boxes(500, 1, square)
    b[:50] = a[:50]
    area = np.array([(footprint(p) & footprint(q)).area for p, q in zip(a, b, strict=True)])
    (low_a, top_a), (low_b, top_b) = (corners(v)[:, [0, 4], 2].T for v in (a, b))
    volume = area * (np.minimum(top_a, top_b) - np.maximum(low_a, low_b)).clip(0)
    bev, solid = paired_iou(a, b)
    assert_allclose(bev, area / (a[:, 3:5].prod(1) + b[:, 3:5].prod(1) - area), atol=1e-7)
    assert_allclose(solid, volume / (a[:, 3:6].prod(1) + b[:, 3:6].prod(1) - volume), atol=1e-7)
    assert 0.2 < (bev > 0).mean() < 0.8


@pytest.mark.parametrize("most_iou", [0, 0.1, 0.5])
def test_suppression_is_the_greedy_one(most_iou):
    boxes, kept = random_boxes(80, 2), []
    iou = bev_iou(boxes, boxes)
    for row in range(len(boxes)):
        kept += [row] * bool((iou[row, kept] <= most_iou).all())
    assert nms(boxes, most_iou, 100).tolist() == kept
    assert nms(boxes, most_iou, 2).tolist() == kept[:2]
    assert not len(nms(boxes[:0], most_iou, 5))


def test_points_go_to_the_first_box_that_holds_them():
    boxes = random_boxes(6, 3)
    points = np.random.default_rng(0).uniform(-3, 3, (3000, 3)).astype("f")
    inside = np.array(
        [
            shapely.contains_xy(footprint(box), *points.T[:2])
            & (abs(points[:, 2] - box[2]) < box[5] / 2)
            for box in boxes
        ]
    )
    assert_array_equal(box_of_points(points, boxes), np.where(inside.any(0), inside.argmax(0), -1))


@pytest.mark.parametrize("count", [0, 1, 2000])
def test_pillars_match_brute_force(count):
    points = np.random.default_rng(0).normal(1, 2, (count, 3)).astype("f")
    pillars, columns = make_pillars(points, Grid(-2, -3, 12, 10, 0.5), 4), {}
    for index, (x, y, _) in enumerate(points):
        if -2 <= x < 3 and -3 <= y < 3:
            columns.setdefault(int((y + 3) * 2) * 10 + int((x + 2) * 2), []).append(index)
    assert pillars.cells.tolist() == sorted(columns)
    for number, cell in enumerate(pillars.cells):
        own, kept = columns[cell], pillars.kept[pillars.members[number]]
        assert pillars.counts[number] == len(own)
        assert_allclose(pillars.means[number], points[own].mean(axis=0), atol=1e-5)
        assert set(kept) <= set(own)
        assert len(set(kept)) == min(len(own), 4)
        assert np.ptp(points[kept, 2]) == np.ptp(points[own, 2])
        assert (pillars.pillar[pillars.members[number]] == number).all()
