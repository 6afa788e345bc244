"""Simulated scenes: terrain, with roads, buildings and plants placed on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pointmill.config.classes import OTHER
from pointmill.datasets.simulated import solids
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import (
    SOIL,
    Landform,
    Plot,
    Rng,
    Terrain,
    log_uniform,
    patches,
    shape_terrain,
)

Maker = Callable[[Plot, np.ndarray, Rng], Iterator[Solid]]

# In order of placing: the range of lengths, and of widths.
_SIZES: dict[str, tuple[Maker, tuple[float, float], tuple[float, float]]] = {
    "courtyards": (solids.courtyard, (22, 200), (20, 160)),
    "halls": (solids.hall, (25, 170), (14, 120)),
    "car_parks": (solids.car_park, (25, 120), (20, 70)),
    "blocks": (solids.block, (35, 90), (28, 60)),
    "quarters": (solids.quarter, (18, 70), (14, 40)),
    "towers": (solids.tower, (14, 60), (11, 24)),
    "houses": (solids.house, (8, 22), (6, 12)),
    "barns": (solids.barn, (6, 45), (4, 20)),
    "kiosks": (solids.kiosk, (3.5, 9), (3.5, 9)),
    "sheds": (solids.shed, (3, 8), (2.5, 5)),
    "lorries": (solids.vehicle, (5.3, 14), (2, 2.5)),
    "cars": (solids.vehicle, (3.7, 5), (1.7, 1.9)),
}
_MOST_COVER = 0.88  # of a scene, by one roof; with no ground in sight, it might be a field
_VILLAGE = {"halls": 0.2, "houses": 12, "cars": 30}
_SETTLEMENTS: list[dict[str, float]] = [
    {},
    {"houses": 1, "sheds": 1, "barns": 0.5, "halls": 0.1, "cars": 1},
    {"houses": 16, "sheds": 8, "barns": 1, "kiosks": 2, "cars": 25, "halls": 0.1, "lorries": 1},
    {"quarters": 14, "houses": 25, "sheds": 15, "barns": 2, "kiosks": 3, "halls": 0.1, "cars": 30},
    {"blocks": 4, "courtyards": 0.4, "towers": 1, "halls": 0.3, "houses": 15, "sheds": 8}
    | {"car_parks": 0.2, "kiosks": 4, "cars": 50, "lorries": 3},
    {"halls": 2.5, "courtyards": 0.15, "car_parks": 0.3, "barns": 1, "towers": 0.4, "houses": 2}
    | {"kiosks": 4, "cars": 40, "lorries": 10},
]


@dataclass(frozen=True)
class Style:
    """The parameters of a random scene. The default is a gentle village.

    Counts are per hectare, and include the objects that will find no room.
    """

    land: Landform = field(default_factory=Landform)
    built: dict[str, float] = field(default_factory=_VILLAGE.copy)
    giants: int = 0  # halls hundreds of metres wide, in all, as are roads and power lines
    roads: int = 0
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
        kind = rng.choice(len(_SETTLEMENTS), p=[0.2, 0.18, 0.2, 0.14, 0.14, 0.14])
        relief = (
            rng.uniform(0.05, 1)
            if kind == 0
            else log_uniform(0.004, (0.7, 0.7, 0.4, 0.2, 0.2)[kind - 1], rng)
        )
        busy = log_uniform(0.5, 1.6, rng)
        tree_height = log_uniform(6, 28 if kind else 55, rng)
        green = rng.random() < (0.85 if kind else 0.7)
        return cls(
            Landform.draw(relief, rng),
            {name: count * busy for name, count in _SETTLEMENTS[kind].items()},
            roads=int(rng.integers(4 if kind else 2)),
            power_lines=int(rng.random() < 0.2),
            fences=rng.uniform(0, 8) * min(kind, 2),
            woods=rng.uniform(0, 1 if kind < 2 else 0.3) * green * (rng.random() < 0.75),
            wood_trees=log_uniform(80, 450, rng) * min(20 / tree_height, 1),
            lone_trees=log_uniform(2, 60, rng) * green,
            tree_height=tree_height,
            shrubs=log_uniform(3, 120, rng) * green,
            scrub=rng.uniform(0, 0.7 if kind < 2 else 0.25) * green * (rng.random() < 0.5),
        )

    @classmethod
    def town(cls, rng: Rng) -> "Style":
        """Draw a style that is densely built."""
        land = replace(Landform.draw(log_uniform(0.005, 0.3, rng), rng), rock=0, cliff=0, sea=False)
        usual, busy = cls.draw(rng), log_uniform(1, 3, rng)
        built = {name: n * busy for name, n in _SETTLEMENTS[rng.choice([2, 3, 3, 4])].items()}
        woods, fences = usual.woods / 3, rng.uniform(0, 25)
        return replace(usual, land=land, built=built, woods=woods, fences=fences, tree_height=12)

    @classmethod
    def waterside(cls, rng: Rng) -> "Style":
        """Draw a style of low land along a river, a lake or the sea, with roads to cross it."""
        river = log_uniform(5, 90, rng) * (rng.random() < 0.7)
        land = Landform(log_uniform(0.003, 0.25, rng), sea=not river, river=river)
        return replace(cls.draw(rng), land=land, roads=int(rng.integers(1, 5)))

    @classmethod
    def industrial(cls, rng: Rng) -> "Style":
        """Draw a style with a roof that is wider than any tile."""
        usual, land = cls.draw(rng), Landform(log_uniform(0.002, 0.04, rng))
        built = {name: count * rng.random() for name, count in _SETTLEMENTS[-1].items()}
        return replace(usual, land=land, built=built, giants=1, woods=usual.woods / 4)

    @classmethod
    def plain(cls, rng: Rng) -> "Style":
        """Draw a style of paved or levelled land with little on it, which looks much like water."""
        usual, busy = cls.draw(rng), rng.random() ** 3
        return cls(
            Landform(log_uniform(0.001, 0.05, rng) * (rng.random() < 0.4), plane=True),
            {name: count * busy for name, count in (usual.built | {"courtyards": 2}).items()},
            giants=int(rng.random() < 0.7),
            woods=0,
            lone_trees=usual.lone_trees * busy,
            shrubs=0,
        )

    @classmethod
    def forest(cls, rng: Rng) -> "Style":
        """Draw a style of closed forest over thick undergrowth, where little ground is seen."""
        height = log_uniform(10, 50, rng)
        return cls(
            replace(Landform.draw(rng.uniform(0.05, 0.9), rng), terraces=0, sea=False),
            {},
            woods=rng.uniform(0.8, 1),
            wood_trees=log_uniform(200, 500, rng) * min(20 / height, 1),
            tree_height=height,
            shrubs=log_uniform(80, 700, rng),
            scrub=rng.uniform(0.2, 0.9),
        )

    @classmethod
    def park(cls, rng: Rng) -> "Style":
        """Draw a style of huts, shelters and slim towers that stand among trees."""
        built = {"kiosks": 30, "sheds": 12, "barns": 3, "houses": 4, "halls": 0.2, "cars": 15}
        return cls(
            Landform(log_uniform(0.01, 0.25, rng)),
            {name: count * log_uniform(0.5, 1.5, rng) for name, count in built.items()},
            fences=rng.uniform(0, 10),
            woods=rng.uniform(0, 0.4),
            lone_trees=log_uniform(30, 200, rng),
            tree_height=log_uniform(4, 18, rng),
            shrubs=log_uniform(20, 200, rng),
        )

    @classmethod
    def quarried(cls, rng: Rng) -> "Style":
        """Draw a style of benches, cuttings and embankments, with buildings between them."""
        land = Landform(
            log_uniform(0.08, 0.6, rng),
            rock=rng.uniform(0.3, 1) * (rng.random() < 0.5),
            terraces=log_uniform(1.5, 18, rng) * (rng.random() < 0.8),
            cliff=log_uniform(3, 25, rng) * (rng.random() < 0.6),
        )
        usual = cls.draw(rng)
        return replace(usual, land=land, roads=int(rng.integers(5)), woods=usual.woods / 2)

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
    for _ in range(style.giants):
        site.add_giant()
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
        self._giants = np.zeros_like(terrain.water)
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
        rng, terrain, parked = self._rng, self.terrain, make is solids.vehicle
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
        rng, terrain = self._rng, self.terrain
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
        rng, terrain = self._rng, self.terrain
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
        """Add a line of poles or pylons, with conductors on one to three tiers."""
        rng, terrain = self._rng, self.terrain
        line, height = self.plot(0, 0), log_uniform(7, 45, rng)
        span, tiers = rng.uniform(4, 8) * height, 1 + int(rng.integers(3) * (height > 14))
        arm, gauge = rng.uniform(0.06, 0.25) * height, log_uniform(0.06, 0.3, rng)
        offsets, sag = np.linspace(-arm, arm, rng.integers(2, 5)), rng.uniform(0.05, 0.3) * height
        first = rng.uniform(-4, -3)
        places = [line.part((first + n) * span, 0, 0.02 * height, 0.02 * height) for n in range(8)]
        places = [
            p for p in places if abs(p.x - line.x + 1j * (p.y - line.y)) < terrain.size + span
        ]
        tops = [terrain.under(place)[0] + height for place in places]
        for pole, top, following in zip(places, tops, tops[1:], strict=False):
            lattice = replace(pole, length=0.08 * height, width=0.08 * height)
            self.solids.append(Solid(lattice if tiers > 1 else pole, top, code=OTHER, cover=0.6))
            for drop in 0.14 * height * np.arange(tiers):
                beam, level = pole.part(0, 0, pole.length, 2 * arm), top - drop
                self.solids.append(Solid(beam, level + 0.3, code=OTHER, floor=level, cover=0.6))
                for across in offsets:
                    way = pole.part(span / 2, across, span, gauge)
                    self.solids += solids.wire(way, (level, following - drop), sag, rng)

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
