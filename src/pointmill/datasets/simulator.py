"""A simulated airborne survey: pulses fall on a scene and come back as labelled returns."""

from dataclasses import dataclass, fields

import numpy as np

from pointmill.cloud import PointCloud
from pointmill.datasets.scenes import (
    BUILDING,
    GROUND,
    VEGETATION,
    Scene,
    Structure,
    Tree,
    random_scene,
)

_RANGE_NOISE = 0.025  # metres
_STRAY_SHARE = 1e-4  # of points
_LOW_NOISE, _HIGH_NOISE = 7, 18


@dataclass(frozen=True)
class _Echoes:
    pulse: np.ndarray
    z: np.ndarray
    code: np.ndarray
    reflectance: np.ndarray


def simulate(size: float = 100, density: float = 12, seed: int = 0) -> PointCloud:
    """A random square of `size` metres, scanned with `density` pulses per square metre."""
    rng = np.random.default_rng(seed)
    return scan(random_scene(size, rng), density, rng)


def scan(scene: Scene, density: float, rng: np.random.Generator) -> PointCloud:
    """Returns in flight order, with intensity, return numbers and LAS class codes."""
    x, y = _pulses(scene.size, density, rng)
    soil = 0.35 + 0.15 * np.sin(x / 9 + np.sin(y / 13) * 2)
    solid = _Echoes(np.arange(len(x)), scene.terrain.height(x, y), np.full(len(x), GROUND), soil)
    for structure in scene.structures:
        _build(structure, scene, x, y, solid, rng)
    leaves = [_crown(tree, scene, x, y, solid, rng) for tree in scene.trees]
    echoes = _Echoes(
        *(np.concatenate([vars(e)[f.name] for e in [solid, *leaves]]) for f in fields(_Echoes))
    )

    order = np.lexsort((-echoes.z, echoes.pulse))
    above = _place_in_pulse(echoes.pulse[order])
    order = order[rng.random(len(order)) < 0.72**above]  # each echo takes from those beneath it
    pulse, z, code = echoes.pulse[order], echoes.z[order], echoes.code[order]
    number, total = _place_in_pulse(pulse) + 1, np.bincount(pulse, minlength=len(x))[pulse]
    intensity = echoes.reflectance[order] / total * rng.lognormal(8, 0.2, len(z))

    z += rng.normal(0, _RANGE_NOISE, len(z))
    strays = np.flatnonzero(rng.random(len(z)) < _STRAY_SHARE)
    below = rng.random(len(strays)) < 0.5
    z[strays] += np.where(below, -1, 1) * rng.uniform(30, 80, len(strays))
    code[strays] = np.where(below, _LOW_NOISE, _HIGH_NOISE)
    return PointCloud(
        np.column_stack([x[pulse], y[pulse], z]),
        {
            "intensity": intensity.astype(np.uint16),
            "return_number": np.minimum(number, 15).astype(np.uint8),
            "number_of_returns": np.minimum(total, 15).astype(np.uint8),
            "classification": code.astype(np.uint8),
        },
    )


def _pulses(size: float, density: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Jittered scan lines, sorted by x."""
    lines = max(1, round(size * np.sqrt(density)))
    x, y = (np.mgrid[:lines, :lines].reshape(2, -1) + rng.random((2, lines**2))) * size / lines
    order = np.argsort(x)
    return x[order], y[order]


def _near(x: np.ndarray, y: np.ndarray, thing: Structure | Tree) -> np.ndarray:
    start, stop = np.searchsorted(x, [thing.x - thing.radius, thing.x + thing.radius])
    return start + np.flatnonzero(np.abs(y[start:stop] - thing.y) < thing.radius)


def _build(
    box: Structure,
    scene: Scene,
    x: np.ndarray,
    y: np.ndarray,
    solid: _Echoes,
    rng: np.random.Generator,
) -> None:
    """Lift the pulses that land on the structure. Some near its edge hit a wall instead."""
    pulses = _near(x, y, box)
    local = (x[pulses] - box.x + 1j * (y[pulses] - box.y)) * np.exp(-1j * box.heading)
    to_end, to_side = box.length / 2 - np.abs(local.real), box.width / 2 - np.abs(local.imag)
    to_edge = np.minimum(to_end, to_side)
    inside = to_edge > 0
    if not inside.any():
        return
    pulses, run = pulses[inside], (to_edge if box.hipped else to_side)[inside]
    ground = scene.terrain.height(x[pulses], y[pulses])
    roof = ground.max() + box.height + box.pitch * run
    wall = (to_edge[inside] < 0.25) & (rng.random(len(pulses)) < 0.5) & (box.code == BUILDING)
    solid.z[pulses] = np.where(wall, rng.uniform(ground + 0.2, roof), roof)
    solid.code[pulses], solid.reflectance[pulses] = box.code, box.reflectance


def _crown(
    tree: Tree,
    scene: Scene,
    x: np.ndarray,
    y: np.ndarray,
    solid: _Echoes,
    rng: np.random.Generator,
) -> _Echoes:
    """Up to two echoes a pulse, most of them just under the surface of the crown."""
    pulses = np.repeat(_near(x, y, tree), 2)
    out = np.hypot(x[pulses] - tree.x, y[pulses] - tree.y) / tree.radius
    hit = (out < 1) & (rng.random(len(pulses)) < 1 - np.sqrt(1 - tree.cover))
    pulses, out = pulses[hit], out[hit]
    profile = 1 - out if tree.conifer else np.sqrt(1 - out**2)
    top = tree.height * (0.35 + 0.65 * profile)
    foot = scene.terrain.height(np.array(tree.x), np.array(tree.y))
    z = foot + top - rng.exponential(0.1 * tree.height, len(top))
    clear = z > solid.z[pulses] + 0.2
    count = int(clear.sum())
    return _Echoes(
        pulses[clear], z[clear], np.full(count, VEGETATION), rng.uniform(0.1, 0.5, count)
    )


def _place_in_pulse(pulse: np.ndarray) -> np.ndarray:
    """0 for the first echo of each pulse, 1 for the next, in an array sorted by pulse."""
    return np.arange(len(pulse)) - np.searchsorted(pulse, pulse)
