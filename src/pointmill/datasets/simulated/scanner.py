"""A simulated airborne lidar scanner: pulses fall on a scene and give labelled returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pointmill.cloud import PointCloud, concatenate_clouds
from pointmill.config.classes import GROUND, OTHER, VEGETATION, WATER, WIRE
from pointmill.datasets.simulated.site import Crop, Scene, Strut, Tree
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import SOIL, Rng, Terrain, bumps, log_uniform

_LOWEST_LEAF = 0.25  # surveyors call what is lower ground
_WALL = 2.5  # a gradient
_FACE_POINTS = 6  # at most, in place of one, where the ground is a wall


@dataclass(frozen=True)
class Sensor:
    """The scan pattern, noise and return detection of a simulated sensor."""

    strips: int = 1
    lean: float = 0.15  # the tangent of the widest angle from the vertical
    line_gap: float = 1.0  # between scan lines, in gaps between the pulses of a line
    jitter: float = 1.0  # in those gaps
    range_noise: float = 0.025
    strip_error: float = 0.0  # in height
    returns: int = 5
    dead_zone: float = 0.5  # the least distance between the returns of a pulse
    penetration: float = 0.72  # the fraction of pulses that go on past an echo
    grazing: float = 0.0  # the fraction of pulses that a steep face splits in two
    plan_error: float = 0.0  # of each point and each strip; rock is then that rough as well

    @classmethod
    def draw(cls, density: float, rng: Rng) -> "Sensor":
        """Draw a random sensor. Sparse surveys tend to come from older ones."""
        old = rng.random() < (0.6 if density < 2.5 else 0.15)
        return cls(
            strips=int(rng.integers(1, 3 if density < 2.5 else 4)),
            lean=rng.uniform(0.05, 0.55),
            line_gap=log_uniform(1, 3.5, rng),
            jitter=log_uniform(0.08, 1, rng),
            range_noise=log_uniform(0.02, 0.09, rng) if old else log_uniform(0.006, 0.035, rng),
            strip_error=log_uniform(0.005, 0.07 if old else 0.025, rng),
            returns=int(rng.integers(1, 3) if old else rng.integers(3, 8)),
            dead_zone=rng.uniform(1.5, 4) if old else rng.uniform(0.5, 1.8),
            penetration=rng.uniform(0.3, 0.8),
            grazing=0 if old else rng.uniform(0, 0.6),
        )


class Pulses:
    """The laser pulses of a scan, sorted by x. Each is located where it would meet the ground."""

    def __init__(
        self,
        terrain: Terrain,
        density: float,
        sensor: Sensor,
        rng: Rng,
        ends: np.ndarray | None = None,
    ) -> None:
        """`ends` are the N x 3 last returns of a real scan, whose pulses these then are."""
        if ends is None:
            share = density / sensor.strips
            strips = [_strip(terrain.size, share, sensor, rng) for _ in range(sensor.strips)]
        else:
            strips = [ends[:, 0] + 1j * ends[:, 1]]
        place, self.density = np.concatenate(strips), density
        strip = np.repeat(np.arange(len(strips)), list(map(len, strips)))
        angles = rng.uniform(0, 2 * np.pi, len(strips))
        lean = sensor.lean * rng.uniform(0.3, 1, len(strips)) * np.exp(1j * angles)
        if ends is None:
            place, strip = _resample_by_slope(terrain, place, strip, lean, rng)
        self.order = order = np.argsort(place.real)
        self.x, self.y, strip = place.real[order], place.imag[order], strip[order]
        self.lean, self.most_lean = (
            lean[strip],
            float(np.abs(lean).max()),
        )  # east + i north, a metre up
        self.error = rng.normal(0, sensor.strip_error, len(strips))[strip]
        self.ground = terrain.height(self.x, self.y) if ends is None else ends[order, 2]
        slope = terrain.at(np.hypot(*np.gradient(terrain.z, terrain.cell)), self.x, self.y)
        self.steepness, self.on_wall = np.clip(slope / 2, 0.2, 1) ** 2, slope > _WALL

    def near(self, x: float, y: float, radius: float) -> np.ndarray:
        start, stop = np.searchsorted(self.x, [x - radius, x + radius])
        return np.asarray(start + np.flatnonzero(np.abs(self.y[start:stop] - y) < radius))


def scan(scene: Scene, density: float, rng: Rng, sensor: Sensor | None = None) -> PointCloud:
    """Scan a scene into points with intensity, return numbers and LAS class codes."""
    sensor = sensor or Sensor()
    cloud, _ = trace(scene, Pulses(scene.terrain, density, sensor, rng), sensor, rng)
    xy = cloud.xyz[:, :2]
    return cloud[(xy.min(axis=1) >= 0) & (xy.max(axis=1) < scene.terrain.size)]


def trace(scene: Scene, pulses: Pulses, sensor: Sensor, rng: Rng) -> tuple[PointCloud, np.ndarray]:
    """The returns of the pulses, and the pulse of each. A strut's have none, which is -1."""
    terrain, count = scene.terrain, len(pulses.x)
    soil = bumps(terrain.axis, log_uniform(4, 30, rng), rng)
    # The last echo of each pulse, with its height over where the pulse would meet the ground.
    rise, code = np.zeros(count), np.full(count, GROUND)
    reflectance = SOIL * np.exp(rng.uniform(0.1, 0.4) * terrain.at(soil, pulses.x, pulses.y))
    reflectance *= terrain.at(terrain.shade, pulses.x, pulses.y)
    rock = terrain.at(terrain.rock, pulses.x, pulses.y)
    wet = terrain.at(terrain.water.astype(np.float32), pulses.x, pulses.y) > 0.5
    reflectance *= np.where(wet, log_uniform(0.05, 1, rng), log_uniform(0.5, 2, rng) ** rock)
    code[pulses.on_wall & (rock < 0.1)] = OTHER  # a terrain model has the top and the foot alone
    code[wet], glimpses, echoes = WATER, [], []

    def stop(hit: np.ndarray, height: np.ndarray, kind: int, shine: float) -> None:
        higher = height > rise[hit] + _LOWEST_LEAF * (kind == VEGETATION)
        hit = hit[higher]
        rise[hit], code[hit], reflectance[hit] = height[higher], kind, shine

    for solid in scene.solids:
        hit, height = _solid_hits(solid, terrain, pulses, rng)
        if solid.roughness:
            height = height + _depths(solid.roughness, len(hit), rng)
        goes_on = np.full(len(hit), solid.code == WIRE)  # which is too thin to stop a pulse
        if solid.sheer:
            goes_on = rng.random(len(hit)) < solid.sheer
        if goes_on.any():
            ones = np.ones(goes_on.sum(), int)
            glimpses.append(
                (hit[goes_on], height[goes_on], solid.code * ones, solid.reflectance * ones)
            )
        stop(hit[~goes_on], height[~goes_on], solid.code, solid.reflectance)
    opaque = [_crown_echoes(tree, terrain, pulses, rng) for tree in scene.trees if tree.roughness]
    opaque += [_crop_echoes(crop, terrain, pulses, rng) for crop in scene.crops]
    for hit, height in opaque:
        stop(hit, height, VEGETATION, log_uniform(0.2, 0.9, rng))
        outer = rng.random(len(hit)) < 0.3 * rng.random() ** 2  # twigs above it
        echoes.append((hit[outer], height[outer] + rng.exponential(0.4, outer.sum())))

    echoes += [_crown_echoes(t, terrain, pulses, rng) for t in scene.trees if not t.roughness]
    echoes += _scrub_echoes(scene, pulses, rng)
    leaf, height = (
        np.concatenate(part) for part in zip((code[:0], rise[:0]), *echoes, strict=True)
    )
    clear = height > rise[leaf] + _LOWEST_LEAF
    pulse = np.append(np.arange(count), leaf[clear])
    rise = np.append(rise, height[clear])
    code = np.append(code, np.full(clear.sum(), VEGETATION))
    reflectance = np.append(reflectance, rng.uniform(0.1, log_uniform(0.3, 0.7, rng), clear.sum()))

    if glimpses:
        hit, height, kind, shine = map(np.concatenate, zip(*glimpses, strict=True))
        clear = height > rise[hit]
        pulse, rise = np.append(pulse, hit[clear]), np.append(rise, height[clear])
        code, reflectance = (
            np.append(code, kind[clear]),
            np.append(reflectance, shine[clear]),
        )

    kept = _detected(pulse, rise, sensor, rng)
    draws, returned = rng.random(len(kept)), np.full(len(kept), log_uniform(0.01, 0.8, rng))
    if wet.any():  # water sends pulses back in patches, and has waves
        x, y = pulses.x[pulse[kept]], pulses.y[pulse[kept]]
        glint, waves = (terrain.at(bumps(terrain.axis, n, rng), x, y) for n in (60, 3))
        returned *= np.exp(rng.uniform(0.3, 2.5) * glint)
        if terrain.glassy:
            returned += rng.uniform(0.3, 0.9)
        rise[kept] += (code[kept] == WATER) * waves * log_uniform(0.003, 0.1, rng)
    kept = kept[(code[kept] != WATER) | (draws < returned)]
    pulse, rise = pulse[kept], rise[kept]
    number = _echo_index(pulse) + 1
    total = np.bincount(pulse, minlength=count)[pulse]
    z = (
        pulses.ground[pulse]
        + pulses.error[pulse]
        + rise
        + rng.normal(0, sensor.range_noise, len(rise))
    )
    shift = pulses.lean[pulse] * rise + (rock * _ledges(terrain, pulses, rng))[pulse]
    if sensor.plan_error:
        errors = rng.normal(0, sensor.plan_error, (3, len(z)))
        shift += errors[0] + 1j * errors[1] + sensor.plan_error * np.sign(pulses.lean[pulse])
        z += errors[2] * rng.random() * rock[pulse] * (rise == 0)
    grazing = (total == 1) & (rng.random(len(z)) < sensor.grazing * pulses.steepness[pulse])
    number, total = number + grazing * rng.integers(2, size=len(z)), total + grazing
    xyz = np.column_stack([pulses.x[pulse] + shift.real, pulses.y[pulse] + shift.imag, z])
    fields = {
        "intensity": (reflectance[kept] / total * rng.lognormal(8, 0.2, len(z))).astype(np.uint16),
        "return_number": number.astype(np.uint8),
        "number_of_returns": total.astype(np.uint8),
        "classification": code[kept].astype(np.uint8),
    }
    cloud = PointCloud(xyz, fields)
    if scene.struts:
        cloud = concatenate_clouds([cloud, _strut_returns(scene.struts, pulses, sensor, rng)])
    return cloud, np.pad(pulse, (0, len(cloud) - len(pulse)), constant_values=-1)


