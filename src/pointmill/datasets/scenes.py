"""Made-up landscapes for the survey simulator. Lengths are in metres."""

from dataclasses import dataclass

import numpy as np

from pointmill.config.classes import BUILDING

GROUND, VEGETATION, OTHER = 2, 5, 1


@dataclass(frozen=True)
class Terrain:
    gradient: tuple[float, float]
    waves: np.ndarray  # W x 4: wave numbers along x and y, phase, amplitude

    def height(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        z = 100 + self.gradient[0] * x + self.gradient[1] * y
        for along_x, along_y, phase, amplitude in self.waves:
            z = z + amplitude * np.sin(along_x * x + along_y * y + phase)
        return z


@dataclass(frozen=True)
class Structure:
    """A box with a flat or pitched top: a building, or with code 1 a car."""

    x: float
    y: float
    length: float
    width: float
    height: float  # of the eaves, over the highest ground beneath
    heading: float = 0.0
    pitch: float = 0.0  # gradient of the roof
    hipped: bool = False
    reflectance: float = 0.4
    code: int = BUILDING

    @property
    def radius(self) -> float:
        return float(np.hypot(self.length, self.width)) / 2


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
    """A square from 0 to `size` along both axes."""

    size: float
    terrain: Terrain
    structures: tuple[Structure, ...]
    trees: tuple[Tree, ...]


def random_scene(size: float, rng: np.random.Generator, fixed: tuple[Structure, ...] = ()) -> Scene:
    """Rolling ground with houses, halls, cars, woods and shrubs, placed around any `fixed` ones."""
    hectares = size * size / 1e4
    structures = list(fixed)

    def is_free(x: float, y: float, radius: float) -> bool:
        return all(np.hypot(x - s.x, y - s.y) > s.radius + radius for s in structures)

    for make, per_hectare in ((_hall, 0.5), (_house, 12), (_car, 30)):
        for _ in range(max(1, round(per_hectare * hectares))):
            x, y = rng.uniform(0, size, 2)
            structure = make(x, y, rng)
            if is_free(x, y, structure.radius):
                structures.append(structure)

    woods = rng.uniform(0, size, (max(1, round(hectares)), 1, 2))
    places = np.vstack(
        [
            (woods + rng.normal(0, 12, (len(woods), 30, 2))).reshape(-1, 2),
            rng.uniform(0, size, (round(60 * hectares), 2)),
        ]
    )
    trees = [_tree(x, y, rng) for x, y in places if is_free(x, y, 0.5)]
    return Scene(size, _terrain(rng), tuple(structures), tuple(trees))


def _terrain(rng: np.random.Generator) -> Terrain:
    lengths = np.array([300, 120, 50, 20, 7]) * rng.uniform(0.7, 1.4, 5)
    headings, phases = rng.uniform(0, 2 * np.pi, (2, 5))
    numbers = 2 * np.pi / lengths
    amplitudes = rng.uniform(0.01, 0.07, 5) / numbers
    waves = [numbers * np.cos(headings), numbers * np.sin(headings), phases, amplitudes]
    east, north = rng.normal(0, 0.04, 2)
    return Terrain((east, north), np.column_stack(waves))


def _house(x: float, y: float, rng: np.random.Generator) -> Structure:
    length, width, height, heading, reflectance = rng.uniform(
        [8, 6, 2.5, 0, 0.15], [20, 11, 8, np.pi, 0.7]
    )
    pitch = rng.uniform(0.3, 1) * (rng.random() < 0.75)
    return Structure(x, y, length, width, height, heading, pitch, rng.random() < 0.4, reflectance)


def _hall(x: float, y: float, rng: np.random.Generator) -> Structure:
    length, width, height, heading = rng.uniform([25, 15, 5, 0], [50, 30, 14, np.pi])
    return Structure(x, y, length, width, height, heading, reflectance=rng.uniform(0.15, 0.7))


def _car(x: float, y: float, rng: np.random.Generator) -> Structure:
    length, width, height, heading = rng.uniform([3.8, 1.7, 1.2, 0], [5, 1.9, 1.7, np.pi])
    return Structure(x, y, length, width, height, heading, 0.2, True, rng.uniform(0.1, 0.8), OTHER)


def _tree(x: float, y: float, rng: np.random.Generator) -> Tree:
    if rng.random() < 0.35:  # a shrub
        return Tree(x, y, rng.uniform(0.7, 2), rng.uniform(0.8, 2.5), False, rng.uniform(0.7, 0.95))
    height, conifer = rng.uniform(5, 24), rng.random() < 0.3
    radius = height * rng.uniform(0.2, 0.35) * (0.6 if conifer else 1)
    return Tree(x, y, radius, height, conifer, rng.uniform(0.6, 0.95))
