import numpy as np
import pytest
import shapely

from pointmill.formats.fixes import Fix
from pointmill.geometry.shapes import covering
from pointmill.viewer.selecting import Slab, Stroke, object_at, prisms_around
from tests.viewer.site import ALONE, HOUSE, ORIGIN, SLOPE, TOPS, TOUCHING, site


def held(prisms, xyz):
    inside = np.zeros(len(xyz), bool)
    for own in prisms:
        inside[Fix(own.shape, 0, (), *own.heights).covered(xyz)] = True
    return inside


def positions(xyz):
    return lambda shape: xyz[covering(shape, xyz)]


@pytest.mark.parametrize("density", [4, 10, 40])
@pytest.mark.parametrize("thing", [HOUSE, TOUCHING, ALONE])
def test_a_click_takes_its_object_and_not_the_one_that_it_touches(thing, density):
    cloud, things = site(density=density)
    xyz, things = (cloud.xyz - ORIGIN)[things != SLOPE], things[things != SLOPE]
    own = xyz[things == thing]
    click = own[np.hypot(*(own[:, :2] - TOPS[thing]).T).argmin()]
    inside = held(object_at(click, positions(xyz)), xyz)
    assert inside[things == thing].mean() > (0.999 if thing == ALONE else 0.85)
    assert inside[things != thing].mean() < (0.001 if thing == ALONE else 0.08)


def test_a_surface_with_no_end_is_no_object():
    xyz = np.random.default_rng(0).uniform(0, [60, 60, 0.001], (400_000, 3))
    assert object_at(xyz[0], positions(xyz)) == []


@pytest.mark.parametrize("seed", range(3))
def test_prisms_part_mingled_points_exactly(seed):
    xyz = np.random.default_rng(seed).uniform(0, 10, (600, 3))
    chosen = np.sin(xyz @ [1, 0.5, 2]) > 0
    np.testing.assert_array_equal(held(prisms_around(xyz[chosen], xyz[~chosen]), xyz), chosen)


def test_a_sloping_line_takes_what_is_above_it_within_its_slab():
    xyz = site()[0].xyz - ORIGIN
    slab = Slab(start=(30, 20), yaw=np.pi, reach=1.5)
    stroke = Stroke(path=[(-25, 5.7), (25, 0.7), (25, 99), (-25, 99)], slab=slab)
    expected = (np.abs(xyz[:, :2] - [30, 20]) <= [25, 1.5]).all(axis=1)
    expected &= xyz[:, 2] > 0.1 * xyz[:, 0] + 0.2
    prisms = stroke.prisms(positions(xyz))
    np.testing.assert_array_equal(held(prisms, xyz), expected)
    assert len(prisms) < 10


def test_a_brush_from_above_is_a_polygon_around_its_path():
    (dot,) = Stroke(path=[(1, 2)], radius=3).prisms(None)
    assert dot.shape.hausdorff_distance(shapely.Point(1, 2).buffer(3)) < 0.2
    (loop,) = Stroke(path=[(0, 0), (9, 0), (9, 9), (0, 9), (0, 0)], radius=1).prisms(None)
    assert not loop.shape.contains(shapely.Point(4, 4))
