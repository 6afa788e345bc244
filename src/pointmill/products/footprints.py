"""Building footprints: one polygon for each building, with its heights and a confidence."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from scipy import ndimage

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.canopy import ground_model
from pointmill.collection.codes import Role, selecting
from pointmill.collection.run import Needs, Parts
from pointmill.formats.layers.features import Features
from pointmill.formats.layers.writing import LayerOutput
from pointmill.geometry.grids import closed, eroded, trimmed
from pointmill.geometry.shapes import joined, packed, scaled, touching, unpacked
from pointmill.products import vectors
from pointmill.products.doubts import witnesses
from pointmill.products.doubts.odds import FALSE, odds_of
from pointmill.products.product import Made, Product, option
from pointmill.products.run import ProductRun
from pointmill.products.walls import straightened
from pointmill.progress import counted, log, notice

_CELL = 0.5  # metres
_WIDEST_GAP = 6  # cells, as the radius of a part of a roof that may have no points
# The cells over which points are joined, and the least width of a glass roof then. Sparse points
# need the wider join, which alone would also fill the alleys between houses.
_GLASS_WIDTHS = {3: 7, 5: 11, 7: 17}
# A roof is smooth where few neighbouring points, within some cells, differ by more than a step.
_STEP, _MOST_STEPS = 1.0, 30  # metres; and percent of them
_NEIGHBOURS, _SMOOTH_WIDTH = 4, 11  # cells
_PAD = 2 * _WIDEST_GAP + 4 + max(_GLASS_WIDTHS.values()) + _NEIGHBOURS + _SMOOTH_WIDTH // 2
_SMALLEST_YARD = 6.0  # square metres
_ROOF_QUANTILE, _ROOF_STEP = 0.9, 0.05  # of the roof's cells; metres


class Footprints(Product):
    """Write a polygon for each building."""

    CHECKS = True

    min_area: float = option(5.0, "M2", "The smallest building, in square metres.", ge=0)

    @property
    def roles(self) -> set[Role]:
        return {Role.TERRAIN, Role.BUILDING}

    @property
    def needs(self) -> Needs:
        return replace(witnesses.NEEDS, points=max(_PAD * _CELL, witnesses.PAD), finest=_CELL)

    def claim(self, run: ProductRun, out: Path) -> LayerOutput:
        return run.claim_layers(out, "footprints")

    def on_block(self, block: Block) -> Arrays:
        """The buildings inside the block, and the pieces of those that touch its border.

        A piece has the sum and the count of the terrain under it, its tag, the sum of the odds
        that its roof is none, and a histogram of that roof, all of which can be joined.
        """
        roofs, (first, end) = (
            block.rasterize(_CELL, _PAD, selecting(Role.BUILDING)),
            block.extent(_CELL),
        )
        bare = block.rasterize(_CELL, _PAD, selecting(Role.TERRAIN)).count
        covered = trimmed(_covered(roofs.count, bare, roofs.top), _PAD)
        objects, count = ndimage.label(covered, np.ones((3, 3)))
        patches, numbers = vectors.outlines(objects, first)
        order, owner = np.argsort(numbers, kind="stable"), objects[covered] - 1
        shapes = (
            shapely.multipolygons(patches[order], indices=numbers[order] - 1) if count else patches
        )
        top, tags = (trimmed(grid, _PAD)[covered] for grid in (roofs.top, roofs.tag))
        ground = ground_model(block, _CELL, 0)[covered] if count else top
        known, seen = ~np.isnan(ground), ~np.isnan(top)
        sums = [np.bincount(owner[known], z, count) for z in (ground[known], None)]
        odds = _odds_of_no_roof(block)[covered] if count else top
        doubts = np.bincount(owner[seen], odds[seen], count)
        table = np.column_stack([*sums, vectors.commonest_tags(owner, tags, count), doubts])
        levels, counts = np.unique(
            owner[seen] + 1j * np.rint(top[seen] / _ROOF_STEP), return_counts=True
        )
        histogram = np.column_stack([levels.real, levels.imag, counts]).astype(np.int64)
        bounds = shapely.bounds(shapes).reshape(-1, 2, 2)
        is_cut = ((bounds[:, 0] == first) | (bounds[:, 1] == end)).any(axis=1)

        def pieces(chosen: np.ndarray) -> Arrays:
            rows = histogram[chosen[histogram[:, 0]]]
            rows[:, 0] = chosen.cumsum()[rows[:, 0]] - 1
            return {**packed(shapes[chosen]), "table": table[chosen], "roofs": rows}

        whole, facts = _buildings([pieces(~is_cut)], self.min_area, _outline)
        return {**pieces(is_cut), **packed(whole, "whole"), "facts": facts}

    def write(self, run: ProductRun, claimed: LayerOutput, parts: Parts) -> Made:
        frame, found = run.frame, list(parts)
        with vectors.remembering(_outline, run.cache, run.keep("outlines")) as outline:
            shapes, facts = _buildings(found, self.min_area, outline)
        shapes = np.concatenate([shapes, *(unpacked(part, "whole") for part in found)])
        order = np.lexsort(shapely.bounds(shapes).T[::-1])  # from the south-west onwards
        facts = np.concatenate([facts, *(part["facts"] for part in found)])
        ground, roof, tags, confidence = facts[order].T
        if not len(shapes) and (points := int(run.survey.roles[Role.BUILDING])):
            log.warning(
                "Class 6 has %s, but no roof among them is 1.5 m wide and covers %g m².",
                counted(points, "point"),
                self.min_area,
            )
        elif not len(shapes):
            notice("There are no buildings (class 6).")
        shapes = scaled(shapes[order], 1 / frame.metres_per_unit)
        fields = {
            "id": vectors.ids_of(tags.astype(np.int64)),
            "area": shapely.area(shapes).round(2),
            "ground_z": (ground / frame.metres_per_height_unit).round(2),
            "height": ((roof - ground) / frame.metres_per_height_unit).round(2),
            "confidence": confidence.round(2),
        }
        claimed.write(
            [Features("footprints", "Polygon", shapes, fields, fields["ground_z"])], frame.wkt
        )
        sentence = f"Found {counted(len(shapes), 'building')}."
        return Made(claimed.paths, {"buildings": len(shapes)}, sentence)


def _odds_of_no_roof(block: Block) -> np.ndarray:
    odds, times = block.shared(odds_of).wrong[FALSE], round(witnesses.CELL / _CELL)
    return trimmed(odds, witnesses.PAD).repeat(times, 0).repeat(times, 1)


def _covered(roof: np.ndarray, ground: np.ndarray, tops: np.ndarray) -> np.ndarray:
    """The cells under a building, from their counts of roof and ground points and roof heights.

    A cell with neither goes by the nearest that has some, so the density of the points does not
    matter. Where pulses reach the ground under the eaves, the wall is further in.
    """
    if not roof.any():
        return roof > 0
    ground = np.where(_see_through(roof > 0, ground > 0, tops), 0, ground)
    if not (is_roof := roof > ground).any():
        return is_roof
    nearest = ndimage.distance_transform_edt(roof + ground == 0, return_indices=True)[1]
    spread = ndimage.distance_transform_edt(~is_roof) <= _WIDEST_GAP
    # Beside water or a shadow, there is no ground to say where the building ends.
    is_within = ndimage.distance_transform_edt(np.pad(spread, 1))[1:-1, 1:-1] >= _WIDEST_GAP
    covered = is_roof[*nearest] & is_within
    covered = ndimage.uniform_filter(covered * np.float32(1), 3) > 0.5
    return ~closed(~covered, 3)


def _see_through(has_roof: np.ndarray, has_ground: np.ndarray, tops: np.ndarray) -> np.ndarray:
    """The cells where a smooth roof and ground are mixed over more than any eaves' width.

    That is so under glass. Stray roof points in a canopy are mixed with ground too, but are rough.
    """
    mixed: dict[int, np.ndarray] = {}
    for join, width in _GLASS_WIDTHS.items():
        cells = closed(has_roof, join) & closed(has_ground, join)
        mixed |= {width: cells} if eroded(cells, width).any() else {}
    if not mixed:
        return np.zeros_like(has_roof)
    away, nearest = ndimage.distance_transform_edt(~has_roof, return_indices=True)
    heights = np.where(away <= _NEIGHBOURS, tops[*nearest], np.nan)
    excess = np.zeros(heights.shape, np.int32)  # of steps over their share, in percent
    for axis in (0, 1):
        rise = np.abs(np.diff(heights, axis=axis, append=np.nan))
        borders = np.diff(nearest, axis=axis + 1, append=0).any(axis=0) & ~np.isnan(rise)
        excess += 100 * (rise > _STEP) - _MOST_STEPS * borders
    for axis in (0, 1):
        excess = ndimage.correlate1d(excess, np.ones(_SMOOTH_WIDTH), axis)
    wide = [~closed(~cells | (excess > 0), width) for width, cells in mixed.items()]
    return np.asarray(np.any(wide, axis=0))


def _buildings(
    parts: Sequence[Arrays], min_area: float, outline: vectors.Drawing
) -> tuple[np.ndarray, np.ndarray]:
    """Join pieces. Return the outlines, and their ground levels, roofs, tags and confidences."""
    pieces = np.concatenate([unpacked(part) for part in parts])
    table, shapes, facts = np.concatenate([part["table"] for part in parts]), [], []
    firsts = np.cumsum([0, *(len(part["table"]) for part in parts)])
    roofs = np.concatenate([p["roofs"] + [at, 0, 0] for p, at in zip(parts, firsts, strict=False)])
    starts = np.searchsorted(roofs[:, 0], np.arange(len(pieces) + 1))
    areas = shapely.area(pieces) * _CELL**2
    for members in touching(pieces):
        rows = np.concatenate([roofs[starts[piece] : starts[piece + 1]] for piece in members])
        if areas[members].sum() < min_area or not len(rows):
            continue
        total, count, _, doubts = table[members].sum(axis=0)
        tag, confidence = (
            table[members[table[members, 1].argmax()], 2],
            1 - doubts / rows[:, 2].sum(),
        )
        level = np.quantile(rows[:, 1], _ROOF_QUANTILE, weights=rows[:, 2], method="inverted_cdf")
        shapes.append(outline(pieces[members]))
        facts.append((total / count if count else math.nan, level * _ROOF_STEP, tag, confidence))
    return np.array(shapes, object), np.reshape(facts, (-1, 4))


def _outline(pieces: np.ndarray) -> shapely.Geometry:
    """The walls of a building, in metres, from the cells of its pieces."""
    outline = shapely.transform(joined(pieces), lambda xy: xy * _CELL)
    if outline.geom_type != "Polygon":  # its parts meet at corners
        outline = outline.buffer(0.01, join_style="mitre")
    yards = [ring for ring in outline.interiors if shapely.Polygon(ring).area >= _SMALLEST_YARD]
    return straightened(shapely.Polygon(outline.exterior, yards))
