"""Objects on rasters: their outlines and their numbers."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import rasterio
import rasterio.features
import shapely

from pointmill.collection.cache import Cache, cache_key
from pointmill.geometry.shapes import packed, unpacked

Drawing = Callable[[np.ndarray], shapely.Geometry]  # of one shape from its pieces

_SPARE_IDS = 10**9  # past those of any instance

# rasterio hides this warning about its own scratch raster, but not on several threads at once.
warnings.filterwarnings("ignore", "Dataset has no geotransform", module="rasterio.features")


def outlines(labels: np.ndarray, first_cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A polygon for each patch of one label above 0, in cell coordinates, and those labels."""
    if not labels.any():
        return np.empty(0, object), np.empty(0, np.int64)
    cells = np.ascontiguousarray(labels.T, np.int32)
    placement = rasterio.Affine.translation(*first_cell.tolist())
    vertices, rings, polygons, values = [], [0], [0], []
    for shape, value in rasterio.features.shapes(cells, cells > 0, transform=placement):
        for ring in shape["coordinates"]:
            vertices += ring
            rings.append(len(vertices))
        polygons.append(len(rings) - 1)
        values.append(int(value))
    offsets = np.array(rings), np.array(polygons)
    kind = shapely.GeometryType.POLYGON
    return shapely.from_ragged_array(kind, np.array(vertices), offsets), np.array(values)


def commonest_tags(owners: np.ndarray, tags: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` objects, the `instance_id` that most of its cells have, or 0."""
    pairs, votes = np.unique(
        owners[tags > 0].astype(np.int64) << 32 | tags[tags > 0], return_counts=True
    )
    commonest, pairs = np.zeros(count, np.int64), pairs[np.argsort(votes, kind="stable")]
    commonest[pairs >> 32] = pairs & 0xFFFFFFFF
    return commonest


def ids_of(tags: np.ndarray) -> np.ndarray:
    """An id for each object: the `instance_id` of its points, if it has one to itself.

    If none has one, they count from 1.
    """
    ids = np.arange(1, len(tags) + 1) + _SPARE_IDS * tags.any()
    firsts = np.unique(tags, return_index=True)[1]
    ids[firsts] = np.where(tags[firsts] > 0, tags[firsts], ids[firsts])
    return np.asarray(ids)


@contextmanager
def remembering(draw: Drawing, cache: Cache, key: str) -> Iterator[Drawing]:
    """Yield `draw`, which is spared the pieces that it was given in the last run."""
    saved = cache.get(key) if key in cache else {"names": np.empty(0), **packed([])}
    before, now = dict(zip(saved["names"].tolist(), unpacked(saved), strict=True)), {}

    def remembered(pieces: np.ndarray) -> shapely.Geometry:
        name = cache_key(packed(pieces)["shapes"])
        now[name] = before.get(name) or draw(pieces)
        return now[name]

    yield remembered
    cache.put(key, {"names": np.array([*now], "U32"), **packed([*now.values()])})
