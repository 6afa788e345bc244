"""What speaks for and against the classes in each square metre of a block."""

import math
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from pointmill.cloud import PointCloud
from pointmill.collection.block import Block
from pointmill.collection.codes import COPY, STRAY, Role
from pointmill.collection.points import Points
from pointmill.collection.run import Needs
from pointmill.collection.summary import PULSE_FIELDS
from pointmill.config.classes import BRIDGE, WATER
from pointmill.geometry.jit import int64, kernel
from pointmill.products.doubts import opinion
from pointmill.products.doubts.opinion import ANSWERS

CELL, PAD = 1.0, 16  # a metre; and cells
NEEDS = Needs(points=PAD, terrain=PAD + 1)

# The channels. First come the points in each group of classes; then those that are not the last of
# their pulse; and those of no terrain class that lie under it, within 0.5 m of it and within 2 m.
GROUND, WET, ROOF, DECK, REST, ECHOES, UNDER, LOW, MIDDLE = range(9)
# In metres: the terrain, the highest and the lowest point, the points' distance from a plane, and
# the height over the terrain of those that the second opinion takes for it.
TERRAIN, TOP, BOTTOM, ROUGHNESS, OTHER_TERRAIN = range(9, 14)
# Then the second opinion's votes for each of its answers: on terrain, on buildings, on the rest.
VOTES, CHANNELS = 14, 14 + 3 * len(ANSWERS)

OVERLAP = 12  # the code

_NONE, _HASH_BITS = 255, 32
_VOTERS = np.array([0, 0, 1, 2, 2])  # for each group


def witnesses(block: Block) -> np.ndarray:
    """The `CHANNELS` x X x Y grids of a block and its pad. Heights are NaN where unknown."""
    ground, first = block.terrain(CELL, PAD + 1, with_nearest=True), block.extent(CELL, PAD)[0]
    grids = np.zeros((CHANNELS, *np.subtract(ground.shape, 2)), np.float32)
    grids[TERRAIN], grids[TOP], grids[BOTTOM] = ground[1:-1, 1:-1], -np.inf, np.inf
    moments = np.zeros((*grids.shape[1:], 9))
    for points, groups in _grouped(block):
        is_echo = points.pulses["return_number"] < points.pulses["number_of_returns"]
        _tally(points.xyz, groups, is_echo, first, ground, grids, moments)
    counts = grids[:ECHOES].sum(axis=0)
    grids[TOP : BOTTOM + 1, counts == 0] = np.nan
    grids[ROUGHNESS] = _off_plane(moments / counts.clip(1)[..., None])
    if counts.any():
        _add_votes(block, first, counts, grids)
    return grids


def votes(grids: np.ndarray) -> np.ndarray:
    """The votes as 3 x answers x ..."""
    return grids[VOTES:].reshape(3, len(ANSWERS), *grids.shape[1:])


def network_inputs(grids: np.ndarray) -> np.ndarray:
    """The C x X x Y input of the network. The first row marks the cells that have points."""
    counts, cast = grids[:ECHOES].sum(axis=0), votes(grids)
    terrain, top, bottom = grids[TERRAIN : BOTTOM + 1]
    voters = cast.sum(axis=(0, 1))
    answers = cast[:, [0, 2]].reshape(-1, *counts.shape), cast[:, [1, 3, 4]].sum(axis=0)
    rows = [counts > 0, np.log2(1 + counts) / 4, grids[GROUND] > 0, voters > 0]
    rows += [*grids[:TERRAIN] / counts.clip(1), *np.concatenate(answers) / voters.clip(1)]
    lengths = [
        (top - terrain, 1.0),
        (top - terrain, 8.0),
        (bottom - terrain, 0.3),
        (bottom - terrain, 3.0),
        (grids[ROUGHNESS], 0.05),
        (grids[ROUGHNESS], 1.0),
        (grids[OTHER_TERRAIN], 1.0),
        *((rise, 1.0) for grid in (terrain, top, bottom) for rise in np.gradient(grid)),
        *((ndimage.laplace(grid), 0.7) for grid in (terrain, top, bottom)),
    ]
    inputs = np.array([*rows, *(own / (np.abs(own) + half) for own, half in lengths)], np.float32)
    inputs[np.isnan(inputs)] = 0
    return inputs


def _grouped(block: Block) -> Iterator[tuple[Points, np.ndarray]]:
    """The points in pieces, with the group of each.

    Wires, noise and copies have none, and
    nor has the code for overlap, which says nothing of a class.
    """
    table = np.full((256, 256), REST, np.uint8)  # by flags and code
    roles, flags = np.arange(256) & 7, np.arange(256)
    table[:, BRIDGE], table[roles == Role.BUILDING] = DECK, ROOF
    table[roles == Role.TERRAIN], table[roles == Role.TERRAIN, WATER] = GROUND, WET
    table[roles == Role.UNKNOWN, OVERLAP] = _NONE
    table[np.isin(roles, (Role.WIRE, Role.IGNORED)) | (flags & (STRAY | COPY) > 0)] = _NONE
    return ((points, table[points.flags, points.codes]) for points in block.points())


