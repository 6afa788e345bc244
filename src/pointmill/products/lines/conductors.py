"""Tracing each conductor through wire points, from one support to the next.

A catenary grows from a few points in a row, for as long as it finds more ahead of it. At a support
the wire bends away, so it stops there. The wires of a bundle are traced as one, and parted after.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans, vq
from scipy.spatial import KDTree, distance

from pointmill.geometry.catenary import Catenary

# In metres.
_NEAR, _BUNDLE = 0.2, 0.55  # from a curve, for the points of one wire and of a bundle
_SCATTER, _APART = 0.17, 0.28  # of nine in ten of one wire's points; and between a bundle's wires
_SHORTEST, _LONGEST_GAP = 8.0, 60.0

_FEWEST, _SPARSEST = 8, 0.15  # points; and on each metre
_NEIGHBOURS = 24
LEAST_KINK = 0.015  # the change in slope or direction at a support


class Conductor(NamedTuple):
    curve: Catenary
    points: np.ndarray  # indices
    radius: float = _NEAR


def trace(xyz: np.ndarray) -> list[Conductor]:
    """The conductors of wire points that have been thinned to about one in 0.2 m."""
    if len(xyz) < _FEWEST:
        return []
    tree, found = KDTree(xyz), []
    is_taken, is_tried = np.zeros((2, len(xyz)), bool)
    for seed in _seeds(xyz, tree):
        if not (is_tried[seed[0]] or is_taken[seed].mean() > 0.5):
            own = _grown(xyz, tree, seed)
            is_tried[seed] = True
            if _is_wire(own) and is_taken[own.points].mean() < 0.5:
                found.append(own)
                is_taken[_beside(own.curve, xyz, tree, own.radius + 0.1, 0)] = True
    return _settled(xyz, tree, _joined(xyz, found))


def _seeds(xyz: np.ndarray, tree: KDTree) -> Iterator[np.ndarray]:
    """For one point in each place, the neighbours in the best row through it. The best first."""
    starts, rows = np.unique(xyz // [2, 2, 0.5], axis=0, return_index=True)[1], []
    for own in np.array_split(starts, len(starts) // 5000 + 1):
        near = tree.query(xyz[own], min(_NEIGHBOURS, len(xyz)))[1]
        steps = xyz[near] - xyz[own, None]
        lengths = np.linalg.norm(steps, axis=2)
        ways = steps / lengths.clip(1e-9)[..., None]
        along = ways @ steps.swapaxes(1, 2)
        in_row = (lengths[:, None] ** 2 - along**2 < 0.15**2) & (lengths < 15)[:, None]
        votes = in_row.sum(axis=2) * ((np.abs(ways[..., 2]) < 0.7) & (lengths > 0.7))
        best = np.arange(len(own)), votes.argmax(axis=1)
        rows.append(np.where(in_row[best] & (votes[best] > 2)[:, None], near, -1))
    table = np.concatenate(rows)
    for row in table[np.argsort(-(table >= 0).sum(axis=1), kind="stable")]:
        if row[0] >= 0:
            yield row[row >= 0]


def _beside(
    curve: Catenary, xyz: np.ndarray, tree: KDTree, near: float, reach: float
) -> np.ndarray:
    """The points near a curve, up to `reach` past its ends, where its way is less sure."""
    places = curve.between(curve.start - reach, curve.end + reach).samples(1)
    lists = tree.query_ball_point(places, near + 0.85, return_sorted=False)
    own = np.unique(np.fromiter(chain.from_iterable(lists), np.intp))
    along = curve.along(xyz[own])
    past = np.maximum(curve.start - along, along - curve.end).clip(0)
    slack = np.minimum(0.2 * past / max(curve.length, 1), 0.15)
    return np.asarray(own[(curve.distances(xyz[own]) < near + slack) & (past <= reach + 1e-6)])


def _grown(xyz: np.ndarray, tree: KDTree, own: np.ndarray) -> Conductor:
    """Grow a curve from a seed. A taut wire bends so little at a pole that each step is checked."""
    curve, leaps, home, bounds = Catenary.through(xyz[own]), 0, xyz[own[0]], list[np.ndarray]()

    def bounded(points: np.ndarray) -> np.ndarray:
        for bound in map(curve.along, bounds):
            points = points[(curve.along(xyz[points]) - bound) * (curve.along(home) - bound) > 0]
        return _without_strays(points, curve.along(xyz[points]))

    radius = _NEAR
    for _ in range(100):
        if radius == _NEAR and curve.length > 2 * _SHORTEST:
            radius = (
                _BUNDLE if len(_beside(curve, xyz, tree, _BUNDLE, 0)) > 1.4 * len(own) else radius
            )
        reach = min((2 * curve.length + 6) if leaps else (curve.length / 2 + 3), _LONGEST_GAP)
        if len(more := bounded(_beside(curve, xyz, tree, radius, reach))) < 3:
            break
        before, own, curve = curve.length, more, Catenary.through(xyz[more])
        if (kink := _kink(curve, xyz[own])) is not None:
            bounds.append(curve.at(np.array(kink)))
            if len(own := bounded(own)) < 3:
                break
            curve, leaps = Catenary.through(xyz[own]), 0
        elif (leaps := (leaps + 1) * (curve.length < before + 0.5)) > 1:
            break
    return Conductor(curve, own, radius)


def _without_strays(points: np.ndarray, along: np.ndarray) -> np.ndarray:
    """Without short stretches at an end that lie past a wide gap, as where another wire crosses."""
    if len(points) <= _FEWEST:
        return points
    gaps = np.diff(along := along[order := np.argsort(along)])
    wide = np.flatnonzero(gaps > max(5, 15 * np.median(gaps)))
    pieces = np.split(np.arange(len(along)), wide + 1)
    for end in (0, -1):
        while len(pieces) > 1:
            before, after = pieces[-2:] if end else pieces[:2]
            gap = along[after[0]] - along[before[-1]]
            if np.ptp(along[pieces[end]]) > gap / 2 or len(pieces[end]) > len(along) / 4:
                break
            del pieces[end]
    return points[order[np.concatenate(pieces)]]


def _kink(curve: Catenary, xyz: np.ndarray) -> float | None:
    """Where along a curve its points show a support: a sudden change of slope or direction."""
    if curve.length < 1.5 * _SHORTEST or len(xyz) < 2 * _FEWEST:
        return None
    along = curve.along(xyz)
    errors = curve.offsets(xyz).T
    places = np.linspace(curve.start + 3, curve.end - 3, 60)
    smooth = np.linalg.qr(np.vander(along / curve.length, 3))[0]
    bends = np.abs(along - places[:, None]) / 2
    bends -= bends @ smooth @ smooth.T
    sizes = (bends**2).sum(axis=1) + 1e-9
    turns = errors @ bends.T / sizes
    gains = (turns**2).sum(axis=0) * sizes
    best, total = gains.argmax(), (errors**2).sum()
    is_clear = gains[best] > min(max(0.15, 20 / len(xyz)), 0.6) * total
    return float(places[best]) if is_clear and np.hypot(*turns[:, best]) > LEAST_KINK else None


def _is_wire(own: Conductor) -> bool:
    curve = own.curve
    is_enough = len(own.points) >= max(_FEWEST, _SPARSEST * curve.length)
    hangs = curve.rise[2] * curve.length**2 / 4 > -0.05 and abs(curve.rise[1]) < 1.2
    return bool(is_enough and hangs and curve.length >= _SHORTEST)


def _joined(xyz: np.ndarray, found: list[Conductor]) -> list[Conductor]:
    """The conductors, once the pieces that one curve fits as well are one."""
    found = sorted(found, key=lambda own: -own.curve.length)
    middles = KDTree(np.reshape([own.curve.origin for own in found], (-1, 2)))
    kept = dict(enumerate(found))
    for number in range(len(found)):
        if (own := kept.get(number)) is None:
            continue
        near = middles.query_ball_point(own.curve.origin, own.curve.length + 3 * _LONGEST_GAP)
        for other in (n for n in sorted(near) if n > number and n in kept):
            theirs = xyz[kept[other].points]
            if (
                np.median(own.curve.distances(theirs))
                > 0.3 + 0.01 * np.abs(own.curve.along(theirs)).max()
            ):
                continue
            curve = Catenary.through(xyz[both := np.union1d(own.points, kept[other].points)])
            errors = (
                _rmse(curve, xyz[p]) - 1.2 * _rmse(c, xyz[p]) for c, p, _ in (own, kept[other])
            )
            if max(errors) < 0.03 and _kink(curve, xyz[both]) is None:
                own = kept[number] = Conductor(curve, both, max(own.radius, kept[other].radius))
                del kept[other]
    return list(kept.values())


def _settled(xyz: np.ndarray, tree: KDTree, found: list[Conductor]) -> list[Conductor]:
    """Give each point to the nearest curve, and fit again. One that adds little to others goes."""
    is_taken, kept = np.zeros(len(xyz), bool), []
    for own in sorted(found, key=lambda own: -len(own.points)):
        if is_taken[own.points].mean() < 0.6:
            kept.append(own)
            is_taken[_beside(own.curve, xyz, tree, own.radius + 0.1, 0)] = True
    for _ in range(2):
        least, owners = np.full(len(xyz), np.inf), np.full(len(xyz), -1)
        nearby = [_beside(own.curve, xyz, tree, own.radius + 0.1, 0) for own in kept]
        for number, (own, near) in enumerate(zip(kept, nearby, strict=True)):
            is_nearer = (away := own.curve.distances(xyz[near])) < least[near]
            least[near[is_nearer]], owners[near[is_nearer]] = away[is_nearer], number
        groups = (near[owners[near] == number] for number, near in enumerate(nearby))
        fits = (
            Conductor(Catenary.through(xyz[points]), points, own.radius)
            for own, points in zip(kept, groups, strict=True)
            if len(points) > 2
        )
        kept = list(filter(_is_wire, fits))
    return kept


def _rmse(curve: Catenary, xyz: np.ndarray) -> float:
    return float(np.sqrt(np.mean(curve.distances(xyz) ** 2)))


def strands(bundle: Conductor, span: Catenary, xyz: np.ndarray) -> list[tuple[Catenary, float]]:
    """Each wire of a bundle from the bottom up, with its RMSE. They end where `span` does."""
    xyz = xyz[bundle.points]
    offsets, curves = span.offsets(xyz), []
    centres = np.median(offsets, axis=0, keepdims=True)
    for count in range(2, 5) if bundle.radius > _NEAR else ():
        if np.quantile(vq(offsets, centres)[1], 0.9) < _SCATTER:
            break
        more = kmeans(offsets, count, iter=4, seed=0)[0]
        fewest = np.bincount(vq(offsets, more)[0], minlength=count).min()
        if fewest >= max(_FEWEST, 0.3 * len(xyz) / count) and distance.pdist(more).min() > _APART:
            centres = more
    owners, away = vq(offsets, centres := centres[np.lexsort(centres.round(1).T)])
    for number in range(len(centres)):
        own = xyz[(owners == number) & (away < _BUNDLE - 0.2)]
        curve = Catenary.through(own) if len(centres) > 1 else span
        curve = curve.between(*np.sort(curve.along(span.samples(np.inf))))
        curves.append((curve, _rmse(curve, own if len(centres) > 1 else xyz)))
    return curves
