"""A simulated valley, with a lake and its island, a bridged river, and three voids that are dry."""

import numpy as np
import pyproj
import shapely

from pointmill import PointCloud
from pointmill.crs import Crs
from tests.site import ORIGIN

SIZE, LEVEL = (260, 200), 99.0
ISLAND = shapely.Point(55, 55).buffer(8)
LAKE = shapely.Point(60, 58).buffer(32) - ISLAND
RIVER, BRIDGE = shapely.box(130, 0, 150, 200), shapely.box(126, 95, 154, 107)
TOWER, SHADOW = shapely.box(190, 20, 215, 45), shapely.box(215, 20, 230, 45)
HALL, DARK_ROOF = shapely.box(20, 130, 60, 170), shapely.box(23, 133, 57, 167)
GAP = shapely.box(175, 150, 245, 170)
HEAP, RADIUS = np.array([205.0, 100.0]), 12
ZONE = shapely.Point(HEAP).buffer(RADIUS + 2)


def river_level(y):
    return 97 + 0.008 * y


def land(x, y):
    """It rises from the lake and from the river, and has hummocks away from both."""
    to_lake = np.hypot(x - 60, y - 58) - 32
    to_lake = np.maximum(to_lake, 8 - np.hypot(x - 55, y - 55))
    to_river = np.abs(x - 140) - 10
    hummocks = (1 + np.sin(x / 7) * np.cos(y / 9)) * (np.minimum(to_lake, to_river) / 30).clip(0, 1)
    return hummocks + np.minimum(LEVEL + 0.2 * to_lake, river_level(y) + 0.2 * to_river)


def cone(x, y, height, centre=HEAP):
    return height * (1 - np.hypot(x - centre[0], y - centre[1]) / RADIUS).clip(0)


def cone_volume(height):
    return np.pi * RADIUS**2 * height / 3


def valley(seed=0, returns=0.1, heap=0, relief=land):
    """A scan in which that share of the pulses comes back from water. It may have a heap."""
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, SIZE, (3 * SIZE[0] * SIZE[1], 2)).round(2).T
    z, codes = relief(x, y) + cone(x, y, heap), np.full(len(x), 2, np.uint8)
    surfaces = [(LAKE, LEVEL, 9), (RIVER, river_level(y), 9), (BRIDGE, 101, 17)]
    for shape, height, code in [*surfaces, (TOWER, 150, 6), (HALL, 118, 6)]:
        inside = shapely.contains_xy(shape, x, y)
        z, codes[inside] = np.where(inside, height, z), code
    is_lost = shapely.contains_xy(shapely.union_all([SHADOW, DARK_ROOF, GAP]), x, y)
    is_lost |= (codes == 9) & (rng.random(len(x)) >= returns)
    xyz = np.column_stack([x + ORIGIN[0], y + ORIGIN[1], z + rng.normal(0, 0.02, len(x))])
    crs = Crs(wkt=pyproj.CRS(32631).to_wkt())
    return PointCloud(xyz.round(2), {"classification": codes}, crs)[~is_lost]


def placed(shape):
    return shapely.transform(shape, lambda xy: xy + ORIGIN)
