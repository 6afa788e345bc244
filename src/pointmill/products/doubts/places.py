"""Doubtful places: patches with high odds, each with a reason and a correction to propose."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from scipy import ndimage

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.config.classes import BUILDING, GROUND, OTHER, VEGETATION, WATER, code_name
from pointmill.formats.fixes import Fix
from pointmill.geometry.grids import closed, trimmed
from pointmill.geometry.shapes import joined, packed, touching, unpacked
from pointmill.products import vectors
from pointmill.products.doubts import witnesses as w
from pointmill.products.doubts.odds import FALSE, HIGH, KINDS, MISSED, Odds
from pointmill.products.doubts.opinion import ANSWERS, NOISE

_LEAST, _SKIRT = 0.08, 0.7  # the odds of a place's cells; and as a share of its score
_POSSIBLE, _LIKELY = 0.2, 0.32  # scores: of a place that is listed if there is room; and always
_SMALLEST = 4  # cells
_MOST_AREA = 0.02  # of a survey, past which only likely places are listed
_THIN, _LEEWAY = 1.0, 0.3  # metres: of the points of one surface in a cell; and around those
_ROUGH, _STEP, _LOW_ROOF = 0.3, 1.0, 2.0  # metres
_SQUARE = np.ones((3, 3), bool)
# The columns of a piece. From `BEFORE` on they are its proposal, and what speaks for that.
_KIND, _CELLS, _SCORE, _BEFORE, _AFTER, _Z_MIN, _Z_MAX, _REASON, _FIGURE, _IS_OPINION = range(10)
_REASONS = (
    "Its shape is unlike a roof.",
    "This roof is rough, like a crown: its points lie {:.1f} m off a plane.",
    "This roof is only {:.1f} m high.",
    "Its shape is like a building.",
    "Its top is smooth, like a roof, and {:.1f} m high.",
    "The terrain steps by {:.1f} m here.",
    "The ground here seems to lie on something.",
    "There is hardly a ground point on {:,.0f} m², and the terrain misses its surface by {:.1f} m.",
    "Some of the ground lies under all that is around it.",
    "The terrain seems to pass by the ground.",
)
_UNLIKE, _IS_ROUGH, _IS_LOW, _LIKE, _IS_SMOOTH, _STEPS, _ON_TOP, _NO_GROUND, _UNDER, _BY = range(10)


@dataclass(frozen=True)
class Doubt:
    """A place in metres. Its `fix` has its shape."""

    kind: str
    score: float  # from 0 to 1
    reason: str
    fix: Fix


def pieces_in(block: Block, odds: Odds, top_codes: np.ndarray) -> Arrays:
    """The parts of places that lie in a block. `top_codes` are those of its highest points."""
    counts, shapes, rows = odds.grids[: w.ECHOES], [], []
    grids, first = odds.grids[:, w.PAD : -w.PAD, w.PAD : -w.PAD], block.extent(w.CELL)[0]
    has_points = counts.sum(axis=0) > 0
    may_be = counts[w.ROOF] > 0, has_points, has_points, has_points
    for kind, (wrong, own) in enumerate(zip(odds.wrong, may_be, strict=True)):
        labels, scores = _patches(wrong, own, is_object=kind == FALSE)
        labels = trimmed(labels, w.PAD)
        outlines, numbers = vectors.outlines(labels, first)
        for number, window in enumerate(ndimage.find_objects(labels), 1):
            if window and (cells := labels[window] == number).any():
                seen = grids[:, *window][:, cells]
                proposal = _proposal(
                    kind, seen, top_codes[window][cells], _step(grids, window, cells)
                )
                rows.append([kind, cells.sum(), scores[number], *proposal])
                shapes.append(shapely.multipolygons(outlines[numbers == number]))
    return {**packed(shapes, "doubts"), "doubts table": np.reshape(rows, (-1, _IS_OPINION + 1))}


def doubts_in(parts: Sequence[Arrays], area: float, kinds: Iterable[int]) -> list[Doubt]:
    """The whole places of some kinds, the likeliest first, in a survey of so many square metres."""
    pieces = np.concatenate([unpacked(part, "doubts") for part in parts])
    table, found = np.concatenate([part["doubts table"] for part in parts]), []
    for kind in kinds:
        shapes, rows = pieces[table[:, _KIND] == kind], table[table[:, _KIND] == kind]
        for members in touching(shapes):
            if rows[members, _CELLS].sum() >= _SMALLEST:
                found.append(_doubt(joined(shapes[members]), rows[members]))
    found.sort(key=lambda own: (-own.score, own.fix.shape.bounds))
    left, kept = _MOST_AREA * area, []
    for doubt in found:
        cost = doubt.fix.shape.buffer(1, 1).area  # with the margin that one looks at
        if doubt.score >= _LIKELY or cost <= left:
            kept.append(doubt)
            left -= cost
    return kept


def _patches(
    wrong: np.ndarray, may_be: np.ndarray, is_object: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The labels of the places, and the score of each label."""
    wrong = np.where(closed(may_be, 3), wrong, 0)
    labels, count = ndimage.label(wrong > _LEAST, _SQUARE)
    peaks, near = np.zeros(count + 1), ndimage.uniform_filter(wrong, 3)
    np.maximum.at(peaks, labels[labels > 0], near[labels > 0])
    labels, count = ndimage.label((labels > 0) & (wrong > _SKIRT * peaks[labels]), _SQUARE)
    scores = np.zeros(count + 1)
    np.maximum.at(scores, labels[labels > 0], near[labels > 0])
    labels *= (scores >= _POSSIBLE)[labels]
    if is_object:  # a correction should leave no fringe, and take nothing of a wider roof
        rest = may_be & (labels == 0)
        is_fringe = rest & ~ndimage.binary_opening(rest, _SQUARE[1:, 1:]) & (wrong > _LEAST)
        labels = np.where(is_fringe, ndimage.maximum_filter(labels, 3), labels)
    return labels, scores


