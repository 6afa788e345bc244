"""Plants that let few pulses through, and so look like roofs or like raised ground."""

import numpy as np
from scipy import ndimage

from pointmill.cloud import PointCloud
from pointmill.config.classes import VEGETATION, VEGETATION_LAYERS
from pointmill.datasets.simulated.site import Crop, Site, Tree
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import Plot, Rng, bumps, log_uniform, patches

_LOWEST_CANOPY = 1.0  # metres over the lowest point near by


def hedges(site: Site) -> None:
    """Clipped hedges, from a garden's to a windbreak, some of which turn a corner."""
    rng = site.rng
    for _ in range(site.count(22)):
        height = log_uniform(1.2, 7, rng)
        line = site.plot(log_uniform(5, 50, rng), log_uniform(0.8, 2 + 0.6 * height, rng))
        corner = line.part(line.length / 2, 0, 0, 0, np.pi / 2)
        other = corner.part(line.length / 3, 0, line.length / 1.5, line.width)
        for own in (line, other)[: rng.integers(1, 3)]:
            if site.take(own, 0):
                _row(site, own, height, log_uniform(0.05, 0.45, rng), rng.uniform(0.9, 1.05))


def crowns(site: Site) -> None:
    """Opaque trees and bushes, alone and in clumps."""
    rng, usual = site.rng, log_uniform(3, 20, site.rng)
    for _ in range(site.count(100 / usual**0.7)):
        place, height = site.plot(3, 3), usual * log_uniform(0.4, 1.5, rng)
        roughness, conifer = log_uniform(0.07, 0.3 + height / 50, rng), rng.random() < 0.2
        radius = height**0.65 * rng.uniform(0.6, 1.3) * (0.7 if conifer else 1)
        for lobe in range(rng.integers(1, 8) * site.take(place, 0)):
            x, y = np.array([place.x, place.y]) + rng.normal(0, 0.7 * radius, 2) * (lobe > 0)
            wide, tall = rng.uniform(0.7, 1.05, 2) * [radius, height]
            cover, foot = rng.uniform(0.9, 1.05), rng.uniform(0.15, 0.7)
            site.trees.append(Tree(x, y, wide, tall, conifer, cover, roughness, foot))


def crops(site: Site) -> None:
    """Fields of maize, rape, cane or reeds, some with no ground in sight."""
    rng, terrain = site.rng, site.terrain
    for _ in range(site.count(1.5)):
        length = log_uniform(0.3, 0.9, rng) * terrain.size
        if plot := site.find(length, length * rng.uniform(0.4, 1)):
            along, across = np.abs(terrain.within(plot))
            height = rng.uniform(0.9, 3.5)
            uneven = bumps(terrain.axis, log_uniform(3, 30, rng), rng) * 0.15 * rng.random() ** 2
            heights = (np.maximum(along, across) < 1) * height * (1 + uneven)
            cover = 1 - log_uniform(0.002, 0.2, rng) * (rng.random() < 0.6)
            site.crops.append(Crop(heights, log_uniform(0.09, 0.12 + 0.1 * height, rng), cover))


def vineyards(site: Site) -> None:
    """Straight rows of vines or fruit trees."""
    rng = site.rng
    for _ in range(site.count(1)):
        if plot := site.find(log_uniform(25, 70, rng), log_uniform(15, 50, rng)):
            height, width = rng.uniform(1.3, 3.5), log_uniform(0.4, 1.5, rng)
            roughness, cover = log_uniform(0.1, 0.4, rng), rng.uniform(0.6, 1)
            for across in np.arange(-plot.width / 2, plot.width / 2, width + rng.uniform(1.2, 3)):
                _row(site, plot.part(0, across, plot.length, width), height, roughness, cover, 6)


def _row(
    site: Site, line: Plot, height: float, roughness: float, cover: float, piece: float = 2
) -> None:
    rng = site.rng
    shine, sheer = log_uniform(0.2, 0.9, rng), 0.4 * rng.random() ** 3
    pitch, uneven = rng.uniform(0.2, 1.2) * (rng.random() < 0.5), roughness * rng.random()
    for along in np.arange(-line.length / 2, line.length / 2, 0.7 * piece):
        shift, wider, higher, turn = rng.normal(0, uneven, 4)
        part = line.part(along, shift, piece, line.width + abs(wider), turn / piece)
        top = site.terrain.height(np.array([part.x]), np.array([part.y]))[0] + height + higher
        site.solids.append(
            Solid(
                part,
                top,
                pitch,
                "gable",
                VEGETATION,
                shine,
                cover=cover,
                roughness=roughness,
                sheer=sheer,
            )
        )


def with_closed_canopy(cloud: PointCloud, rng: Rng) -> PointCloud:
    """Make the crowns opaque in random patches: their skin stays, as single, bright returns."""
    xyz, fields = cloud.xyz - cloud.xyz.min(axis=0), dict(cloud.fields)
    is_plant = np.isin(fields["classification"], VEGETATION_LAYERS)
    size = max(np.sqrt(np.ptp(xyz[:, :2], axis=0).prod() / len(xyz)) * rng.uniform(1.3, 2.2), 0.3)
    cells = tuple((xyz[:, :2] / size).astype(np.intp).T)
    axis = np.arange(max(own.max() for own in cells) + 2) * size
    top, low = np.full((2, len(axis), len(axis)), [[[-np.inf]], [[np.inf]]])
    np.maximum.at(top, tuple(own[is_plant] for own in cells), xyz[is_plant, 2])
    np.minimum.at(low, cells, xyz[:, 2])
    closed = patches(axis, log_uniform(15, 60, rng), rng.uniform(0.5, 0.95), rng) > 0.5
    closed &= top > ndimage.minimum_filter(low, 3) + _LOWEST_CANOPY
    is_hidden = xyz[:, 2] < top[cells] - log_uniform(0.3, 1, rng)
    is_skin = closed[cells] & is_plant & ~is_hidden
    is_single = is_skin & (rng.random(len(xyz)) < rng.uniform(0.7, 1.2))
    for name in fields.keys() & {"return_number", "number_of_returns"}:
        fields[name] = np.where(is_single, np.minimum(fields[name], 1), fields[name])
    if "intensity" in fields and is_single.any() and not is_plant.all():
        wanted = np.median(fields["intensity"][~is_plant]) * log_uniform(0.6, 1.5, rng)
        bright = np.minimum(wanted * rng.lognormal(0, rng.uniform(0.08, 0.3), len(xyz)), 2**16 - 1)
        fields["intensity"] = np.where(is_single, bright, fields["intensity"]).astype(np.float32)
    leaks = rng.random(len(xyz)) < 0.1 * rng.random() ** 3
    return PointCloud(cloud.xyz, fields)[~(closed[cells] & is_hidden) | leaks]
