"""Building simulated things in a real tile, where its own pulses then fall on them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pointmill.cloud import NOISE_CODES, PointCloud, concatenate_clouds
from pointmill.config.classes import GROUND, OTHER, WATER
from pointmill.datasets.simulated.scanner import Pulses, Sensor, trace
from pointmill.datasets.simulated.site import Site
from pointmill.datasets.simulated.terrain import Rng, Terrain
from pointmill.geometry.tin import Tin

_OPEN = 0.6  # metres; land with nothing higher on it is free
_CELL = 2.5  # metres; land with no point in such a cell was not surveyed
_RETURNS = ("return_number", "number_of_returns")


def planted(cloud: PointCloud, builders: Sequence[Callable[[Site], None]], rng: Rng) -> PointCloud:
    """The cloud, with what the builders put on its open ground."""
    codes = cloud.fields["classification"]
    if not builders or (codes == GROUND).sum() < 3:
        return cloud
    origin = cloud.xyz.min(axis=0)
    xyz = cloud.xyz - origin
    site, area = _site_of(xyz, codes, rng)
    terrain, before = site.terrain, site.terrain.z.copy()
    for build in builders:
        build(site)
    xyz[:, 2] += terrain.at(terrain.z - before, *xyz.T[:2])

    number, total = (cloud.fields.get(name, np.zeros(len(xyz), np.uint8)) for name in _RETURNS)
    last = np.flatnonzero((number >= total) & ~np.isin(codes, NOISE_CODES))
    sensor = replace(Sensor.draw(len(last) / area, rng), strip_error=0, grazing=0)
    pulses = Pulses(terrain, len(last) / area, sensor, rng, xyz[last])
    echoes, pulse = trace(site.scene(), pulses, sensor, rng)
    real, kinds = last[pulses.order][pulse], echoes.fields["classification"]
    is_old = np.isin(kinds, [GROUND, OTHER]) & (pulse >= 0)  # a steep bank is `OTHER`
    is_old &= np.hypot(*(echoes.xyz - xyz[real])[:, :2].T) < 1e-9

    fields = {name: values.copy() for name, values in cloud.fields.items()}
    is_split = is_old & (echoes.fields["number_of_returns"] > 1)
    new = {name: echoes.fields.get(name, values[real]) for name, values in fields.items()}
    for name in fields.keys() & {*_RETURNS}:
        new[name] = new[name] * total.any()
        fields[name][real[is_split]] = new[name][is_split]
    if "intensity" in fields and is_old.any():
        scale = np.median(fields["intensity"][codes == GROUND]) / np.median(
            new["intensity"][is_old]
        )
        new["intensity"] = (new["intensity"] * scale).astype(np.float32)
    stays = np.ones(len(xyz), bool)
    stays[last], stays[real[is_old]] = False, True
    is_new = ~is_old & ((echoes.xyz >= 0) & (echoes.xyz <= xyz.max(axis=0)))[:, :2].all(axis=1)
    parts = PointCloud(xyz + origin, fields)[stays], PointCloud(echoes.xyz + origin, new)[is_new]
    return concatenate_clouds(parts)


def _site_of(xyz: np.ndarray, codes: np.ndarray, rng: Rng) -> tuple[Site, float]:
    """A site with the cloud's terrain, on which its open ground is free; and its area."""
    terrain, ground = Terrain(max(float(xyz[:, :2].max()), 10)), xyz[codes == GROUND]
    places = np.stack(np.meshgrid(terrain.axis, terrain.axis, indexing="ij"), axis=-1)
    heights = Tin(ground[:: 1 + len(ground) // 50_000]).heights(places.reshape(-1, 2))[0]
    terrain.z[:] = heights.reshape(terrain.z.shape)
    site, seen = Site(terrain, rng), np.zeros((int(terrain.axis[-1] / _CELL) + 1,) * 2, bool)
    seen[*(xyz[:, :2] / _CELL).astype(np.intp).T] = True
    site.taken = ~seen[*np.moveaxis(places / _CELL, -1, 0).astype(np.intp)]
    in_the_way = (xyz[:, 2] > terrain.height(*xyz.T[:2]) + _OPEN) | (codes == WATER)
    site.taken[*np.rint(xyz[in_the_way, :2] / terrain.cell).astype(np.intp).T] = True
    return site, float(seen.sum() * _CELL**2)