def _off_plane(means: np.ndarray) -> np.ndarray:
    x, y, z, xx, xy, yy, xz, yz, zz = np.moveaxis(means, -1, 0)
    xx, xy, yy = xx - x * x + 1e-3, xy - x * y, yy - y * y + 1e-3
    xz, yz, zz = xz - x * z, yz - y * z, zz - z * z
    explained = (yy * xz**2 - 2 * xy * xz * yz + xx * yz**2) / (xx * yy - xy**2)
    return np.asarray(np.sqrt((zz - explained).clip(0)))


def _add_votes(block: Block, first: np.ndarray, counts: np.ndarray, grids: np.ndarray) -> None:
    share, pieces = opinion.DENSITY / counts[counts > 0].mean(), []
    for points, groups in _grouped(block):
        _draw(
            points.xyz, groups, first, counts.shape, share, keys := np.empty(len(groups), np.int64)
        )
        drawn = np.flatnonzero(keys >= 0)
        pieces.append([own.take(drawn, 0) for own in (keys, points.xyz, groups, points.pulses)])
    columns = [*map(np.concatenate, zip(*pieces, strict=True))]
    if not len(order := np.argsort(columns[0])):  # so that it does not depend on the files
        return
    keys, xyz, groups, pulses = (own.take(order, 0) for own in columns)
    scores = opinion.second_opinion(PointCloud(xyz, {n: pulses[n] for n in PULSE_FIELDS[1:]}))
    cells = keys >> _HASH_BITS
    voters = _VOTERS[groups] * counts.size + cells
    for answer, own in enumerate(scores.T):
        sums = np.bincount(voters, own, 3 * counts.size)
        votes(grids)[:, answer] = sums.reshape(3, *counts.shape)
    over = np.nan_to_num(xyz[:, 2] - grids[TERRAIN].ravel()[cells])
    total = np.bincount(cells, scores[:, 0] * over, counts.size).reshape(counts.shape)
    grids[OTHER_TERRAIN] = total / votes(grids)[:, 0].sum(axis=0).clip(0.5)


@kernel
def _draw(
    xyz: np.ndarray,
    groups: np.ndarray,
    first: np.ndarray,
    shape: tuple[int, ...],
    share: float,
    keys: np.ndarray,
) -> None:
    """Key about that share of the points by their cell and a hash of their place; others get -1."""
    for i in range(len(xyz)):
        x, y, z = xyz[i, 0], xyz[i, 1], xyz[i, 2]
        mixed = (int64(x * 1000 + 0.25) * 0x2545F491 + int64(y * 1000 + 0.25)) * 0x5851F42D4C957F2D
        mixed = (mixed ^ mixed >> 29) * 0x5851F42D4C957F2D
        a, b = math.floor(x) - first[0], math.floor(y) - first[1]
        is_drawn = groups[i] != _NONE and mixed >> 40 & 0xFFFF < share * 0x10000
        tail = (mixed >> 8) + int64(z * 1000 + 0.25) & (1 << _HASH_BITS) - 1
        is_inside = 0 <= a < shape[0] and 0 <= b < shape[1]
        keys[i] = (a * shape[1] + b) << _HASH_BITS | tail if is_drawn and is_inside else -1


@kernel
def _tally(
    xyz: np.ndarray,
    groups: np.ndarray,
    is_echo: np.ndarray,
    first: np.ndarray,
    ground: np.ndarray,
    grids: np.ndarray,
    moments: np.ndarray,
) -> None:
    """`ground` has one more cell on every side."""
    for i in range(len(xyz)):
        x, y, z, group = xyz[i, 0] - first[0], xyz[i, 1] - first[1], xyz[i, 2], groups[i]
        a, b = math.floor(x), math.floor(y)
        if group == _NONE or not (0 <= a < grids.shape[1] and 0 <= b < grids.shape[2]):
            continue
        grids[group, a, b] += 1
        grids[ECHOES, a, b] += is_echo[i]
        grids[TOP, a, b], grids[BOTTOM, a, b] = (
            max(grids[TOP, a, b], z),
            min(grids[BOTTOM, a, b], z),
        )
        if group > WET:
            c, d = int64(x + 0.5), int64(y + 0.5)
            u, v = x + 0.5 - c, y + 0.5 - d
            height = z - (1 - u) * ((1 - v) * ground[c, d] + v * ground[c, d + 1])
            height -= u * ((1 - v) * ground[c + 1, d] + v * ground[c + 1, d + 1])
            if height < 2:
                grids[UNDER if height < -0.3 else LOW if height < 0.5 else MIDDLE, a, b] += 1
        x, y, sums = x - a, y - b, moments[a, b]
        for at, value in enumerate((x, y, z, x * x, x * y, y * y, x * z, y * z, z * z)):
            sums[at] += value