def _step(grids: np.ndarray, window: tuple[slice, ...], cells: np.ndarray) -> float:
    """The greatest rise of the terrain from one cell to the next, in and around a place."""
    around = grids[w.TERRAIN][*(slice(max(own.start - 1, 0), own.stop + 1) for own in window)]
    return float(max(np.nan_to_num(np.abs(np.diff(around, axis=n))).max(initial=0) for n in (0, 1)))


def _proposal(kind: int, cells: np.ndarray, top_codes: np.ndarray, step: float) -> list[float]:
    """The columns from `_BEFORE` on, for a place with these witnesses in its cells."""
    on_terrain, on_roofs, on_rest = (
        dict(zip(ANSWERS, own, strict=True)) for own in w.votes(cells).sum(-1)
    )
    terrain, top, bottom = np.nan_to_num(
        cells[w.TERRAIN : w.BOTTOM + 1, cells[: w.ECHOES].any(axis=0)]
    )
    if not len(top):
        return [GROUND, OTHER, -math.inf, math.inf, _BY, 0, 0]
    is_thin, height = top - bottom < _THIN, float(np.median(top - terrain))
    roughness, has_ground = float(np.median(cells[w.ROUGHNESS])), np.mean(cells[w.GROUND] > 0)
    rest = _commonest(
        top_codes[~np.isin(top_codes, (0, GROUND, WATER, BUILDING, w.OVERLAP))], OTHER
    )
    anywhere = -math.inf, math.inf

    def instead_of(code: int, votes: dict[int, float], usual: int) -> int:
        best = max((own for own in votes if own != code), key=votes.__getitem__)
        return best if votes[best] > 0.05 * sum(votes.values()) else usual

    def proposed(
        codes: tuple[int, int], heights: tuple[float, float], votes: dict[int, float], *why: float
    ) -> list[float]:
        return [*codes, *heights, *why, votes[codes[1]] > 0.5 * sum(votes.values())]

    if kind == FALSE:
        after = instead_of(BUILDING, on_roofs, VEGETATION if roughness > _ROUGH else OTHER)
        why = (_IS_ROUGH, roughness) if roughness > _ROUGH else (_UNLIKE, 0)
        why = (_IS_LOW, abs(height)) if why[0] == _UNLIKE and height < _LOW_ROOF else why
        return proposed((BUILDING, after), anywhere, on_roofs, *why)
    if (kind == HIGH and has_ground > 0.2) or (kind == MISSED and height < _LEEWAY):
        after = BUILDING if kind == MISSED else instead_of(GROUND, on_terrain, OTHER)
        why = (_STEPS, step) if step > _STEP else (_ON_TOP, 0)
        return proposed((GROUND, after), anywhere, on_terrain, *why)
    surface = (top[is_thin] if is_thin.mean() > 0.2 else bottom + _LEEWAY).max() + _LEEWAY
    if kind == MISSED:
        why = (_IS_SMOOTH, height) if roughness < _ROUGH else (_LIKE, 0)
        return proposed((rest, BUILDING), (terrain.min() + _LEEWAY, surface), on_rest, *why)
    if on_terrain[NOISE] > 0.2 * sum(on_terrain.values()) > 0:
        return proposed((GROUND, NOISE), (-math.inf, terrain.min() + _THIN), on_terrain, _UNDER, 0)
    why = (_NO_GROUND, abs(float(np.median(bottom - terrain)))) if has_ground < 0.2 else (_BY, 0)
    before = BUILDING if cells[w.ROOF].sum() > cells[w.REST].sum() else rest
    if not is_thin.mean() > 0.5:  # plants stand on it, and only the lowest points may be ground
        surface = float(np.quantile(bottom, 0.25)) + _LEEWAY
    votes = on_roofs if before == BUILDING else on_rest
    return proposed((before, GROUND), (-math.inf, surface), votes, *why)


def _commonest(codes: np.ndarray, otherwise: int) -> int:
    return int(np.bincount(codes).argmax()) if len(codes) else otherwise


def _doubt(shape: shapely.Geometry, rows: np.ndarray) -> Doubt:
    """A place, with the proposal of its largest piece."""
    main = rows[rows[:, _CELLS].argmax()]
    kind, before, after, reason = main[[_KIND, _BEFORE, _AFTER, _REASON]].astype(int).tolist()
    alike = rows[(rows[:, _BEFORE] == before) & (rows[:, _AFTER] == after)]
    figures = [shape.area] * (reason == _NO_GROUND) + [main[_FIGURE]]
    text = _REASONS[reason].format(*figures)
    if main[_IS_OPINION]:
        name = code_name(after).replace("_", " ")
        text += f" With the scene turned, the built-in model takes it for {name}."
    fix = Fix(shape, after, (before,), float(alike[:, _Z_MIN].min()), float(alike[:, _Z_MAX].max()))
    return Doubt(KINDS[kind], float(rows[:, _SCORE].max()), text, fix)
