"""A simulated site whose objects are known, whole and cut in four through those objects."""

import numpy as np
import pyproj
import pytest

from pointmill import PointCloud
from pointmill.crs import Crs
from pointmill.formats import write
from tests.site import site_points, write_cut
from tests.valley import valley


@pytest.fixture(scope="session")
def site():
    xyz, codes = site_points(np.random.default_rng(0))
    return PointCloud(xyz, {"classification": codes}, Crs(wkt=pyproj.CRS(32631).to_wkt()))


@pytest.fixture(scope="session")
def whole(site, tmp_path_factory):
    write(path := tmp_path_factory.mktemp("whole") / "site.laz", site)
    return path


@pytest.fixture(scope="session")
def quarters(site, tmp_path_factory):
    return write_cut(site, tmp_path_factory.mktemp("quarters"))


@pytest.fixture(scope="session")
def wet(tmp_path_factory):
    write(path := tmp_path_factory.mktemp("wet") / "valley.laz", valley())
    return path
