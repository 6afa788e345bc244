import numpy as np
import pytest

from pointmill import PointCloud, PointmillError
from pointmill.segmentation.config import InputFields
from pointmill.segmentation.fields import FieldLayout
from pointmill.segmentation.spec import SegmentationSpec, voxel_size_for


def features(uses=None, **fields):
    layout = FieldLayout(uses or InputFields())
    packed = layout.pack(PointCloud(np.zeros((3, 3)), fields))
    brightness = layout.brightness(packed).astype(np.float32)
    return layout.unpack(packed, np.full(3, brightness.mean()))


def test_the_scale_of_intensity_does_not_matter():
    for scale in (1 / 255, 1, 250):
        found = features(intensity=np.array([50, 100, 200]) * scale)[0]
        np.testing.assert_allclose(found, [-1, 0, 1], atol=0.01)


def test_zeros_and_nans_count_as_a_missing_field():
    zeros = np.zeros(3)
    assert not features().any()
    assert not features(
        intensity=[np.nan, -1, 0], return_number=zeros, number_of_returns=zeros
    ).any()


def test_returns_say_what_lies_above_and_below():
    found = features(return_number=[1, 1, 2], number_of_returns=[1, 2, 2])
    assert found[2:].T.tolist() == [[0, 0, 1], [0, 1, 1], [1, 0, 1]]


def test_a_required_field_is_named_with_the_remedy():
    layout = FieldLayout(InputFields(color="required"))
    with pytest.raises(PointmillError, match=r"a.laz: .*red, green, blue.*color=optional"):
        layout.require(layout.available(["intensity", "red"]), "a.laz")


def test_voxels_grow_as_points_thin_out():
    assert [voxel_size_for(density) for density in (80, 25, 2, 0.2)] == [0.5, 0.625, 1.25, 2.5]


@pytest.mark.parametrize(
    "absurd", [{"voxel_size": 1e-9}, {"margin_voxels": 10**6}, {"context_windows": [1e9]}]
)
def test_a_spec_of_absurd_sizes_is_refused(absurd):
    sound = {"classes": {"a": [1]}, "density": 1, "voxel_size": 1, "context_cell": 2.5}
    SegmentationSpec.model_validate(sound)
    with pytest.raises(ValueError, match=r"limit|than or equal"):
        SegmentationSpec.model_validate(sound | absurd)
