"""Real points, moved onto simulated terrain."""

import numpy as np
from scipy import ndimage

from pointmill.cloud import PointCloud
from pointmill.config.classes import BUILDING, GROUND
from pointmill.datasets.simulated.terrain import Landform, Rng, Terrain, shape_terrain

_YARD = 5.0  # metres around a building over which its level ground blends into the slope
_DETAIL_HEIGHT = (
    2.0  # metres above the ground at which a plant has mostly stopped following its detail
)


def transplant(cloud: PointCloud, form: Landform, rng: Rng) -> PointCloud:
    """Drape a cloud over random terrain. Buildings stay level; crowns follow its broad shape."""
    xyz, codes = cloud.xyz - cloud.xyz.min(axis=0), cloud.fields["classification"]
    if not (codes == GROUND).any():
        return cloud
    terrain = shape_terrain(max(float(xyz[:, :2].max()), 10), form, rng)
    x, y, z = xyz.T
    cells = np.rint(xyz[:, :2] / terrain.cell).astype(int)
    broad = ndimage.gaussian_filter(terrain.z, 3 / terrain.cell)
    if (codes == BUILDING).any():
        built = np.zeros_like(terrain.water)
        built[tuple(cells[codes == BUILDING].T)] = True
        terrain.z, broad = _level_under(built, terrain, broad)

    old = np.full(terrain.z.shape, np.nan)
    old[tuple(cells[codes == GROUND].T)] = z[codes == GROUND]
    nearest = ndimage.distance_transform_edt(np.isnan(old), return_indices=True)[1]
    above = np.maximum(z - old[tuple(nearest)][tuple(cells.T)], 0) * (codes != GROUND)
    detail, smooth = terrain.height(x, y), terrain.at(broad, x, y)
    lift = np.maximum(
        smooth + (detail - smooth) * np.exp(-above / _DETAIL_HEIGHT), detail - above / 2
    )
    return PointCloud(np.column_stack([x, y, z + lift]), cloud.fields)


def _level_under(built: np.ndarray, terrain: Terrain, broad: np.ndarray) -> list[np.ndarray]:
    """Both surfaces, with each group of adjoining buildings on one level."""
    groups, count = ndimage.label(
        ndimage.binary_dilation(built, iterations=int(1 + 1 / terrain.cell))
    )
    levels = np.asarray(ndimage.mean(broad, groups, np.arange(1, count + 1)))
    distance, nearest = ndimage.distance_transform_edt(groups == 0, return_indices=True)
    level = ndimage.gaussian_filter(levels[groups[tuple(nearest)] - 1], 0.5 / terrain.cell)
    weight = np.clip(1 - distance * terrain.cell / _YARD, 0, 1)
    return [surface + weight * (level - surface) for surface in (terrain.z, broad)]
