"""Simulated scenes: terrain, with roads, buildings and plants placed on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pointmill.datasets.simulated import solids
from pointmill.datasets.simulated.lines import power_line
from pointmill.datasets.simulated.site import Maker, Scene, Site
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import (
    Landform,
    Rng,
    log_uniform,
    patches,
    shape_terrain,
)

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


def random_scene(
    size: float,
    rng: Rng,
    style: Style | None = None,
    fixed: Sequence[Solid] = (),
    extras: Sequence[Callable[[Site], None]] = (),
) -> Scene:
    """Generate a square scene from 0 to `size`. The ground under `fixed` solids is at height 0.

    Each of `extras` has the first choice of the land.
    """
    style, hectares = style or Style(), size * size / 1e4
    site = Site(shape_terrain(size, style.land, rng), rng)
    for solid in fixed:
        site.terrain.z -= site.terrain.under(solid.plot).mean()
        site.terrain.level(solid.plot, 0, 0.2)
        site.take(solid.plot, 2)
        site.solids.append(solid)
    for extra in extras:
        extra(site)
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
        power_line(site)

    axis, fertile = site.terrain.axis, (1 - 0.8 * site.terrain.rock) * ~site.taken
    woods = patches(axis, 70, style.woods, rng) * bool(style.woods)
    site.plant(fertile * woods * style.wood_trees, style.tree_height)
    site.plant(fertile * style.lone_trees, style.tree_height * 0.8)
    site.plant((0.2 * ~site.taken + fertile * (0.8 + woods)) * style.shrubs, 1.8)
    scrub = patches(axis, 35, style.scrub, rng) * fertile * log_uniform(0.5, 3, rng)
    return site.scene(scrub if style.scrub else None)
