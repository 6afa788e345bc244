"""A simulated site, 120 m wide: a slope, a block with a courtyard, a house, trees and a hole."""

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from shapely import affinity

from pointmill.formats import write

ORIGIN = np.array([500_100.0, 5_700_100.0])  # so that borders of the squares cross the site too
CUT = 60.3, 58.9
BLOCK = affinity.rotate(shapely.box(40, 42, 80, 76) - shapely.box(52, 53, 68, 65), 25)
HOUSE = affinity.rotate(shapely.box(95, 15, 107, 23), -10)
ROOFS = {BLOCK: 125.0, HOUSE: 118.0}
TREES = np.array([[60.3, 15, 14], [15, 58.9, 20], [20, 100, 9], [26, 100, 11]])  # x, y, height
HOLE = shapely.box(90, 90, 102, 100)


def ground_at(x, y):
    return 100 + 0.1 * x + np.sin(y / 9)


def site_points(rng):
    x, y = rng.uniform(0, 120, (2, 90_000)).round(2)
    z, codes = ground_at(x, y) + rng.normal(0, 0.02, len(x)), np.full(len(x), 2, np.uint8)
    for shape, height in ROOFS.items():
        inside = shapely.contains_xy(shape, x, y)
        z[inside], codes[inside] = height, 6
    for east, north, height in TREES:
        distance = np.hypot(x - east, y - north)
        hit = (distance < 3.5) & (rng.random(len(x)) < 0.8)
        deep = np.where(rng.random(len(x)) < 0.1, 0.5, 1)
        z[hit], codes[hit] = (ground_at(x, y) + (height - 1.2 * distance) * deep)[hit], 5
    z[:20], codes[:20] = z[:20] + 300, 18
    kept = ~shapely.contains_xy(HOLE, x, y)
    return np.column_stack([x + ORIGIN[0], y + ORIGIN[1], z.round(2)])[kept], codes[kept]


def write_cut(cloud, folder, buffer=0.0):
    east, north = (cloud.xyz[:, :2] - ORIGIN - CUT).T
    for number, (a, b) in enumerate([(-1, -1), (-1, 1), (1, -1), (1, 1)]):
        inside = (a * (east + 1e-3) > -buffer) & (b * (north + 1e-3) > -buffer)
        write(folder / f"{number}.laz", cloud[inside])
    return folder


def read_raster(path):
    """The values, with NaN for no data, and the x and y of their cells within the site."""
    with rasterio.open(path) as file:
        values = file.read(1, masked=True).astype(float).filled(np.nan)
        x, y = np.reshape(file.xy(*np.indices(values.shape).reshape(2, -1)), (2, *values.shape))
    return values, x - ORIGIN[0], y - ORIGIN[1]


def read_layer(path, name=None):
    """The geometries within the site, and the fields."""
    about, _, shapes, values = pyogrio.raw.read(path, layer=name)
    moved = shapely.transform(shapely.from_wkb(shapes), lambda xy: xy - ORIGIN)
    return moved, dict(zip(about["fields"], values, strict=True))
