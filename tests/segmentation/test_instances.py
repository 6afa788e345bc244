"""Numbers for objects, heights in memory, and other libraries' points."""

import laspy
import numpy as np
import pytest
import shapely

import pointmill
from pointmill import PointCloud, PointmillError
from pointmill.formats import write
from tests.site import ORIGIN, ROOFS, TREES, ground_at, site_points


@pytest.fixture(scope="module")
def site():
    xyz, codes = site_points(np.random.default_rng(0))
    return PointCloud(xyz, {"classification": codes})


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".csv"])
def test_each_object_has_one_number_across_tiles(model, site, tmp_path, suffix):
    write(source := tmp_path / f"in{suffix}", site)
    settings = {"keep": [2, 5, 6], "tile_size": 20, "instances": "Building,5"}
    result = next(pointmill.Predictor(model, **settings)(source))
    numbers, codes = result.instances, site.fields["classification"]
    x, y = (site.xyz[:, :2] - ORIGIN).T
    objects = [shapely.contains_xy(shape.buffer(0.1), x, y) & (codes == 6) for shape in ROOFS]
    objects += [(np.hypot(x - east, y - north) < 2) & (codes == 5) for east, north, _ in TREES]
    assert sorted(number for own in objects for number in set(numbers[own])) == [1, 2, 3, 4, 5, 6]
    assert not numbers[codes == 2].any()
    saved = pointmill.read(result.save(tmp_path / f"out{suffix}"))
    np.testing.assert_array_equal(saved.fields["instance_id"], numbers)


def test_an_unknown_class_is_refused(model):
    with pytest.raises(PointmillError, match=r"no class 'car'.*ground, vegetation"):
        pointmill.Predictor(model, instances="car")


def test_heights_come_in_memory(model, site):
    heights = next(pointmill.Predictor(model, keep=[2])(site)).heights
    x, y, z = (site.xyz - [*ORIGIN, 0]).T
    trees = site.fields["classification"] == 5
    np.testing.assert_allclose(heights[trees], (z - ground_at(x, y))[trees], atol=0.15)


def test_laspys_and_pdals_points_are_classified_as_their_file(predictor, town_file, town_labels):
    las = laspy.read(town_file)
    names = {
        "X": "x",
        "Y": "y",
        "Z": "z",
        "Intensity": "intensity",
        "Classification": "classification",
    }
    names |= {"ReturnNumber": "return_number", "NumberOfReturns": "number_of_returns"}
    records = np.rec.fromarrays([np.asarray(las[n]) for n in names.values()], names=list(names))
    for result in predictor([las, records]):
        np.testing.assert_array_equal(result.labels, town_labels)
    with pytest.raises(PointmillError, match="Give the LasData"):
        predictor(las.points.array)


def test_laspys_points_keep_their_units(aerial, cases):
    path = cases / "feet_wkt2_record_4224.laz"
    from_file, from_memory = (next(aerial(given)).labels for given in (path, laspy.read(path)))
    assert np.mean(from_file == from_memory) > 0.999


def test_predict_prints_the_class_counts(model, small_survey, cli, tmp_path):
    printed = cli("predict", model, small_survey / "val", "--out", tmp_path)[1]
    ground = (pointmill.read(tmp_path / "c.laz").fields["classification"] == 2).sum()
    assert f"Classes: {ground:,} ground (2), " in printed
