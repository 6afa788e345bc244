import laspy
import numpy as np
import pytest

import pointmill
from pointmill import PointCloud, PointmillError
from pointmill.datasets.simulated import simulate
from pointmill.formats import write
from tests.gis import write_old_las


@pytest.fixture(scope="module")
def cloud():
    own = simulate(50, 6, 1)
    return PointCloud((own.xyz + np.array([5e5, 6e6, 1500])).round(3), own.fields)


@pytest.fixture(scope="module")
def predictor():
    return pointmill.Predictor("aerial", normalize=True, height=True, units="m")


@pytest.mark.parametrize(
    ("given", "made"),
    [
        (".laz", ".laz"),
        ("old", ".las"),
        (".las", ".copc.laz"),
        (".ply", ".ply"),
        (".csv", ".csv"),
        (".pcd", ".laz"),
    ],
)
def test_z_becomes_the_height_and_the_old_one_is_kept(cloud, predictor, tmp_path, given, made):
    if given == "old":
        path = write_old_las(tmp_path / "a.laz", cloud.xyz)
    else:
        write(path := tmp_path / f"a{given}", cloud)
    out = next(predictor(path)).save(tmp_path / f"b{made}")
    result = pointmill.read(out)
    fields, z = result.fields, result.xyz[:, 2]
    assert np.sort(fields["elevation"]) == pytest.approx(
        np.sort(pointmill.read(path).xyz[:, 2]), abs=1e-6
    )
    is_real = ~np.isin(fields["classification"], [7, 18])
    assert z[is_real] == pytest.approx(fields["height_above_ground"][is_real], abs=0.002)
    assert not z[fields["classification"] == 2].any()
    assert z.max() > 5
    if "la" in made:
        with laspy.open(out) as file:
            assert (file.header.z_min, file.header.z_max) == pytest.approx((z.min(), z.max()))
    with pytest.raises(PointmillError, match="normalised already"):
        next(predictor(out)).save(tmp_path / "c.laz")


def test_noise_and_withheld_points_get_their_heights_too(cloud, cli, tmp_path):
    codes, xyz = np.zeros(len(cloud), np.uint8), cloud.xyz.copy()
    first, second = np.flatnonzero(cloud.fields["classification"] == 2)[100:102]
    codes[first], xyz[[first, second], 2] = 7, xyz[[first, second], 2] - 10
    withheld = np.arange(len(cloud)) == second
    write(tmp_path / "a.laz", PointCloud(xyz, {"classification": codes, "withheld": withheld}))
    assert not cli(
        "predict", "aerial", tmp_path / "a.laz", "--normalize", "--out", tmp_path / "b.laz"
    )[0]
    assert pointmill.read(tmp_path / "b.laz").xyz[[first, second], 2] == pytest.approx(
        [-10] * 2, abs=0.5
    )
