"""The check's work on one block."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.codes import COPY, REAL, UNSURE, WITHHELD, selecting
from pointmill.collection.region import Region
from pointmill.collection.run import Needs
from pointmill.geometry.grids import trimmed
from pointmill.geometry.shapes import packed
from pointmill.products import vectors
from pointmill.products.doubts import witnesses as w
from pointmill.products.doubts.odds import odds_of
from pointmill.products.doubts.places import pieces_in
from pointmill.products.doubts.witnesses import CELL, PAD
from pointmill.products.qa.coverage import Coverage
from pointmill.products.qa.overview import CODE_COLOURS, Overview
from pointmill.products.qa.spikes import spikes_and_pits
from pointmill.products.qa.strips import line_differences

_UNSURE_WINDOW, _UNSURE_FRACTION = 5, 0.4  # cells; of the points in them
_COVER_WINDOW, _VEGETATED = 5, 0.15  # likewise, for what stands around a checkpoint
_HOLE = 3  # cells along a place without points that is left out of the area


@dataclass(frozen=True)
class Check:
    """The stage that gives a block's counts, findings and checkpoints, and a small map."""

    coverage: Coverage
    strip_cell: int  # metres
    shrink: int  # cells along the side of one cell of the overview
    ground_codes: Sequence[int]  # of the points that may be spikes and pits
    is_too_sparse: bool  # to show the smallest void of the specification
    places: np.ndarray = field(repr=False)  # of the checkpoints
    digest: str  # of those, and of where points are expected
    region: Region

    @property
    def needs(self) -> Needs:
        reach = max(PAD * CELL, self.coverage.void + self.coverage.fine, 2 * self.coverage.even)
        finest = min(4 * self.coverage.fine, CELL)  # its grid has few layers
        return Needs(points=reach, terrain=w.NEEDS.terrain, finest=finest, fills_gaps=True)

    def on_block(self, block: Block) -> Arrays:
        odds, first = block.shared(odds_of), block.extent(CELL)[0]
        grids = odds.grids
        voids, layers = self.coverage.on_block(block, grids)
        inside = self.region.holds_metres(block.centres(CELL))
        lines, apart = line_differences(block, grids, layers["wet"] | ~inside, self.strip_cell)
        seen = block.rasterize(
            CELL, PAD, selecting(*REAL), tags=lambda p: p.codes.astype(np.uint32)
        )
        unsure = np.zeros_like(seen.count)
        if any((own.flags & UNSURE).any() for own in block.points()):
            unsure = block.rasterize(CELL, PAD, selecting(*REAL, having=UNSURE)).count
        ground, has_points = trimmed(block.terrain(CELL, PAD), PAD), seen.count > 0
        is_hole = ndimage.grey_opening(~has_points, max(_HOLE, round(self.coverage.void)))
        top_codes = trimmed(seen.tag, PAD)
        colours = CODE_COLOURS[top_codes].transpose(2, 0, 1) * trimmed(has_points, PAD)
        layers |= {
            "points": trimmed(seen.count, PAD),
            "area": trimmed(~is_hole, PAD) & (trimmed(has_points, PAD) | ~np.isnan(ground)),
            "unsure": trimmed(unsure, PAD),
            "height": np.nan_to_num(ground),
            "known": ~np.isnan(ground),
            "apart": np.nan_to_num(apart),
            "compared": ~np.isnan(apart),
            "seen": trimmed(has_points, PAD),
            **dict(zip(("red", "green", "blue"), colours, strict=True)),
        }
        seen_cells = np.array(layers["seen"].sum())
        if not inside.all():
            layers = {name: own * inside for name, own in layers.items()}
        overview = Overview.shrunk(layers, first, self.shrink)
        return {
            **voids,
            **lines,
            **pieces_in(block, odds, top_codes),
            **spikes_and_pits(block, self.ground_codes),
            **packed(_unsure(unsure, seen.count, is_hole, first), "unsure"),
            **self._at_checkpoints(block, grids),
            **_tallies(block, self.region),
            "seen": seen_cells,
            "first": overview.first,
            "overview": overview.sums,
        }

    def _at_checkpoints(self, block: Block, grids: np.ndarray) -> Arrays:
        """The terrain's height at each, and the share of the points around it that are plants."""
        found, own = np.full((2, len(self.places)), np.nan), block.holds(self.places)
        if own.any():
            plants, every = (
                ndimage.uniform_filter(counts, _COVER_WINDOW)
                for counts in (
                    grids[w.REST] - grids[w.LOW] - grids[w.UNDER],
                    grids[: w.ECHOES].sum(0),
                )
            )
            cells = np.floor(self.places[own]).astype(np.int64) - block.extent(CELL, PAD)[0]
            is_vegetated = (plants > _VEGETATED * every + 1e-4)[*cells.T]
            found[:, own] = block.terrain_at(self.places[own]), is_vegetated
        return {"checkpoints": found}


def _unsure(
    unsure: np.ndarray, points: np.ndarray, is_hole: np.ndarray, first: np.ndarray
) -> np.ndarray:
    """The outlines of the places where many points have a low confidence."""
    if not unsure.any():
        return np.empty(0, object)
    near = [ndimage.uniform_filter(own.astype(float), _UNSURE_WINDOW) for own in (unsure, points)]
    doubted = (near[0] > _UNSURE_FRACTION * near[1] + 1e-6) & ~is_hole
    return vectors.outlines(trimmed(doubted, PAD), first)[0]


def _tallies(block: Block, region: Region) -> Arrays:
    """The block's own points by code, with and without the withheld; and those with no return."""
    codes, unnumbered = np.zeros((2, 256), np.int64), 0
    for points in block.points():
        own = block.holds(points.xyz) & (points.flags < COPY)
        own &= region.holds_metres(points.xyz[:, :2])
        codes[0] += np.bincount(points.codes[own], minlength=256)
        codes[1] += np.bincount(points.codes[own & (points.flags & WITHHELD > 0)], minlength=256)
        unnumbered += int((points.pulses["return_number"][own] == 0).sum())
    return {"codes": np.array([codes[0], codes[0] - codes[1]]), "unnumbered": np.array(unnumbered)}
