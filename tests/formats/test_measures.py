import numpy as np
import pytest

from pointmill.formats import open_cloud


def intensities(path, values):
    path.write_text("x,y,z,intensity\n" + "".join(f"1.5,2.5,3.5,{value}\n" for value in values))
    (cloud,) = open_cloud(path).chunks(["intensity"], 1)
    return cloud.fields["intensity"]


@pytest.mark.parametrize("values", [[-12, -3, 2], [-1500, -200, 900], [-1, 20, 300], [5, 20, 300]])
def test_a_no_data_marker_does_not_change_the_scale_of_intensity(tmp_path, values):
    marker, *others = intensities(tmp_path / "marked.csv", [-9999, *values])
    np.testing.assert_array_equal(others, intensities(tmp_path / "clean.csv", values))
    assert marker <= 0


def test_signed_sixteen_bit_intensity_is_shifted_above_zero(tmp_path):
    assert intensities(tmp_path / "a.csv", [-30000, -9000, 500]).tolist() == [1, 21001, 30501]
