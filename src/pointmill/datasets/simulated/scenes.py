"""Simulated scenes: terrain, with roads, buildings and plants placed on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from pointmill.config.classes import BUILDING, OTHER
from pointmill.datasets.simulated.terrain import (
    Landform,
    Plot,
    Rng,
    Terrain,
    log_uniform,
    patches,
    shape_terrain,
)

# Buildings and vehicles as convex solids. Each maker takes a plot and its ground heights.

Roof = Literal["gable", "hip", "shed"]

_FOUNDATION = -1e4
# Which way each face of a roof falls, along the plot and across it.
_FALLS: dict[Roof, list[complex]] = {"gable": [1j, -1j], "hip": [1j, -1j, 1, -1], "shed": [1j]}


@dataclass(frozen=True)
class Solid:
    """A convex solid with vertical walls, a floor and a roof."""

    plot: Plot
    eaves: float  # a height, as is `floor`
    pitch: float = 0.0  # gradient of the roof
    roof: Roof = "gable"
    code: int = BUILDING
    reflectance: float = 0.4
    floor: float = _FOUNDATION
    grade: float = 0.0  # gradient of both floor and roof along the plot
    cover: float = 1.0  # the fraction of pulses that it stops

    @property
    def top(self) -> float:
        return self.eaves + self.pitch * self.plot.width + abs(self.grade) * self.plot.length / 2

    def faces(self) -> np.ndarray:
        """The half-spaces a x + b y + c z <= d as rows, with x and y from the plot's centre."""
        plot, turn = self.plot, np.exp(1j * self.plot.heading)
        half = {1: plot.length / 2, -1: plot.length / 2, 1j: plot.width / 2, -1j: plot.width / 2}
        rows = [(side, 0, distance) for side, distance in half.items()]
        rows += [
            (self.pitch * fall - self.grade, 1, self.eaves + self.pitch * half[fall])
            for fall in _FALLS[self.roof]
        ]
        rows.append((self.grade, -1, -self.floor))
        return np.array([((n * turn).real, (n * turn).imag, c, d) for n, c, d in rows])


