"""Bare ground that stands up like a building or a crown, and water that looks like ground."""

import numpy as np
from scipy import ndimage

from pointmill.datasets.simulated.site import Site
from pointmill.datasets.simulated.terrain import Plot, Terrain, bumps, log_uniform, patches


def stockpiles(site: Site) -> None:
    """Cones, ridges and flat-topped heaps, at the angle of repose."""
    rng, terrain = site.rng, site.terrain
    for _ in range(site.count(8)):
        width = log_uniform(5, 40, rng)
        if plot := site.find(width * max(rng.uniform(0, 2.5), 1), width, 0):
            inward = _inward(terrain, plot, 0.12 * rng.random() ** 2, site)
            slope, half = rng.uniform(0.5, 1.05), plot.width / 2
            heap = np.minimum(slope * inward, slope * half * rng.uniform(0.45, 1.6))
            if rng.random() < 0.3:  # a rounded one
                heap = slope * half * np.sin(np.pi / 2 * np.minimum(inward / half, 1)) / 1.3
            heap = ndimage.gaussian_filter(heap, rng.uniform(0, 0.8) / terrain.cell)
            lumps = bumps(terrain.axis, 2, rng) * 0.12 * rng.random() ** 2
            terrain.z += heap + lumps * np.minimum(heap, 1)
            terrain.shade[inward > 0] = log_uniform(0.3, 2, rng)


def dunes(site: Site) -> None:
    """Sand that rises gently to sharp crests, and falls steeply behind them."""
    rng, terrain = site.rng, site.terrain
    length, plot = log_uniform(12, 80, rng), site.plot(2, 2)
    phase = (terrain.within(plot)[0] / length + 0.35 * bumps(terrain.axis, 2 * length, rng)) % 1
    height = length * rng.uniform(0.06, 0.14) * (1 + 0.4 * bumps(terrain.axis, length, rng))
    terrain.z += height * np.minimum(phase / 0.8, (1 - phase) / 0.2)
    site.taken |= patches(terrain.axis, 40, 0.85, rng) > 0.5


def snow(site: Site) -> None:
    """Smooth, bright ground, with drifts and ploughed banks."""
    rng, terrain = site.rng, site.terrain
    terrain.z = ndimage.gaussian_filter(terrain.z, 1.5 / terrain.cell)
    terrain.shade *= rng.uniform(1.5, 2.5)
    for _ in range(site.count(10)):
        plot = site.plot(log_uniform(8, 60, rng), log_uniform(3, 8, rng))
        if site.take(plot, 0):
            drift = _inward(terrain, plot, 0.15, site) * rng.uniform(0.4, 1)
            terrain.z += ndimage.gaussian_filter(drift, 0.6 / terrain.cell)


def dams(site: Site) -> None:
    """An embankment with a road on its crest, and water high up on one side."""
    rng, terrain = site.rng, site.terrain
    x, y = terrain.size * rng.uniform(0.35, 0.65, 2)
    crest = Plot(x, y, 2, 2, rng.uniform(0, 2 * np.pi))
    across, level = terrain.within(crest)[1], terrain.under(crest)[0] + log_uniform(3, 22, rng)
    body = level - (np.abs(across) - rng.uniform(1.5, 5)).clip(0) * log_uniform(0.35, 1.4, rng)
    site.taken |= body > terrain.z
    terrain.z = np.maximum(terrain.z, body).astype(np.float32)
    if rng.random() < 0.7:
        _flood(site, across > 0, level - rng.uniform(1, 3))


def pits(site: Site) -> None:
    """Sunken yards, trenches and craters."""
    rng, terrain = site.rng, site.terrain
    for _ in range(site.count(10)):
        if plot := site.find(log_uniform(5, 30, rng), log_uniform(4, 14, rng), 2):
            inward, depth = _inward(terrain, plot, 0.1, site), log_uniform(1, 6, rng)
            terrain.z -= np.minimum(inward * log_uniform(0.8, 10, rng), depth)


def crags(site: Site) -> None:
    """Knolls, tors and boulders of bare rock."""
    rng, terrain = site.rng, site.terrain
    for _ in range(site.count(5)):
        width = log_uniform(7, 60, rng)
        plot = site.plot(width * rng.uniform(1, 2), width)
        _raise_rock(site, _inward(terrain, plot, 0.3, site), width * log_uniform(0.15, 0.8, rng))


