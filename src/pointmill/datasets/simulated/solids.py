"""Buildings, vehicles and bridges as convex solids. A maker takes a plot and its ground heights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from pointmill.config.classes import BRIDGE, BUILDING, OTHER, WIRE
from pointmill.datasets.simulated.terrain import Plot, Rng, log_uniform

Roof = Literal["gable", "hip", "shed"]

_FOUNDATION = -1e4
_WIRE_PIECES = 10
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
    roughness: float = 0.0  # the spread of its echoes in depth
    sheer: float = 0.0  # the fraction of those pulses that go on, as through glass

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


def barn(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    """A roof with no walls, under which slanting pulses reach the ground."""
    eaves = ground.max() + log_uniform(2.2, 7, rng)
    pitch = log_uniform(0.1, 0.9, rng) * (rng.random() < 0.7)
    yield Solid(plot, eaves, pitch, reflectance=_reflectance(rng), floor=eaves - 0.1)


def kiosk(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    """A hut with a pointed roof, an open shelter, or a slim tower or tank that may be on legs."""
    plot, tall = replace(plot, width=plot.length * rng.uniform(0.8, 1)), rng.random() < 0.35
    eaves = ground.max() + (log_uniform(5, 28, rng) if tall else rng.uniform(2, 3.2))
    pitch = rng.uniform(0.15, 1.1) * (rng.random() < (0.4 if tall else 0.8))
    floor = eaves - (rng.uniform(2, 4) if tall else 0.1) if rng.random() < 0.5 else _FOUNDATION
    hut = Solid(plot, eaves, pitch, "hip", reflectance=_reflectance(rng), floor=floor)
    yield hut
    if rng.random() < 0.5:  # eight corners look round
        yield replace(hut, plot=plot.part(0, 0, plot.length, plot.width, np.pi / 4))


def car_park(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    """A flat roof with cars on it."""
    roof = ground.max() + log_uniform(3, 20, rng)
    yield Solid(plot, roof, reflectance=_reflectance(rng))
    yield from _traffic(plot, roof, 0, rng)


def courtyard(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    """Four wings that close a yard. Those of a wide one may be stands around a pitch."""
    eaves, reflectance = ground.max() + log_uniform(3, 24, rng), _reflectance(rng)
    depth = min(log_uniform(7, 35, rng), 0.42 * plot.width)
    pitch = min(rng.uniform(0.2, 1), 12 / depth) * (rng.random() < 0.5)
    roof: Roof = "gable"
    if plot.width > 80 and rng.random() < 0.5:
        eaves, pitch, roof = ground.max() + rng.uniform(1, 3), rng.uniform(0.3, 0.6), "shed"
    for turn in range(4):
        length, width = (plot.length, plot.width)[:: -1 if turn % 2 else 1]
        wing = plot.part(0, 0, 0, 0, turn * np.pi / 2).part(0, (depth - width) / 2, length, depth)
        yield Solid(wing, eaves, pitch, roof, reflectance=reflectance)


def quarter(plot: Plot, ground: np.ndarray, rng: Rng) -> Iterator[Solid]:
    """Small houses of uneven height, packed wall to wall or along narrow alleys."""
    side, pitched, tallest = log_uniform(4, 10, rng), rng.random(), rng.uniform(3.5, 10)
    corners = np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)])
    for along in np.arange(side - plot.length, plot.length - side, 2 * side) / 2:
        for across in np.arange(side - plot.width, plot.width - side, 2 * side) / 2:
            if rng.random() < 0.9:
                length, width = side * rng.uniform(0.75, 1.25, 2)
                part = plot.part(along, across, length, width, rng.normal(0, 0.05))
                weights = (1 + corners * [2 * along / plot.length, 2 * across / plot.width]).prod(1)
                eaves = weights @ ground[1:] / 4 + rng.uniform(2.6, tallest)
                pitch = log_uniform(0.1, 0.7, rng) * (rng.random() < pitched)
                roof: Roof = "gable" if rng.random() < 0.7 else "hip"
                yield Solid(part, eaves, pitch, roof, reflectance=_reflectance(rng))


def bridge(deck: Plot, level: float, grade: float, reflectance: float, rng: Rng) -> Iterator[Solid]:
    """A deck with its traffic and, on most, parapets."""
    floor = level - rng.uniform(0.4, 1.5)
    slab = Solid(deck, level, code=BRIDGE, reflectance=reflectance, floor=floor, grade=grade)
    yield slab
    if rng.random() < 0.7:
        top, cover = level + rng.uniform(0.6, 1.2), rng.uniform(0.2, 1)
        for side in (-1, 1):
            parapet = deck.part(0, side * deck.width / 2, deck.length, 0.3)
            yield replace(slab, plot=parapet, eaves=top, cover=cover)
    yield from _traffic(deck, level, grade, rng)


def wire(span: Plot, heights: tuple[float, float], sag: float, rng: Rng) -> Iterator[Solid]:
    """A conductor that hangs along a plot, as straight pieces."""
    along = np.linspace(-0.5, 0.5, _WIRE_PIECES + 1)
    z = np.mean(heights) + along * (heights[1] - heights[0]) - sag * (1 - 4 * along**2)
    length, reflectance = span.length / _WIRE_PIECES, log_uniform(0.03, 0.4, rng)
    for start, (first, last) in zip(along, pairwise(z), strict=False):
        piece = span.part(start * span.length + length / 2, 0, length, span.width)
        level, grade = (first + last) / 2, (last - first) / length
        yield Solid(piece, level, 0, "gable", WIRE, reflectance, level - 0.03, grade, cover=0.7)


def _traffic(plot: Plot, level: float, grade: float, rng: Rng) -> Iterator[Solid]:
    for _ in range(int(plot.length * plot.width / 60 * rng.random() ** 3) * (plot.width > 5)):
        along, across = rng.uniform(-0.4, 0.4, 2) * [plot.length, plot.width]
        car = plot.part(along, across, rng.uniform(3.7, 5), 1.8)
        yield from vehicle(car, np.array([level + grade * along]), rng)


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
