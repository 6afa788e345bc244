"""Simulated overhead lines: on pylons, along streets and over railways."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from pointmill.config.classes import OTHER, PYLON
from pointmill.datasets.simulated import solids
from pointmill.datasets.simulated.site import Site, Strut
from pointmill.datasets.simulated.terrain import Plot, Rng, log_uniform

_CORNERS = np.array([(1, 1, 0), (1, -1, 0), (-1, -1, 0), (-1, 1, 0)])
_UP = np.array([0, 0, 1.0])

Bar = tuple[np.ndarray, np.ndarray]  # its ends: along the line, across it, and up


def power_line(site: Site) -> None:
    """Add a line of lattice or tubular pylons, with conductors on one to three tiers."""
    rng = site.rng
    height, is_lattice = log_uniform(15, 75, rng), rng.random() < 0.9
    foot, waist = rng.uniform(0.05, 0.13) * height, rng.uniform(0.015, 0.035) * height
    tiers = height * (
        rng.uniform(0.78, 0.95) - rng.uniform(0.11, 0.18) * np.arange(rng.integers(1, 4))
    )
    arms = height * rng.uniform(0.09, 0.26) * rng.uniform(0.7, 1.25, len(tiers))
    drop = rng.uniform(0.02, 0.07) * height  # of an insulator
    hangs = [(0.0, height)] * (rng.random() < 0.8)
    bars = list(_lattice(height, foot, waist, tiers[-1], rng) if is_lattice else _tube(height))
    for level, arm in zip(tiers, arms, strict=True):
        for side in (-1, 1):
            bars += _arm(level, side * arm, waist * is_lattice, rng.uniform(0.02, 0.06) * height)
            hangs += [(side * arm * share, level - drop) for share in (1, 0.55)[: 1 + (arm > 9)]]
    bars += [(np.array([0, y, z]), np.array([0, y, z + drop])) for y, z in hangs if y]
    gauge = log_uniform(0.08, 0.45, rng)
    for place in _supports(site, rng.uniform(3.5, 8) * height, hangs, 0.22 * tiers[-1]):
        site.take(place.part(0, 0, 2 * foot, 2 * foot), 0)
        _erect(site, place, bars, gauge, PYLON)


def street_wires(site: Site) -> None:
    """Add lines of low poles, with a few thin wires that pass among whatever is there."""
    rng = site.rng
    for _ in range(site.count(2)):
        height, arm = rng.uniform(6, 12.5), rng.uniform(0.3, 1.3)
        across = np.linspace(-arm, arm, rng.integers(1, 5))
        hangs = [(y, height) for y in across]
        hangs += [(0.2, height - rng.uniform(1, 3)) for _ in range(rng.integers(3))]
        bars = [(0 * _UP, height * _UP), (np.array([0, -arm, height]), np.array([0, arm, height]))]
        for place in _supports(site, rng.uniform(22, 60), hangs, 1.2):
            _erect(site, place, bars, log_uniform(0.15, 0.5, rng), OTHER)


def railway_wires(site: Site) -> None:
    """Add the contact and carrier wires of a few tracks, under portals."""
    rng = site.rng
    tracks, low, high = rng.integers(1, 5), rng.uniform(5, 6), rng.uniform(6.5, 7.5)
    across = 4.5 * (np.arange(tracks) - (tracks - 1) / 2)
    tops = [np.array([0, side * (across[-1] + 3), high + 0.7]) for side in (-1, 1)]
    bars = [(tops[0], tops[1]), *((top * [1, 1, 0], top) for top in tops)]
    hangs = [(y, z) for y in across for z in (low, high)]
    for place in _supports(site, span := rng.uniform(40, 65), hangs, 0.6):
        site.take(place.part(0, 0, span - 2, 4.5 * tracks + 4), 0)
        _erect(site, place, bars, log_uniform(0.2, 0.6, rng), OTHER)


def _supports(
    site: Site, span: float, hangs: Sequence[tuple[float, float]], most_sag: float
) -> list[Plot]:
    """Hang a wire at each place across and up, along a line with a support in the scene."""
    rng, terrain = site.rng, site.terrain
    line = site.find(3, 3, 0) or site.plot(0, 0)
    reach = int(terrain.size / span) + 1
    places = [line.part(number * span, 0, 0, 0) for number in range(-reach, reach + 1)]
    gauge, sag = log_uniform(0.05, 0.4, rng), most_sag * rng.uniform(0.2, 1)
    for first, second in pairwise(places):
        start, end = (float(terrain.under(own)[0]) for own in (first, second))
        for across, up in hangs:
            way = first.part(span / 2, across, span, gauge * rng.uniform(0.6, 1.3))
            site.solids += solids.wire(way, (start + up, end + up), sag, rng)
    return places


def _erect(site: Site, place: Plot, bars: Sequence[Bar], gauge: float, code: int) -> None:
    ends: np.ndarray = np.array(bars)
    plan = (ends[..., 0] + 1j * ends[..., 1]) * np.exp(1j * place.heading)
    ground = site.terrain.under(place)[0]
    ends = np.stack([plan.real + place.x, plan.imag + place.y, ends[..., 2] + ground], axis=-1)
    site.struts += [Strut(start, end, gauge, code) for start, end in ends]


def _lattice(height: float, foot: float, waist: float, neck: float, rng: Rng) -> Iterator[Bar]:
    """Four legs, with crosses between them and a ring here and there."""
    level, rings = 0.0, rng.uniform(0.2, 1)

    def corners(z: float) -> np.ndarray:
        half = np.interp(z, [0, neck, 0.93 * height, height], [foot, 1.3 * waist, waist, 0.2])
        return np.asarray(_CORNERS * half + z * _UP)

    while level < height:
        low = corners(level)
        high = corners(level := min(level + max(1.5 * low[0, 0], 0.04 * height), height))
        for turn in (0, 1, -1):
            yield from zip(low, np.roll(high, turn, axis=0), strict=True)
        if rng.random() < rings:
            yield from zip(high, np.roll(high, 1, axis=0), strict=True)


def _tube(height: float) -> Iterator[Bar]:
    return ((corner * 0.012 * height, corner * 0.15 + height * _UP) for corner in _CORNERS)


def _arm(level: float, reach: float, half: float, depth: float) -> Iterator[Bar]:
    """A cross-arm that tapers to its tip. With no width, it is one beam."""
    tip = np.array([0, reach, level])
    roots = [np.array([side * half, 0, level]) for side in (-1, 1)]
    yield from ((root + rise * _UP, tip) for root in roots for rise in (0, depth * (half > 0)))
    for number, (near, far) in enumerate(pairwise(np.linspace(0, 1, 7) if half else [])):
        first, second = roots[number % 2], roots[1 - number % 2]
        yield first + near * (tip - first), second + far * (tip - second)
