"""Built things that are taken for plants, and things on the ground that are taken for buildings."""

from dataclasses import replace

import numpy as np

from pointmill.config.classes import OTHER, VEGETATION
from pointmill.datasets.simulated import solids
from pointmill.datasets.simulated.site import Site, Tree
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import Plot, log_uniform

_CONTAINER = 2.44, 2.59  # its width and height


def sheds(site: Site) -> None:
    """Sheds and car ports, with bushes against them and trees over them."""
    rng = site.rng
    for _ in range(site.count(25)):
        if plot := site.find(log_uniform(3, 9, rng), rng.uniform(2.5, 5), 0):
            make = solids.shed if rng.random() < 0.8 else solids.kiosk
            built = make(plot, site.terrain.under(plot), rng)
            site.solids += [replace(own, roughness=0.04 * rng.random() ** 2) for own in built]
            for _ in range(rng.integers(4)):
                height, turn = log_uniform(1.5, 12, rng), rng.uniform(0, 2 * np.pi)
                radius = 0.8 * height**0.65
                at = plot.part(0, 0, 0, 0, turn).part(plot.radius + radius * rng.random(), 0, 0, 0)
                site.trees.append(Tree(at.x, at.y, radius, height, False, rng.uniform(0.5, 0.95)))


def green_roofs(site: Site) -> None:
    """Flat roofs under turf, with shrubs on them. The turf is part of the building."""
    rng = site.rng
    for _ in range(site.count(6)):
        if plot := site.find(log_uniform(8, 40, rng), log_uniform(7, 22, rng)):
            level = site.terrain.under(plot).max() + log_uniform(2.6, 18, rng)
            site.solids.append(Solid(plot, level + rng.uniform(0, 0.15)))
            turf = plot.part(0, 0, plot.length - 1, plot.width - 1)
            roughness, shine = log_uniform(0.02, 0.09, rng), log_uniform(0.3, 0.9, rng)
            site.solids.append(Solid(turf, level + 0.2, reflectance=shine, roughness=roughness))
            for _ in range(rng.poisson(plot.length * plot.width / 30 * rng.random() ** 2)):
                along, across = rng.uniform(-0.4, 0.4, 2) * [plot.length, plot.width]
                length, width = rng.uniform(0.8, 2.5, 2)
                shrub = plot.part(along, across, length, width, rng.random())
                top = level + rng.uniform(0.8, 2.2)
                site.solids.append(
                    Solid(
                        shrub, top, 0.7, "hip", VEGETATION, floor=level, roughness=0.25, sheer=0.5
                    )
                )


def walls(site: Site) -> None:
    """Garden walls, fences and noise barriers."""
    rng = site.rng
    for _ in range(site.count(25)):
        line = site.plot(log_uniform(6, 50, rng), log_uniform(0.15, 0.6, rng))
        height, shine = log_uniform(1, 3, rng), log_uniform(0.1, 0.8, rng)
        sheer = rng.uniform(0.3, 0.9) * (line.width < 0.3)
        for along in np.arange(-line.length / 2, line.length / 2, 3) if site.take(line, 0) else ():
            part = line.part(along, 0, 3, line.width)
            top = site.terrain.under(part).mean() + height
            site.solids.append(Solid(part, top, code=OTHER, reflectance=shine, sheer=sheer))


def solar_farms(site: Site) -> None:
    """Rows of tilted panels that follow the ground."""
    rng = site.rng
    for _ in range(site.count(1)):
        length = log_uniform(0.3, 0.9, rng) * site.terrain.size
        if not (plot := site.find(length, length * rng.uniform(0.5, 1))):
            continue
        width, low, pitch = rng.uniform(1.8, 6), rng.uniform(0.5, 1.5), rng.uniform(0.05, 0.7)
        table, gap = log_uniform(6, 25, rng), rng.uniform(0, 1) * (rng.random() < 0.5)
        shine, step = log_uniform(0.03, 0.5, rng), width * rng.uniform(1.3, 2.6)
        for across in np.arange(-plot.width / 2, plot.width / 2, step):
            for along in np.arange(table / 2 - plot.length / 2, plot.length / 2, table):
                part = plot.part(along, across, table - gap, width)
                ground = site.terrain.under(part)
                eaves = ground.mean() + low
                grade = (ground[3:].mean() - ground[1:3].mean()) / part.length
                site.solids.append(
                    Solid(part, eaves, pitch, "shed", OTHER, shine, eaves - 0.05, grade)
                )


def greenhouses(site: Site) -> None:
    """Glass houses of many bays, through which many pulses reach the floor."""
    rng = site.rng
    for _ in range(site.count(1.5)):
        if plot := site.find(log_uniform(15, 90, rng), log_uniform(8, 60, rng)):
            site.terrain.even_out(plot)
            eaves = site.terrain.under(plot).max() + rng.uniform(2.2, 6)
            bays = max(round(plot.width / rng.uniform(3.2, 9)), 1)
            glass = Solid(plot, eaves, rng.uniform(0.35, 0.6), floor=eaves - 0.05)
            glass = replace(glass, cover=rng.uniform(0.3, 1), sheer=rng.uniform(0.1, 0.9))
            glass = replace(glass, reflectance=log_uniform(0.03, 0.5, rng))
            for across in (np.arange(bays) + 0.5 - bays / 2) * plot.width / bays:
                bay = plot.part(0, across, plot.length, plot.width / bays)
                site.solids.append(replace(glass, plot=bay))


def containers(site: Site) -> None:
    """Blocks of shipping containers, stacked to uneven heights."""
    rng, (width, height) = site.rng, _CONTAINER
    for _ in range(site.count(4)):
        if not (plot := site.find(log_uniform(26, 70, rng), log_uniform(8, 20, rng), 3)):
            continue
        level = _levelled(site, plot)
        length, most, gap = rng.choice([6.06, 12.19]), rng.integers(2, 6), rng.uniform(0.3, 1.5)
        for along in np.arange(length - plot.length, plot.length, 2 * (length + 0.5)) / 2:
            for across in np.arange(-plot.width / 2, plot.width / 2, width + gap):
                if stack := rng.integers(most + 1):
                    box, shine = plot.part(along, across, length, width), log_uniform(0.1, 0.8, rng)
                    top = level + int(stack) * height
                    site.solids.append(Solid(box, top, code=OTHER, reflectance=shine))


def _levelled(site: Site, plot: Plot) -> float:
    site.terrain.level(plot, level := float(site.terrain.under(plot).mean()), 1)
    return level