def house(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    """A house with random annexes. On a slope its uphill eaves may nearly touch the ground."""
    storeys = rng.choice([1, 2, 3], p=[0.5, 0.38, 0.12])
    eaves = max(ground.mean() + storeys * rng.uniform(2.3, 3.1), ground.max() + 0.8)
    pitch = log_uniform(0.15, 1.2, rng) * (rng.random() < 0.8)
    roof: Roof = ("gable", "gable", "gable", "hip", "hip", "shed")[rng.integers(6)]
    main = Solid(
        plot, eaves, pitch / (3 if roof == "shed" else 1), roof, reflectance=_reflectance(rng)
    )
    yield main
    length, width = plot.length, plot.width
    if rng.random() < 0.45:  # a wing
        place = rng.uniform(-0.3, 0.3) * length, rng.choice([-0.45, 0.45]) * width
        wing = plot.part(
            *place, width * rng.uniform(0.9, 1.3), width * rng.uniform(0.5, 0.9), np.pi / 2
        )
        yield replace(main, plot=wing, eaves=max(eaves - rng.uniform(0, 2), ground.max() + 1))
    if rng.random() < 0.4:  # a garage
        garage = plot.part(length / 2 + 1.5, 0, rng.uniform(3, 6), width * rng.uniform(0.5, 1))
        yield Solid(
            garage, ground.max() + rng.uniform(2, 3), 0.1, "shed", reflectance=_reflectance(rng)
        )
    for _ in range(rng.integers(3)):  # dormers and chimneys
        along, across = rng.uniform(-0.3, 0.3, 2) * [length, width]
        rise = main.pitch * (width / 2 - abs(across)) + rng.uniform(0.4, 1.2)
        yield Solid(plot.part(along, across, *rng.uniform(0.6, 2.5, 2)), eaves + rise)


def shed(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    eaves = ground.mean() + rng.uniform(2, 3)
    yield Solid(plot, eaves, rng.uniform(0, 0.5), reflectance=_reflectance(rng))


def hall(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    """A hall with a flat or low roof or several ridges, and machinery and taller parts on top."""
    eaves, reflectance = ground.max() + log_uniform(3.5, 16, rng), _reflectance(rng)
    bays = 1 if rng.random() < 0.6 else max(1, round(plot.width / rng.uniform(6, 25)))
    width = plot.width / bays
    pitch = min(log_uniform(0.03, 0.4, rng), 8 / width) * (bays > 1 or rng.random() < 0.45)
    roof: Roof = "shed" if bays > 1 and rng.random() < 0.3 else "gable"
    for bay in range(bays):
        part = plot.part(0, (bay + 0.5) * width - plot.width / 2, plot.length, width)
        yield Solid(part, eaves, pitch, roof, reflectance=reflectance)
    yield from _rooftop_structures(plot, eaves + pitch * width / 2, rng)


def tower(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    eaves = ground.max() + log_uniform(12, 90, rng)
    yield Solid(
        plot,
        eaves,
        rng.uniform(0.3, 2) * (rng.random() < 0.2),
        "hip",
        reflectance=_reflectance(rng),
    )
    yield from _rooftop_structures(plot, eaves, rng)


def block(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    """A block of town houses, wall to wall around a yard."""
    usual = ground.mean() + log_uniform(6, 22, rng)
    depth = rng.uniform(8, 14)
    pitched = rng.random()
    for turn in range(4):
        length, width = (plot.length, plot.width)[:: -1 if turn % 2 else 1]
        street = plot.part(0, 0, 0, 0, turn * np.pi / 2)
        houses = max(1, int(length / log_uniform(6, 30, rng)))
        for number in range(houses * (rng.random() < 0.9)):
            along = (number + 0.5) * length / houses - length / 2
            part = street.part(along, (width - depth) / 2, length / houses, depth)
            eaves = max(usual + rng.normal(0, 1.5), ground.max() + 2.5)
            pitch = rng.uniform(0.3, 1.1) * (rng.random() < pitched)
            yield Solid(part, eaves, pitch, reflectance=_reflectance(rng))
            if rng.random() < 0.4:
                rear = part.part(0, -depth / 2 - 2, part.length * rng.uniform(0.4, 1), 4.1)
                yield Solid(
                    rear, ground.max() + log_uniform(2.5, 8, rng), reflectance=_reflectance(rng)
                )


def vehicle(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    base, lorry = float(ground.mean()), plot.length > 5.2
    body = Solid(plot, base + rng.uniform(0.75, 1), code=OTHER, reflectance=_reflectance(rng))
    yield replace(body, eaves=base + rng.uniform(2, 3.6) if lorry else body.eaves, floor=base + 0.3)
    if not lorry:
        cabin = plot.part(-0.3, 0, plot.length * rng.uniform(0.45, 0.65), plot.width * 0.85)
        yield replace(body, plot=cabin, eaves=base + rng.uniform(1.3, 1.7), pitch=0.15, roof="hip")


def _rooftop_structures(plot: Plot, roof: float, rng: Rng) -> Iterator[Solid]:
    for _ in range(rng.integers(2 + int(plot.radius / 4)) * (rng.random() < 0.7)):
        along, across = rng.uniform(-0.35, 0.35, 2) * [plot.length, plot.width]
        length, width = (log_uniform(1, 0.3 * side, rng) for side in (plot.length, plot.width))
        part = plot.part(along, across, length, width)
        yield Solid(part, roof + log_uniform(0.5, 5, rng), reflectance=_reflectance(rng))


def _reflectance(rng: Rng) -> float:
    return log_uniform(0.1, 0.8, rng)


# Simulated scenes: terrain, with roads, buildings and plants placed on it.

Maker = Callable[[Plot, np.ndarray, Rng], Iterator[Solid]]

# In order of placing: the range of lengths, and of widths.
_SIZES: dict[str, tuple[Maker, tuple[float, float], tuple[float, float]]] = {
    "halls": (hall, (25, 170), (14, 120)),
    "blocks": (block, (35, 90), (28, 60)),
    "towers": (tower, (14, 60), (11, 24)),
    "houses": (house, (8, 22), (6, 12)),
    "sheds": (shed, (3, 8), (2.5, 5)),
    "lorries": (vehicle, (5.3, 14), (2, 2.5)),
    "cars": (vehicle, (3.7, 5), (1.7, 1.9)),
}
_VILLAGE = {"halls": 0.2, "houses": 12, "cars": 30}
_SETTLEMENTS: list[dict[str, float]] = [
    {},
    {"houses": 1, "sheds": 1, "halls": 0.1, "cars": 1},
    {"houses": 16, "sheds": 8, "cars": 25, "halls": 0.1, "lorries": 1},
    {"blocks": 4, "towers": 1, "halls": 0.3, "houses": 15, "sheds": 8, "cars": 50, "lorries": 3},
    {"halls": 2.5, "towers": 0.4, "houses": 2, "cars": 40, "lorries": 10},
]


@dataclass(frozen=True)
class Style:
    """The parameters of a random scene. The default is a gentle village.

    Counts are per hectare, and include the objects that will find no room.
    """

    land: Landform = field(default_factory=Landform)
    built: dict[str, float] = field(default_factory=_VILLAGE.copy)
    roads: int = 0  # in all, as are the power lines
    power_lines: int = 0
    fences: float = 0  # and hedges
    woods: float = 0.15  # the fraction of the area
    wood_trees: float = 200
    lone_trees: float = 35
    tree_height: float = 15
    shrubs: float = 25
    scrub: float = 0  # the fraction of the area under brush or crops

    @classmethod
    def draw(cls, rng: Rng) -> "Style":
        kind = rng.choice(len(_SETTLEMENTS), p=[0.3, 0.2, 0.22, 0.14, 0.14])
        relief = (
            rng.uniform(0.05, 1)
            if kind == 0
            else log_uniform(0.015, 0.7 if kind < 3 else 0.25, rng)
        )
        busy = log_uniform(0.5, 1.6, rng)
        green = rng.random() < (0.85 if kind else 0.7)
        return cls(
            Landform.draw(relief, rng),
            {name: count * busy for name, count in _SETTLEMENTS[kind].items()},
            roads=int(rng.integers(4 if kind else 2)),
            power_lines=int(rng.random() < 0.2),
            fences=rng.uniform(0, 8) * min(kind, 2),
            woods=rng.uniform(0, 1 if kind < 2 else 0.3) * green * (rng.random() < 0.75),
            wood_trees=log_uniform(80, 450, rng),
            lone_trees=log_uniform(2, 60, rng) * green,
            tree_height=log_uniform(6, 28, rng),
            shrubs=log_uniform(3, 120, rng) * green,
            scrub=rng.uniform(0, 0.7 if kind < 2 else 0.25) * green * (rng.random() < 0.5),
        )

    @classmethod
    def rugged(cls, rng: Rng) -> "Style":
        """Draw a style of crags, quarries and coasts, where little grows and few live."""
        land = replace(
            Landform.draw(rng.uniform(0.1, 1.1), rng),
            rock=rng.uniform(0.5, 1) * (rng.random() < 0.8),
            cliff=log_uniform(3, 35, rng) * (rng.random() < 0.8),
            sea=rng.random() < 0.35,
        )
        plants = log_uniform(0.05, 1, rng)
        usual = cls.draw(rng)
        thinned = {name: getattr(usual, name) * plants for name in ("woods", "lone_trees", "scrub")}
        return replace(usual, land=land, built=_SETTLEMENTS[1], fences=0, **thinned)


@dataclass(frozen=True)
class Tree:
    x: float
    y: float
    radius: float
    height: float
    conifer: bool
    cover: float  # the chance that a pulse through the crown hits it


@dataclass(frozen=True)
class Scene:
    """The terrain and the objects that a scanner sees."""

    terrain: Terrain
    solids: Sequence[Solid] = ()
    trees: Sequence[Tree] = ()
    scrub: np.ndarray | None = None  # its height, on the terrain's grid


def random_scene(
    size: float, rng: Rng, style: Style | None = None, fixed: Sequence[Solid] = ()
) -> Scene:
    """Generate a square scene from 0 to `size`. The ground under `fixed` solids is at height 0."""
    style, hectares = style or Style(), size * size / 1e4
    site = _Site(shape_terrain(size, style.land, rng), rng)
    for solid in fixed:
        site.terrain.z -= site.terrain.under(solid.plot).mean()
        site.terrain.level(solid.plot, 0, 0.2)
        site.take(solid.plot, 2)
        site.solids.append(solid)
    for _ in range(style.roads):
        site.add_road()
    for name, (make, lengths, widths) in _SIZES.items():
        for _ in range(rng.poisson(style.built.get(name, 0) * hectares)):
            length = log_uniform(*lengths, rng)
            site.build(make, site.plot(length, min(log_uniform(*widths, rng), length)))
    for _ in range(rng.poisson(style.fences * hectares)):
        site.add_fence()
    for _ in range(style.power_lines):
        site.add_power_line()

    axis, fertile = site.terrain.axis, (1 - 0.8 * site.terrain.rock) * ~site.taken
    woods = patches(axis, 70, style.woods, rng) * bool(style.woods)
    site.plant(fertile * woods * style.wood_trees, style.tree_height)
    site.plant(fertile * style.lone_trees, style.tree_height * 0.8)
    site.plant((0.2 * ~site.taken + fertile * (0.8 + woods)) * style.shrubs, 1.8)
    scrub = patches(axis, 35, style.scrub, rng) * fertile * log_uniform(0.5, 3, rng)
    return Scene(site.terrain, site.solids, site.trees, scrub if style.scrub else None)


class _Site:
    """A scene under construction, with a mask of the ground that is taken."""

    def __init__(self, terrain: Terrain, rng: Rng) -> None:
        self.terrain = terrain
        self._rng = rng
        self._grain = rng.uniform(0, np.pi)
        self.taken = terrain.water.copy()
        self._roads = np.zeros_like(terrain.water)
        self.solids: list[Solid] = []
        self.trees: list[Tree] = []

    def plot(self, length: float, width: float) -> Plot:
        """A plot at a random position, mostly square to its neighbours."""
        rng = self._rng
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
        rng, terrain, parked = self._rng, self.terrain, make is vehicle
        ground = terrain.under(plot)
        steep = np.ptp(ground) > (0.8 if parked else 14)
        if steep or not self.take(plot, 0.4 if parked else 2.5, parked):
            return
        if not parked and (np.ptp(ground) > 4 or rng.random() < 0.5):
            self._level_yard(plot, ground[0])
        self.solids += make(plot, terrain.under(plot), rng)

    def add_road(self) -> None:
        """Add a straight road, with cuttings, embankments and a bridge where it runs high."""
        rng, terrain = self._rng, self.terrain
        road = self.plot(3 * terrain.size, log_uniform(3.5, 22, rng))
        along = np.arange(-road.length / 2, road.length / 2, 4.0)
        x = road.x + along * np.cos(road.heading)
        y = road.y + along * np.sin(road.heading)
        inside = (np.minimum(x, y) > -10) & (np.maximum(x, y) < terrain.size + 10)
        if inside.sum() < 3:
            return
        along, ground = along[inside], terrain.height(x[inside], y[inside])
        grade = float(np.clip(np.polyfit(along, ground, 1)[0], -0.12, 0.12))
        height = float(np.median(ground - grade * along)) + rng.choice([0, 0, 1.5, 4, 7, -4])
        clearance = height + grade * along - ground
        if np.abs(clearance).max() > 25:
            return
        stretches, bank = [road], log_uniform(0.5, 1.3 if np.median(clearance) > 2 else 6, rng)
        if clearance.max() > 4 and rng.random() < 0.7:
            middle, span = along[clearance.argmax()], log_uniform(15, 80, rng)
            deck, level = road.part(middle, 0, span + 1, road.width), height + grade * middle
            self.solids.append(Solid(deck, level, code=OTHER, floor=level - 1, grade=grade))
            stretches = [
                road.part(middle + side * (span + road.length) / 2, 0, road.length, road.width)
                for side in (-1, 1)
            ]
        for part in stretches:
            shift = ((part.x - road.x + 1j * (part.y - road.y)) * np.exp(-1j * road.heading)).real
            terrain.level(part, height + grade * shift, bank, grade)
        window, _, distance = terrain.around(road, 0)
        self.taken[window] |= distance == 0
        self._roads[window] |= distance == 0

    def add_fence(self) -> None:
        rng = self._rng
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

    def add_power_line(self) -> None:
        line, height = self.plot(0, 0), log_uniform(7, 35, self._rng)
        span = 6 * height
        poles = [line.part(n * span, 0, 0.5, 0.5) for n in range(-3, 4)]
        tops = [self.terrain.under(pole)[0] + height for pole in poles]
        for pole, top, following in zip(poles, tops, tops[1:], strict=False):
            self.solids.append(Solid(pole, top, code=OTHER))
            level, grade = (top + following) / 2, (following - top) / span
            for across in (-0.12 * height, 0, 0.12 * height):
                wire = pole.part(span / 2, across, span, 0.2)
                self.solids.append(
                    Solid(wire, level, code=OTHER, floor=level - 0.1, grade=grade, cover=0.6)
                )

    def plant(self, per_hectare: np.ndarray, usual_height: float) -> None:
        rng, cell = self._rng, self.terrain.cell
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
        rim, terrain = self._rng.uniform(1, 10), self.terrain
        yard = plot.part(0, 0, plot.length + rim, plot.width + rim)
        window, _, distance = terrain.around(plot, 30)
        before, others = terrain.z[window].copy(), self.taken[window] & (distance > 2)
        terrain.level(yard, height, log_uniform(0.7, 10, self._rng))
        terrain.z[window][others] = before[others]