def _strip(size: float, density: float, sensor: Sensor, rng: Rng) -> np.ndarray:
    """The pulse positions of one flight strip at a random heading, as x + i y."""
    gap, reach = (density * sensor.line_gap) ** -0.5, 0.71 * size
    lines = np.arange(-reach, reach, gap * sensor.line_gap)
    pulses = np.arange(-reach, reach, gap)
    place = lines[:, None] + 1j * (pulses + gap * rng.random((len(lines), 1)))
    place += gap * sensor.jitter * (rng.random(place.shape) + 1j * rng.random(place.shape))
    place = place.ravel() * np.exp(1j * rng.uniform(0, np.pi))
    return np.asarray(
        place[np.maximum(abs(place.real), abs(place.imag)) < size / 2] + size * (0.5 + 0.5j)
    )


def _resample_by_slope(
    terrain: Terrain, place: np.ndarray, strip: np.ndarray, lean: np.ndarray, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    """Resample pulses by slope: more where the ground faces the sensor, and fewer elsewhere."""
    east, north = (
        terrain.at(g, place.real, place.imag) for g in np.gradient(terrain.z, terrain.cell)
    )
    exposure = np.clip(1 - east * lean.real[strip] - north * lean.imag[strip], 0, _FACE_POINTS)
    pulse = np.repeat(np.arange(len(place)), (exposure + rng.random(len(place))).astype(int))
    spacing = terrain.size / np.sqrt(max(len(place), 1))
    extra = spacing * (rng.normal(0, 0.5, len(pulse)) + 1j * rng.normal(0, 0.5, len(pulse)))
    return place[pulse] + extra * (_echo_index(pulse) > 0), strip[pulse]


def _solid_hits(
    solid: Solid, terrain: Terrain, pulses: Pulses, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    """The pulses that hit a solid, and how far above their ground."""
    plot, faces = solid.plot, solid.faces()
    shadow = pulses.most_lean * max(solid.top - terrain.under(plot).min(), 0)
    near = pulses.near(plot.x, plot.y, plot.radius + shadow)
    if solid.cover < 1:
        near = near[rng.random(len(near)) < solid.cover]
    start = np.array([pulses.x[near] - plot.x, pulses.y[near] - plot.y, pulses.ground[near]])
    closing = faces[:, :3] @ [pulses.lean[near].real, pulses.lean[near].imag, np.ones(len(near))]
    crossing = (faces[:, 3:] - faces[:, :3] @ start) / np.where(closing == 0, 1e-12, closing)
    highest = np.where(closing >= 0, crossing, np.inf).min(axis=0)
    hit = highest > np.where(closing < 0, crossing, 0).max(axis=0)
    return near[hit], highest[hit]


def _crown_echoes(
    tree: Tree, terrain: Terrain, pulses: Pulses, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    """A tree's echoes: up to three a pulse, mostly just under the crown's lumpy surface."""
    middle = 0.7 * tree.height
    near = pulses.near(tree.x, tree.y, 1.2 * tree.radius + pulses.most_lean * middle)
    local = pulses.x[near] - tree.x + 1j * (pulses.y[near] - tree.y) + pulses.lean[near] * middle
    phases, across = rng.uniform(0, 7, 3), local / tree.radius
    out = np.abs(across) * (1 + 0.17 * np.sin(3 * np.angle(local) + phases[0]))
    tries = 1 if tree.roughness else 3
    hits = np.repeat(np.flatnonzero(out < 1), tries)
    hits = hits[rng.random(len(hits)) < 1 - (1 - tree.cover) ** (1 / tries)]
    if not len(hits):
        return hits, np.empty(0)
    out, across, near = out[hits], across[hits], near[hits]
    lumps = np.sin(6 * across.real + phases[1]) * np.sin(6 * across.imag + phases[2])
    dome = tree.foot + (1 - tree.foot) * np.sqrt(1 - out**2)
    profile = 0.25 + 0.75 * (1 - out) if tree.conifer else dome
    if tree.roughness:
        lumps *= rng.uniform(0.2, 1.5)
        depth = -_depths(tree.roughness, len(hits), rng) / tree.height
    else:
        depth = rng.exponential(0.1, len(hits))
    foot = terrain.z[
        tuple(np.clip(np.array([tree.x, tree.y]) / terrain.cell, 0, len(terrain.z) - 1).astype(int))
    ]
    return near, foot + tree.height * (profile + 0.05 * lumps - depth) - pulses.ground[near]


def _depths(roughness: float, count: int, rng: Rng) -> np.ndarray:
    """How far echoes lie over the mean surface of dense leaves. Some go deep, in some plants."""
    tail = rng.random()
    return roughness * (
        np.sqrt(1 - tail**2) * rng.normal(size=count) + tail * (1 - rng.exponential(size=count))
    )


def _crop_echoes(
    crop: Crop, terrain: Terrain, pulses: Pulses, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    height = terrain.at(crop.heights, pulses.x, pulses.y)
    hit = np.flatnonzero((height > 0) & (rng.random(len(height)) < crop.cover))
    above = terrain.height(pulses.x[hit], pulses.y[hit]) - pulses.ground[hit]
    return hit, above + height[hit] + _depths(crop.roughness, len(hit), rng)


def _strut_returns(struts: Sequence[Strut], pulses: Pulses, sensor: Sensor, rng: Rng) -> PointCloud:
    """Points along the struts. An upright one is seen only by slanting pulses."""
    starts, ends, gauges, codes = map(np.array, zip(*struts, strict=True))
    ways = ends - starts
    seen = np.hypot(*ways[:, :2].T) + (0.1 + pulses.most_lean) * np.abs(ways[:, 2])
    own = np.repeat(np.arange(len(ways)), rng.poisson(pulses.density * gauges * seen))
    xyz = starts[own] + ways[own] * rng.random((len(own), 1))
    xyz += rng.normal(0, sensor.range_noise + rng.uniform(0.01, 0.08), xyz.shape)
    number = np.minimum(rng.geometric(rng.uniform(0.5, 0.9), len(own)), sensor.returns)
    total = np.minimum(number + rng.poisson(rng.uniform(0.5, 1.8), len(own)), sensor.returns)
    intensity = log_uniform(0.02, 0.5, rng) * rng.lognormal(8, 0.6, len(own))
    fields: dict[str, np.ndarray] = {
        "intensity": intensity.clip(1, 2**16 - 1).astype(np.uint16),
        "return_number": number.astype(np.uint8),
        "number_of_returns": total.astype(np.uint8),
        "classification": codes[own].astype(np.uint8),
    }
    return PointCloud(xyz, fields)


def _ledges(terrain: Terrain, pulses: Pulses, rng: Rng) -> np.ndarray:
    """A shift in plan that depends on the height, and so folds a steep face into overhangs."""
    period = log_uniform(5, 40, rng)
    phase, heading = (
        terrain.at(bumps(terrain.axis, 60, rng), pulses.x, pulses.y) for _ in range(2)
    )
    wave = np.sin(2 * np.pi * pulses.ground / period + phase)
    return np.asarray(
        period * rng.uniform(0, 0.1) * wave * np.exp(1j * (heading + rng.uniform(0, 7)))
    )


def _scrub_echoes(scene: Scene, pulses: Pulses, rng: Rng) -> list[tuple[np.ndarray, np.ndarray]]:
    """The pulses that hit brush or crops, and the heights of their echoes."""
    if scene.scrub is None:
        return []
    uneven = np.exp(rng.uniform(0.05, 0.4) * bumps(scene.terrain.axis, 2.5, rng))
    height = scene.terrain.at(scene.scrub * uneven, pulses.x, pulses.y)
    hit = np.flatnonzero((height > 0) & (rng.random(len(height)) < rng.uniform(0.5, 0.92)))
    return [(hit, height[hit] * (1 - rng.exponential(0.25, len(hit))))]


def _detected(pulse: np.ndarray, rise: np.ndarray, sensor: Sensor, rng: Rng) -> np.ndarray:
    """The echoes that become returns, by pulse and from the top down."""
    order = np.lexsort((-rise, pulse))
    strength = rng.random(pulse.max(initial=0) + 1)[pulse[order]]
    order = order[strength < sensor.penetration ** _echo_index(pulse[order])]
    first = _echo_index(pulse[order]) == 0
    order = order[first | (-np.diff(rise[order], prepend=0) > sensor.dead_zone)]
    last = np.diff(pulse[order], append=-1) != 0
    return order[last | (_echo_index(pulse[order]) < sensor.returns - 1)]


def _echo_index(pulse: np.ndarray) -> np.ndarray:
    """0 for the first echo of each pulse, 1 for the next, in an array sorted by pulse."""
    return np.arange(len(pulse)) - np.searchsorted(pulse, pulse)
