"""Simulated power lines whose conductors and towers are known, and the score of a fit."""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy.spatial import KDTree

from pointmill import PointCloud


@dataclass(frozen=True)
class Corridor:
    cloud: PointCloud
    conductors: list[np.ndarray]  # places along each, from tower to tower
    towers: np.ndarray  # x, y, the ground and the top


def hanging(start: np.ndarray, end: np.ndarray, sag: float, shares: np.ndarray) -> np.ndarray:
    """Places on the catenary between two points. The sag is that which a level one would have."""
    span, rise = np.hypot(*(end - start)[:2]), end[2] - start[2]
    constant = span**2 / (8 * sag)
    lowest = span / 2 - constant * np.arcsinh(rise / (2 * constant * np.sinh(span / 2 / constant)))
    z = constant * (np.cosh((shares * span - lowest) / constant) - np.cosh(lowest / constant))
    return np.column_stack([start[:2] + np.outer(shares, (end - start)[:2]), start[2] + z])


def corridor(rng: np.random.Generator, is_street: bool, spans: int = 4) -> Corridor:
    """A line that turns at some supports, over hills. Its wires have gaps, and poles no class."""
    span, height = rng.uniform(*((30, 8), (60, 12)) if is_street else ((150, 25), (420, 60)))
    hills, waves = rng.uniform(0, 0.06) * span, rng.normal(0, 1 / span, 2)

    def ground(xy: np.ndarray) -> np.ndarray:
        return 100 + hills * np.sin(xy @ waves)

    turns = rng.normal(0, 0.25, spans) * (rng.random(spans) < 0.4)
    headings = rng.uniform(0, 2 * np.pi) + turns.cumsum()
    steps = span * rng.uniform(0.75, 1.25, spans) * np.exp(1j * headings)
    feet = np.append(0, steps.cumsum())
    arms = 1j * np.exp(0.5j * (np.r_[headings[0], headings] + np.r_[headings, headings[-1]]))
    if is_street:
        hangs = [(y, height) for y in rng.uniform(0.7, 1.2) * np.arange(-1, rng.integers(0, 2) + 1)]
    else:
        tiers = [(0.2 * rng.uniform(0.6, 1.2), 0.85 - 0.14 * n) for n in range(rng.integers(1, 4))]
        hangs = [(0, height), *((s * y * height, z * height) for y, z in tiers for s in (-1, 1))]
    plan = np.column_stack([feet.real, feet.imag])
    levels, density, noise = ground(plan), np.exp(rng.uniform(-0.5, 1.8)), rng.uniform(0.02, 0.06)
    parts, conductors = [], []
    for n in range(spans):
        sag = abs(steps[n]) * rng.uniform(*(0.008, 0.025) if is_street else (0.012, 0.03))
        for across, up in hangs:
            places = feet[n : n + 2] + across * arms[n : n + 2]
            ends = np.column_stack([places.real, places.imag, levels[n : n + 2] + up])
            conductors.append(hanging(*ends, sag, np.linspace(0, 1, int(20 * span))))
            shares = rng.random(int(density * abs(steps[n])))
            shares = shares[np.abs(shares - rng.random()) > 0.06 * (rng.random() < 0.4)]  # a gap
            shares = shares[np.abs(shares - 0.5) < 0.5 - rng.uniform(0, 0.01)]
            parts.append((rng.normal(hanging(*ends, sag, shares), noise), 14))
        along, aside = rng.uniform((-0.1, -30), (1.1, 30), (int(abs(steps[n]) * 40), 2)).T
        places = feet[n] + steps[n] * (along + 1j * aside / abs(steps[n]))
        xy = np.column_stack([places.real, places.imag])
        parts.append((np.column_stack([xy, ground(xy)]), 2))
    for foot, arm, level in zip(feet, arms, levels, strict=True):
        z = rng.uniform(0, height, 30 if is_street else 600)
        places = foot + (not is_street) * 0.1 * (height - z) * 1j ** rng.integers(4, size=len(z))
        for across, up in hangs:
            places = np.append(places, foot + across * arm * rng.random(20))
            z = np.append(z, [up] * 20)
        parts.append(
            (np.column_stack([places.real, places.imag, level + z]), 1 if is_street else 15)
        )
    xyz = np.concatenate([own for own, _ in parts])
    codes = np.concatenate([np.full(len(own), code, np.uint8) for own, code in parts])
    towers = np.column_stack([plan, levels, levels + height])
    return Corridor(PointCloud(xyz.round(3), {"classification": codes}), conductors, towers)


def dense(line: shapely.LineString) -> np.ndarray:
    return shapely.get_coordinates(line.segmentize(0.05), include_z=True)


def found_once(truth: list[np.ndarray], lines: np.ndarray, within: float = 0.1) -> np.ndarray:
    """For each conductor: whether one line runs along it, within 10 cm over 95% of its length."""
    trees, hits = [KDTree(dense(line)) for line in lines], []
    for places in truth:
        away = [tree.query(places[::10], distance_upper_bound=1)[0] for tree in trees]
        beside = [own for own in away if np.mean(own < 0.3) > 0.1]
        hits.append(len(beside) == 1 and np.quantile(beside[0].clip(max=1), 0.95) <= within)
    return np.array(hits)