def headlands(site: Site) -> None:
    """Cliffs and stacks of bare rock that stand in the sea, or over a plain."""
    rng, terrain = site.rng, site.terrain
    length = log_uniform(25, 110, rng)
    field = bumps(terrain.axis, length, rng) + 0.2 * bumps(terrain.axis, length / 4, rng)
    is_land = field > np.quantile(field, rng.uniform(0.25, 0.7))
    if rng.random() < 0.7:
        terrain.z[:] = 0
        terrain.water, terrain.glassy = ~is_land, rng.random() < 0.4
        site.taken |= terrain.water
    inward = ndimage.distance_transform_edt(is_land) * terrain.cell
    _raise_rock(site, inward, log_uniform(6, 45, rng))


def lakes(site: Site) -> None:
    """A lake or a few ponds in their hollows, which send back most pulses."""
    rng, terrain = site.rng, site.terrain
    for _ in range(rng.integers(1, 3)):
        width = terrain.size * log_uniform(0.15, 1.1, rng)
        plot = site.plot(width * rng.uniform(1, 2), width)
        _dig(site, _inward(terrain, plot, 0.25, site) > 0, log_uniform(0.04, 0.8, rng))


def canals(site: Site) -> None:
    """A harbour basin or a canal, between walls or steep banks."""
    rng, terrain = site.rng, site.terrain
    for _ in range(rng.integers(1, 3)):
        plot = site.plot(terrain.size * rng.uniform(0.5, 2), log_uniform(4, 60, rng))
        is_inside = np.abs(terrain.within(plot)).max(axis=0) < 1
        _dig(site, is_inside, log_uniform(0.6, 20, rng), log_uniform(1, 5, rng))
    terrain.glassy = rng.random() < 0.6


def _inward(terrain: Terrain, plot: Plot, wobble: float, site: Site) -> np.ndarray:
    """How far each cell lies inside a plot with round ends, whose outline may wobble."""
    along, across = terrain.within(plot)
    spine = (np.abs(along) * plot.length - (plot.length - plot.width)).clip(0) / plot.width
    outline = 1 + wobble * bumps(terrain.axis, plot.width / 2, site.rng).clip(-2, 2)
    return np.asarray((outline - np.hypot(spine, across)).clip(0) * plot.width / 2)


def _raise_rock(site: Site, inward: np.ndarray, height: float) -> None:
    """Rock with a steep foot and a rounded brow, broken at every scale."""
    rng, terrain = site.rng, site.terrain
    sheer, face = rng.uniform(0, 0.7), height * log_uniform(0.03, 0.4, rng)
    brow = np.tanh(inward / (height * log_uniform(0.25, 1.5, rng)))
    rise = height * (sheer * np.minimum(inward / face, 1) + (1 - sheer) * brow)
    rise *= 1 + rng.uniform(0, 0.25) * bumps(terrain.axis, 1.5 * height, rng).clip(-2, 2)
    rugged, is_rock = log_uniform(0.02, 0.16, rng), np.minimum(inward / 1.5, 1)
    for length in (10, 4, 1.5):
        broken = np.abs(bumps(terrain.axis, length, rng)) * rng.choice([-1, 1])
        rise += is_rock * (broken - broken.mean()) * length * rugged * rng.uniform(0.3, 1)
    if rng.random() < 0.3:  # beds
        bed = log_uniform(1, 5, rng)
        rise += bed / 7 * np.sin(2 * np.pi * rise / bed)
    terrain.z += rise.clip(0)
    terrain.rock = np.maximum(terrain.rock, is_rock)
    terrain.water &= inward == 0
    site.taken |= (inward > 0) & (patches(terrain.axis, 20, rng.uniform(0.5, 1), rng) > 0.5)


def _dig(site: Site, is_wet: np.ndarray, bank: float, freeboard: float = 0.3) -> None:
    """Put water there, under the lowest of its shore, with banks of that gradient."""
    terrain = site.terrain
    if is_wet.any() and is_wet.mean() < 0.9:
        away = ndimage.distance_transform_edt(~is_wet) * terrain.cell
        level = float(terrain.z[(away > 0) & (away < 5)].min()) - freeboard
        terrain.z = np.minimum(terrain.z, level + bank * away).astype(np.float32)
        terrain.glassy = True
        _flood(site, is_wet, level + 1e-3)


def _flood(site: Site, where: np.ndarray, level: float) -> None:
    terrain = site.terrain
    is_wet = where & (terrain.z < level)
    terrain.z[is_wet] = level
    terrain.water |= is_wet
    site.taken |= is_wet
