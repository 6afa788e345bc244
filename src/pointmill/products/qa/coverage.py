"""Where first returns are missing: voids, uneven cells, and tiles that a survey lacks.

A place without points is excused on water, on a roof, and in the shadow of something tall.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely
from scipy import ndimage

from pointmill.collection.block import Block, cells_in
from pointmill.collection.cache import Arrays
from pointmill.collection.codes import REAL, selecting
from pointmill.collection.run import Parts
from pointmill.collection.summary import Summary
from pointmill.collection.water.bodies import Water
from pointmill.geometry.grids import trimmed
from pointmill.geometry.shapes import covering, joined, packed, scaled, touching, unpacked
from pointmill.products import vectors
from pointmill.products.doubts import witnesses as w
from pointmill.products.doubts.witnesses import CELL, PAD

_FINE = 5  # cells along the narrowest void
_OUTLINE_WINDOW = 9  # cells; the surveyed outline may lie up to 4 m beyond the last points
_SHORE, _FROM_WATER_POINT = 3, 15  # cells
_SOLID, _SHADOW = 2.0, 0.5  # metres over the terrain; and a shadow's length for each of those
_SMOOTH, _BEHIND_CROWN = 0.1, 2.0  # metres off a plane; and the reach of a crown's shadow
_LONGEST_SHADOW = 12  # cells
_ROOF_RIM = 0.7  # of a void's rim, on a dark roof
_ALIGNED, _FULL, _MOST_MISSING = 0.05, 0.5, 2.2  # of a tile's side; of its area; tiles in a row


@dataclass(frozen=True)
class Coverage:
    """How it is measured. Lengths are in metres."""

    void: float  # the side of the smallest
    even: float  # that of a cell which should have a first return
    expected: bytes = field(repr=False)  # as WKB: where there should be points
    is_area: bool  # whether that is the whole project, or only adds to the surveyed outline

    @property
    def fine(self) -> float:
        return self.void / _FINE

    def on_block(self, block: Block, grids: np.ndarray) -> tuple[Arrays, dict[str, np.ndarray]]:
        """The pieces of voids, and the layers of the overview."""
        is_empty = grids[: w.ECHOES].sum(axis=0) == 0
        is_wet = _wet(block, grids, is_empty)
        is_dry = self._inside(block) & ~is_wet
        is_lit = is_dry & ~_hidden(grids, is_empty) if (is_dry & is_empty).any() else is_dry
        is_void = _pulses(block, self.fine, _FINE) == 0
        is_void &= _resampled(is_lit, block, self.fine, _FINE)
        is_void = trimmed(ndimage.grey_opening(is_void, _FINE), _FINE)
        pieces = vectors.outlines(is_void, block.extent(self.fine)[0])[0]
        is_counted = trimmed(is_lit, PAD)
        if len(pieces):  # a void fails its own check, and not those of the density too
            is_counted = is_counted & ~(
                _at_cells(is_void, block, self.fine) & trimmed(is_empty, PAD)
            )
        is_hit = _at_cells(_pulses(block, self.even, 1) > 0, block, self.even, 1)
        pulses, repeated = _pulses(block, CELL, 0) * is_counted, _repeated_share(block)
        layers = {
            "counted": is_counted,
            "pulses": pulses * (1 - repeated),
            "repeats": pulses * repeated,
            "hidden": trimmed(is_dry & ~is_lit, PAD),
            "even": is_hit & is_counted,
            "dry": trimmed(is_dry, PAD),
            "wet": trimmed(is_wet, PAD),
        }
        return packed(pieces, "voids"), layers

    def voids(self, parts: Parts, water: Water | None) -> tuple[list[shapely.Geometry], float]:
        """The whole voids, and the square metres of those that lie beyond every block."""
        done = shapely.union_all(shapely.box(*cells_in(parts.boxes, self.fine).reshape(-1, 4).T))
        lakes = [shapely.force_2d(body.shape) for body in water.bodies] if water else []
        rest = shapely.from_wkb(self.expected) - shapely.union_all(lakes).buffer(_SHORE)
        beyond = shapely.get_parts(scaled(np.array([rest]), 1 / self.fine)[0] - done)
        beyond = beyond[~shapely.is_empty(shapely.buffer(beyond, -_FINE / 2))]
        found = (unpacked(part, "voids") for part in parts.each("voids", "voids_ends"))
        pieces = np.concatenate([beyond, *found])
        wholes = np.array([joined(pieces[members]) for members in touching(pieces)], object)
        return list(scaled(wholes, self.fine)), float(shapely.area(beyond).sum()) * self.fine**2

    def _inside(self, block: Block) -> np.ndarray:
        centres = block.centres(CELL, PAD)
        inside = np.zeros(centres.shape[:2], bool)
        if not self.is_area:
            inside = ndimage.minimum_filter(block.is_surveyed(CELL, PAD), _OUTLINE_WINDOW)
        if not (shape := shapely.from_wkb(self.expected)).is_empty:
            inside.flat[covering(shape, centres.reshape(-1, 2))] = True
        return inside


def missing_tiles(summaries: Sequence[Summary]) -> shapely.Geometry:
    """The places that the files surround, or that lie between two alike in a row or a column."""
    boxes = np.array([own.bounds for own in summaries])
    sides, rectangles = np.ptp(boxes, axis=1), shapely.box(*boxes.reshape(-1, 4).T)
    is_full = np.array([own.area for own in summaries]) >= _FULL * sides.prod(axis=1)
    union, found = shapely.union_all(shapely.buffer(rectangles, 1, join_style="mitre")), []
    for along, across in ((0, 1), (1, 0)):
        for box, side in zip(boxes[is_full], sides[is_full], strict=True):
            apart = np.abs(boxes[:, :, across] - box[:, across]).max(axis=1)
            gaps = boxes[:, 0, along] - box[1, along]
            is_next = is_full & (apart <= _ALIGNED * side[across]) & (gaps > -side[along] / 2)
            if 2 < (gap := gaps[is_next].min(initial=np.inf)) <= _MOST_MISSING * side.max():
                slot = box.copy()
                slot[:, along] = box[1, along], box[1, along] + gap
                found.append(shapely.box(*slot.ravel()))
    holes = (ring for part in shapely.get_parts(union) for ring in part.interiors)
    return shapely.union_all([shapely.Polygon(), *found, *map(shapely.Polygon, holes)]) - union


def _pulses(block: Block, cell: float, pad: int) -> np.ndarray:
    return block.rasterize(cell, pad, selecting(*REAL), first_returns=True).count


def _repeated_share(block: Block) -> float:
    """Of the points, those that lie just where another does, by a sample of narrow strips."""
    real, sample = selecting(*REAL), []
    for own in block.points():
        near = np.flatnonzero((own.xyz[:, 0] * 8).astype(np.int64) & 31 == 0)
        sample.append(own.xyz[near[real[own.flags[near]] & block.holds(own.xyz[near])]])
    places = np.concatenate(sample) - [*block.box[0], 0]
    keys = places[:, 0] * 1e7 + places[:, 1] + 1j * places[:, 2]
    return 1 - len(np.unique(keys)) / len(keys) if len(keys) else 0.0


def _wet(block: Block, grids: np.ndarray, is_empty: np.ndarray) -> np.ndarray:
    """Water bodies with their shores, and the empty cells whose nearest points are water."""
    is_wet = grids[w.WET] > grids[w.GROUND]
    if is_wet.any():
        away, nearest = ndimage.distance_transform_edt(is_empty, return_indices=True)
        is_wet = is_wet[*nearest] & (away <= _FROM_WATER_POINT)
    if block.water:
        centres = block.centres(CELL, PAD).reshape(-1, 2)
        is_wet |= block.water.covers(centres, _SHORE).reshape(is_wet.shape)
    return np.asarray(is_wet)


def _hidden(grids: np.ndarray, is_empty: np.ndarray) -> np.ndarray:
    """The gaps on a roof, and those within a shadow's length of something tall.

    Pulses pass through a crown, so its shadow is short. A roof with no class is smooth.
    """
    is_gap = ndimage.grey_opening(is_empty, 2)
    is_raised = np.nan_to_num(grids[w.BOTTOM] - grids[w.TERRAIN]) > _SOLID
    is_closed = is_raised & (grids[w.ECHOES] == 0) & (grids[w.ROUGHNESS] < _SMOOTH)
    is_solid = ndimage.grey_opening(is_closed, 3) | (grids[w.ROOF] + grids[w.DECK] > 0)
    if not (is_gap.any() and (is_solid | is_raised).any()):
        return np.zeros_like(is_gap)
    is_solid |= is_raised & ndimage.maximum_filter(is_solid, 3)  # its edges are rough
    shadow = 1 + _SHADOW * np.nan_to_num(grids[w.TOP] - grids[w.TERRAIN])
    reach = np.where(is_solid, shadow, _BEHIND_CROWN * is_raised)
    for _ in range(min(int(reach.max()), _LONGEST_SHADOW)):
        reach = np.maximum(reach, (ndimage.maximum_filter(reach, 3) - 1) * is_empty)
    gaps, _ = ndimage.label(is_gap)
    rims = (ndimage.maximum_filter(gaps, 3) * ~is_empty).ravel()
    solid, every = (np.bincount(rims, own, gaps.max() + 1) for own in (is_solid.ravel(), None))
    return np.asarray(is_gap & ((reach > 0) | (solid > _ROOF_RIM * every)[gaps]))


def _resampled(cells: np.ndarray, block: Block, cell: float, pad: int) -> np.ndarray:
    """A padded grid of the witnesses, at the centres of other cells."""
    return _nearest(cells, block.extent(CELL, PAD)[0], CELL, block.extent(cell, pad), cell)


def _at_cells(cells: np.ndarray, block: Block, cell: float, pad: int = 0) -> np.ndarray:
    """Another grid, at the centres of the block's own square metres."""
    return _nearest(cells, block.extent(cell, pad)[0], cell, block.extent(CELL), CELL)


def _nearest(
    cells: np.ndarray, first: np.ndarray, cell: float, extent: np.ndarray, other: float
) -> np.ndarray:
    for axis, ends in enumerate(extent.T):
        places = np.floor((np.arange(*ends) + 0.5) * other / cell).astype(np.intp) - first[axis]
        cells = cells.take(places, axis, mode="clip")
    return cells
