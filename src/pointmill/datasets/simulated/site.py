"""A simulated scene, and the site on which it is built."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pointmill.config.classes import OTHER
from pointmill.datasets.simulated import solids
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import (
    SOIL,
    Plot,
    Rng,
    Terrain,
    log_uniform,
)

Maker = Callable[[Plot, np.ndarray, Rng], Iterator[Solid]]

_ATTEMPTS = 12
_MOST_COVER = 0.88  # of a scene, by one roof; with no ground in sight, it might be a field


@dataclass(frozen=True)
class Tree:
    x: float
    y: float
    radius: float
    height: float
    conifer: bool
    cover: float  # the chance that a pulse through the crown hits it
    roughness: float = (
        0.0  # if it has any, its crown is opaque, with echoes that far apart in depth
    )
    foot: float = 0.45  # of a round crown, as a share of the height


@dataclass(frozen=True)
class Crop:
    """A layer of plants that follows the ground, and that stops most pulses."""

    heights: np.ndarray  # on the terrain's grid
    roughness: float
    cover: float


class Strut(NamedTuple):
    """A straight bar that is too thin to stop a pulse."""

    start: np.ndarray  # x, y and z
    end: np.ndarray
    gauge: float  # the width within which pulses see it
    code: int


@dataclass(frozen=True)
class Scene:
    """The terrain and the objects that a scanner sees."""

    terrain: Terrain
    solids: Sequence[Solid] = ()
    trees: Sequence[Tree] = ()
    scrub: np.ndarray | None = None  # its height, on the terrain's grid
    crops: Sequence[Crop] = ()
    struts: Sequence[Strut] = ()


class Site:
    """A scene under construction, with a mask of the ground that is taken."""

    def __init__(self, terrain: Terrain, rng: Rng) -> None:
        self.terrain = terrain
        self.rng = rng
        self._grain = rng.uniform(0, np.pi)
        self.taken = terrain.water.copy()
        self._roads = np.zeros_like(terrain.water)
        self._giants = np.zeros_like(terrain.water)
        self.solids: list[Solid] = []
        self.trees: list[Tree] = []
        self.crops: list[Crop] = []
        self.struts: list[Strut] = []

    def scene(self, scrub: np.ndarray | None = None) -> Scene:
        return Scene(self.terrain, self.solids, self.trees, scrub, self.crops, self.struts)

    def count(self, per_hectare: float) -> int:
        """A random number of objects for the whole site, and at least one."""
        return 1 + self.rng.poisson(per_hectare * self.terrain.size**2 / 1e4)

    def find(self, length: float, width: float, clearance: float = 1) -> Plot | None:
        """Reserve a free plot of this size or, failing that, a smaller one."""
        for attempt in range(_ATTEMPTS):
            shrink = 1 - 0.6 * attempt / _ATTEMPTS
            if self.take(plot := self.plot(length * shrink, width * shrink), clearance):
                return plot
        return None

    def plot(self, length: float, width: float) -> Plot:
        """A plot at a random position, mostly square to its neighbours."""
        rng = self.rng
        heading = self._grain + np.pi / 2 * rng.integers(4) + rng.normal() * (rng.random() < 0.3)
        x, y = rng.uniform(0, self.terrain.size, 2)
        return Plot(x, y, length, width, heading)

    def take(self, plot: Plot, clearance: float, parking: bool = False) -> bool:
        """Reserve a plot if it is free, and return whether it was."""
        window, _, distance = self.terrain.around(plot, clearance)
        taken = self.taken[window] & ~self._roads[window] if parking else self.taken[window]
        if taken[distance <= clearance].any():
            return False
        self.taken[window] |= distance <= self.terrain.cell / 2
        self._roads[window] &= distance > self.terrain.cell / 2
        return True

    def build(self, make: Maker, plot: Plot) -> None:
        rng, terrain, parked = self.rng, self.terrain, make is solids.vehicle
        ground = terrain.under(plot)
        steep = np.ptp(ground) > (0.8 if parked else 14)
        if steep or not self.take(plot, 0.4 if parked else 2.5, parked):
            return
        if make is solids.quarter:  # its houses follow the slope
            terrain.even_out(plot)
        elif not parked and (np.ptp(ground) > 4 or rng.random() < 0.5):
            self._level_yard(plot, ground[0])
        self.solids += make(plot, terrain.under(plot), rng)

    def add_giant(self) -> None:
        """Add a hall that covers much of the scene, and that its edge may cut."""
        rng, terrain = self.rng, self.terrain
        placing, heading = rng.integers(3), self._grain * (rng.random() < 0.6)
        while True:
            length = terrain.size * log_uniform(0.4, 1.2, rng) * (3 if placing == 2 else 1)
            spread = (0.02, 0.5, 2)[placing]  # in the middle, over a corner, or along a whole side
            x, y = terrain.size * (0.5 + spread * rng.uniform(-1, 1, 2))
            plot = Plot(x, y, length, length * rng.uniform(0.6, 1), heading)
            window, _, distance = terrain.around(plot, 0)
            if 0.1 < (distance == 0).sum() / terrain.z.size < _MOST_COVER:
                break
        terrain.level(plot, float(terrain.z[window][distance == 0].mean()), 0.5)
        self.take(plot, 0)
        self._giants[window] |= distance < 4
        hall = list(solids.hall(plot, terrain.under(plot)[:1], rng))
        bare = replace(hall[0], plot=plot, pitch=0)
        self.solids += hall if rng.random() < 0.6 else [bare]

    def add_road(self) -> None:
        """Add a straight road with cuttings and embankments, bridged over water and hollows."""
        rng, terrain = self.rng, self.terrain
        road = self.plot(3 * terrain.size, log_uniform(3, 26, rng))
        along = np.arange(-road.length / 2, road.length / 2, 2.0)
        x = road.x + along * np.cos(road.heading)
        y = road.y + along * np.sin(road.heading)
        inside = (np.minimum(x, y) > -10) & (np.maximum(x, y) < terrain.size + 10)
        window, _, distance = terrain.around(road, 0)
        if inside.sum() < 6 or self._giants[window][distance < 25].any():
            return
        along, ground = along[inside], terrain.height(x[inside], y[inside])
        wet = terrain.at(terrain.water.astype(np.float32), x[inside], y[inside]) > 0.5
        grade = float(np.clip(np.polyfit(along, ground, 1)[0], -0.12, 0.12))
        height = float(np.median(ground - grade * along)) + rng.choice([0, 0, 0, 1.5, 5, 8, -4])
        if wet.any():
            height = max(height, (ground - grade * along)[wet].max() + rng.uniform(1.2, 3))
        clearance = height + grade * along - ground
        if np.abs(clearance).max() > 25:
            return
        stretches, bank = [road], log_uniform(0.5, 1.3 if np.median(clearance) > 2 else 6, rng)
        shade = log_uniform(0.3, 1.3, rng)
        middle, span = along[clearance.argmax()], log_uniform(15, 300, rng)
        if wet.any():
            middle, span = along[wet][[0, -1]].mean(), np.ptp(along[wet]) + rng.uniform(3, 14)
        elif (low := np.abs(along - middle)[clearance < 2.5]).size:
            span = min(span, 2 * low.min() + 2)
        if wet.any() or (clearance.max() > 4 and rng.random() < 0.7):
            deck, level = road.part(middle, 0, span + 1, road.width), height + grade * middle
            self.solids += solids.bridge(deck, level, grade, SOIL * shade, rng)
            reach = min(np.abs(clearance).max() / bank, 20) * rng.uniform(0, 0.5)
            stretches = [
                road.part(middle + side * (span + road.length) / 2, 0, road.length, road.width)
                for side in (-1, 1)
            ]
            gap = road.part(middle, 0, max(span - 2 * reach, span / 2), terrain.size)
            spared, _, away = terrain.around(gap, 0)
        else:
            spared, away = window, np.ones(distance.shape)
        before = terrain.z.copy()
        for part in stretches:
            shift = ((part.x - road.x + 1j * (part.y - road.y)) * np.exp(-1j * road.heading)).real
            terrain.level(part, height + grade * shift, bank, grade)
        terrain.z[spared][away == 0] = before[spared][away == 0]
        terrain.water &= terrain.z == before
        terrain.shade[window][(distance == 0) & ~terrain.water[window]] = shade
        self.taken[window] |= distance == 0
        self._roads[window] |= (distance == 0) & ~terrain.water[window]

    def add_fence(self) -> None:
        rng = self.rng
        line = self.plot(log_uniform(6, 40, rng), 0.3)
        height = rng.uniform(0.9, 2.3)
        hedge = rng.random() < 0.5
        thickness, cover = rng.uniform(0.1, 0.4), rng.uniform(0.4, 1)
        if not self.take(line, 0.7):
            return
        for along in np.arange(-line.length / 2, line.length / 2, 0.9 if hedge else 4):
            part = line.part(along, 0, 4, thickness)
            if hedge:
                self.trees.append(Tree(part.x, part.y, 0.6 + thickness, height * 1.2, False, 0.97))
            else:
                top = self.terrain.under(part).mean() + height
                self.solids.append(Solid(part, top, code=OTHER, cover=cover))

    def plant(self, per_hectare: np.ndarray, usual_height: float) -> None:
        rng, cell = self.rng, self.terrain.cell
        conifers = rng.choice([0, 0.3, 0.9]) * (usual_height > 3)
        leafy = rng.uniform(0.5, 0.97)
        for spot in np.argwhere(rng.random(per_hectare.shape) < per_hectare * cell * cell / 1e4):
            height = usual_height * rng.uniform(0.45, 1.4)
            conifer = rng.random() < conifers
            radius = height**0.65 * rng.uniform(0.55, 1) * (0.65 if conifer else 1)
            cover = max(leafy, 0.85) if conifer else leafy
            x, y = (spot + rng.random(2)) * cell
            self.trees.append(Tree(x, y, radius, height, conifer, cover))

    def _level_yard(self, plot: Plot, height: float) -> None:
        """Level the ground around a plot, except under what is built already."""
        rim, terrain = self.rng.uniform(1, 10), self.terrain
        yard = plot.part(0, 0, plot.length + rim, plot.width + rim)
        window, _, distance = terrain.around(plot, 30)
        before, others = terrain.z[window].copy(), self.taken[window] & (distance > 2)
        terrain.level(yard, height, log_uniform(0.7, 10, self.rng))
        terrain.z[window][others] = before[others]
