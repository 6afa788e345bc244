"""Towers, and the spans between them.

A tower is a cluster of pylon points that conductors end at, or else a place where those of two
spans meet. So poles, and towers that have another class, are found too.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from pointmill.geometry.catenary import Catenary
from pointmill.geometry.clusters import linked
from pointmill.geometry.graphs import members
from pointmill.products.lines.conductors import LEAST_KINK

# In metres.
_PYLON_GAP = 4.0  # in plan, between the points of one tower
_MOST_SHORT, _MOST_OVER = 15.0, 8.0  # by which a conductor's points stop before a tower, or after
_MOST_TO_PYLON = 60.0  # in place of `_MOST_SHORT`, where a pylon stands in line
_MEETING = 0.7  # between two curves at their support
_MISSING = 0.3  # of a long conductor's length, in place of `_MOST_SHORT`
_SHORTEST_LOOSE = 20.0  # conductor that no tower bears

_PYLON_AREA = 100.0  # square metres


@dataclass(frozen=True)
class Tower:
    centre: np.ndarray  # x and y
    points: np.ndarray  # its own, and the ends of its wires
    has_class: bool


@dataclass(frozen=True)
class Wire:
    """A conductor in one span, from tower to tower where those are known."""

    curve: Catenary
    number: int  # among the curves that were given
    towers: tuple[int, int]  # at its start and its end, or -1
    span: int


class OpenEnd(NamedTuple):
    """An end of a span from which no other goes on."""

    places: np.ndarray  # where its wires end
    way: np.ndarray  # onward, in plan
    has_tower: bool


def connect(curves: list[Catenary], pylons: np.ndarray) -> tuple[list[Wire], list[Tower]]:
    """Both are in order from the west. Each curve has the ends `2 * n` and `2 * n + 1`."""
    if not curves:
        return [], []
    stops = np.array([[own.start, own.end] for own in curves]).ravel()
    is_joint, bodies = _meet(curves, stops), _bodies(pylons)
    owners = _reach_pylons(curves, stops, is_joint, bodies)
    ends = np.array([curves[n // 2].at(stop) for n, stop in enumerate(stops)])
    poles = np.flatnonzero(is_joint & (owners < 0))
    poles = poles[~_are_passed(ends[poles], curves)]
    reach = np.array([_spacing(curves[n // 2]) for n in poles])
    owners[poles] = len(bodies) + linked(ends[poles, :2], reach)
    _reach_poles(curves, stops, ends, owners, len(bodies))
    is_kept = _are_spans(curves, ends, is_joint, owners)
    owners[~is_kept.repeat(2)], towers = -1, {}
    for owner in np.unique(owners[owners >= 0]).tolist():
        body = bodies[owner] if owner < len(bodies) else np.empty((0, 3))
        xyz = np.concatenate([body, ends[owners == owner]])
        centre = _centre(body if len(body) else xyz)
        towers[owner] = Tower(centre, xyz, has_class=len(body) > 0)
    order = sorted(towers, key=lambda owner: towers[owner].centre.tolist())
    numbers = {owner: n for n, owner in enumerate(order)} | {-1: -1}
    wires = [
        Wire(own.between(*stops[2 * n : 2 * n + 2]), n, (numbers[first], numbers[second]), 0)
        for n, (own, (first, second)) in enumerate(zip(curves, owners.reshape(-1, 2), strict=True))
        if is_kept[n]
    ]
    return _evened(_in_spans(wires)), [towers[owner] for owner in order]


def outline_around(xyz: np.ndarray, most: float = 8.0) -> shapely.Polygon:
    """The room that a tower may take, if it has these points or bears wires that end at them."""
    margin = np.clip(0.6 * np.hypot(*np.ptp(xyz[:, :2], axis=0)), 2, most)
    return shapely.multipoints(xyz[:, :2]).convex_hull.buffer(margin, 2)


def is_pylon(outline: shapely.Polygon) -> bool:
    """Whether a support with this much room is no pole."""
    return bool(outline.area > _PYLON_AREA)


def open_ends(wires: list[Wire]) -> list[OpenEnd]:
    spans_at, groups = defaultdict(set), defaultdict[tuple[int, bool], list[np.ndarray]](list)
    for wire in wires:
        for tower in wire.towers:
            spans_at[tower].add(wire.span)
    for _, span in groupby(wires, lambda own: own.span):
        first = None
        for wire in span:
            first, places = first or wire, wire.curve.samples(np.inf)
            for end, way in enumerate(np.outer([-1, 1], wire.curve.heading)):
                key = wire.span, way @ first.curve.heading > 0
                goes_on = (tower := wire.towers[end]) >= 0 and len(spans_at[tower]) > 1
                groups[key] += [] if goes_on else [np.r_[places[end], way, tower]]
    ends = [np.array(own) for own in groups.values() if own]
    return [OpenEnd(own[:, :3], own[0, 3:5], own[:, 5].max() >= 0) for own in ends]


def _centre(xyz: np.ndarray) -> np.ndarray:
    """Of the rectangle around a tower, which a side that got more points does not move."""
    box = shapely.oriented_envelope(shapely.multipoints(xyz[:, :2]))
    return np.array(box.centroid.coords[0])


def _spacing(curve: Catenary) -> float:
    """The most that lies between a conductor and the next on its tower, going by its span."""
    return min(max(0.08 * curve.length, 2.5), 14)


def _foot(
    curve: Catenary, end: int, place: np.ndarray, aside: float, is_sure: bool = False
) -> float | None:
    """Where along a curve it passes a support, if its end 0 or 1 may be borne there."""
    foot = float(curve.along(place))
    short = foot - curve.end if end else curve.start - foot
    most = max(
        _MOST_SHORT, _MISSING * curve.length, is_sure * min(2 * curve.length, _MOST_TO_PYLON)
    )
    is_near = -min(_MOST_OVER, curve.length / 2) < short < most
    return (
        foot if is_near and np.hypot(*(curve.at(np.array(foot))[:2] - place[:2])) < aside else None
    )


def _bodies(pylons: np.ndarray) -> list[np.ndarray]:
    cells, cell = np.unique(pylons[:, :2] // 1, axis=0, return_inverse=True)
    groups = linked(cells, np.full(len(cells), _PYLON_GAP))[cell.ravel()]
    bodies = (pylons[own] for own in members(groups))
    return [own for own in bodies if len(own) >= 10 and np.ptp(own[:, 2]) > 3]


def _meet(curves: list[Catenary], stops: np.ndarray) -> np.ndarray:
    """Move each pair of ends that run into each other to where they meet. Return which did."""
    outwards, offsets = np.tile([-1, 1], len(curves)), np.arange(-_MOST_OVER, _MOST_SHORT, 0.1)
    ends = np.array([curves[n // 2].at(stop) for n, stop in enumerate(stops)])
    ways = np.repeat([own.heading for own in curves], 2, axis=0) * outwards[:, None]
    pairs = KDTree(ends).query_pairs(2 * _MOST_SHORT, output_type="ndarray")
    pairs = pairs[(np.einsum("ij,ij->i", *ways[pairs.T]) < 0) & (np.ptp(pairs // 2, axis=1) > 0)]
    found = []
    for first, second in pairs.tolist():
        own, other = curves[first // 2], curves[second // 2]
        places = own.at(along := stops[first] + outwards[first] * offsets)
        past = (other.along(places) - stops[second]) * outwards[second]
        is_near = (past > -min(_MOST_OVER, other.length / 2)) & (past < _MOST_SHORT)
        away = np.where(is_near & (offsets > -own.length / 2), other.distances(places), np.inf)
        if away[best := away.argmin()] < _MEETING:
            there = other.along(places[best])
            peak = own.slope(along[best]) * outwards[first] + other.slope(there) * outwards[second]
            if max(abs(peak), np.hypot(*ways[[first, second]].sum(axis=0))) > LEAST_KINK:
                found.append((away[best], first, second, along[best], there))
    is_joint = np.zeros(len(stops), bool)
    for _, first, second, here, there in sorted(found):
        if not is_joint[[first, second]].any():
            is_joint[[first, second]], stops[[first, second]] = True, (here, there)
    return is_joint


def _are_passed(joints: np.ndarray, curves: list[Catenary]) -> np.ndarray:
    """Which joints lie beside the middle of another wire, so in the air and on no support."""
    middles = (own.between(own.start + 15, own.end - 15) for own in curves if own.length > 80)
    places = np.concatenate([np.empty((0, 3)), *(own.samples(1) for own in middles)])
    return np.asarray(KDTree(places).query(joints.reshape(-1, 3))[0] < 1.2)


def _reach_pylons(
    curves: list[Catenary], stops: np.ndarray, is_joint: np.ndarray, bodies: list[np.ndarray]
) -> np.ndarray:
    """The body that bears each end, or -1. Ends that met no other are moved to it."""
    owners = np.full(len(stops), -1)
    if not bodies:
        return owners
    centres = np.array([*map(_centre, bodies)])
    tree = KDTree(centres)
    for n, stop in enumerate(stops):
        end = (curve := curves[n // 2]).at(stop)
        for number in np.ravel(tree.query(end[:2], min(3, len(bodies)))[1]):
            body = bodies[number]
            arm = np.hypot(*(body[:, :2] - centres[number]).T).max()
            foot = _foot(
                curve, n % 2, centres[number], max(arm + 5, 0.4 * np.ptp(body[:, 2])), True
            )
            if foot is not None and end[2] < body[:, 2].max() + 15:
                if not is_joint[n] or abs(foot - stop) < _MOST_OVER:
                    owners[n], stops[n] = number, stop if is_joint[n] else foot
                break
    return owners


def _reach_poles(
    curves: list[Catenary], stops: np.ndarray, ends: np.ndarray, owners: np.ndarray, first: int
) -> None:
    """Give loose ends to the supports from `first` on, if other wires meet just beside them."""
    if not len(joints := np.flatnonzero(owners >= first)):
        return
    tree = KDTree(ends[joints, :2])
    for n in np.flatnonzero(owners < 0).tolist():
        curve, joint = curves[n // 2], joints[tree.query(ends[n, :2])[1]]
        if (foot := _foot(curve, n % 2, ends[joint], _spacing(curve))) is not None:
            owners[n], stops[n], ends[n] = owners[joint], foot, curve.at(np.array(foot))


def _are_spans(
    curves: list[Catenary], ends: np.ndarray, is_joint: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """Which curves are conductors. Insulators and jumpers are far shorter than those by them."""
    lengths, tree = np.array([own.length for own in curves]), KDTree(ends)
    longest = [lengths[np.array(near) // 2].max() for near in tree.query_ball_point(ends, 25)]
    is_stub = lengths < 0.15 * np.reshape(longest, (-1, 2)).max(axis=1)
    is_loose = (owners[::2] == owners[1::2]) & (lengths < _SHORTEST_LOOSE)
    return np.asarray(~is_loose & (~is_stub | is_joint.reshape(-1, 2).any(axis=1)))


def _in_spans(wires: list[Wire]) -> list[Wire]:
    """The wires with their spans. One that lacks a tower joins the span that it runs along."""
    wires = sorted(wires, key=lambda own: (min(own.towers) < 0, -own.curve.length))
    middles = np.reshape([own.curve.origin for own in wires], (-1, 2))
    tree, leaders, of_towers = KDTree(middles), list[int](), dict[frozenset[int], int]()
    for number, wire in enumerate(wires):
        if min(wire.towers) >= 0:
            leaders.append(of_towers.setdefault(frozenset(wire.towers), number))
            continue
        options = [(np.inf, number)]
        for other in (n for n in tree.query_ball_point(middles[number], 500) if n < number):
            curve, towers = wires[other].curve, {*wires[other].towers}
            along = curve.along(middles[number])
            aside = np.hypot(*(curve.at(along)[:2] - middles[number]))
            is_parallel = abs(curve.heading @ wire.curve.heading) > 0.995
            is_free = max(wire.towers) < 0 or max(towers) < 0
            most = 40 if {*wire.towers} & towers - {-1} else 15 * is_free
            if is_parallel and curve.start < along < curve.end and aside < most:
                options.append((aside, leaders[other]))
        leaders.append(min(options)[1])
    firsts = sorted({*leaders}, key=lambda own: middles[own].tolist())
    spans = {leader: span for span, leader in enumerate(firsts)}
    wires = [replace(own, span=spans[n]) for own, n in zip(wires, leaders, strict=True)]
    return sorted(
        wires, key=lambda own: (own.span, own.curve.origin.round(1).tolist(), own.curve.rise[0])
    )


def _evened(wires: list[Wire]) -> list[Wire]:
    """With each end that has no tower drawn out as far as any other of its span reaches."""
    evened = []
    for _, group in groupby(wires, lambda own: own.span):
        span = list(group)
        ends = np.concatenate([own.curve.samples(np.inf) for own in span])
        for wire in span:
            curve, stops = wire.curve, [wire.curve.start, wire.curve.end]
            for end in (end for end in (0, 1) if wire.towers[end] < 0):
                feet = (_foot(curve, end, place, 2 * _spacing(curve)) for place in ends)
                stops[end] = (min, max)[end](own for own in feet if own is not None)
            evened.append(replace(wire, curve=curve.between(*stops)))
    return evened
