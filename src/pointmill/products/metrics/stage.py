"""The metrics of a block's cells, and the returns of the stands that reach those."""

import math
from dataclasses import dataclass

import numpy as np
import shapely

from pointmill.collection.block import Block, grown
from pointmill.collection.cache import Arrays
from pointmill.collection.codes import COPY, REAL, STRAY, Role, selecting
from pointmill.collection.run import Needs
from pointmill.config.classes import BRIDGE, BUILDING, PYLON, WIRE
from pointmill.geometry.grids import closed, eroded, trimmed
from pointmill.geometry.polygons import PlanIndex
from pointmill.geometry.shapes import ShapeIndex, patches_of
from pointmill.products.metrics.definitions import Definitions, grouped, keys_of
from pointmill.products.tiled_raster import raster_part

WHOLE = 0.95  # the share of a cell or a stand that must be surveyed, unless it is partial

_IS_BUILT = np.isin(np.arange(256), [BUILDING, WIRE - 1, WIRE, PYLON, PYLON + 1, BRIDGE])
# A tree that stands alone has as few returns as a stray, in a sparse survey.
_COUNTED, _TALLEST = selecting(*REAL) | selecting(Role.VEGETATION, without=COPY), 70.0  # metres
_RIM = 4.0  # metres, by which the surveyed outline may lie outside the points


@dataclass(frozen=True)
class Returns:
    """The stage. A block has the returns of its cells, some of which lie outside it."""

    cell: float
    definitions: Definitions
    stands: ShapeIndex

    @property
    def needs(self) -> Needs:
        reach = self.cell / 2 + 2 * _RIM
        return Needs(reach, reach, max(self.cell, 1), min(self.cell, 1), self.cell, fills_gaps=True)

    def on_block(self, block: Block) -> Arrays:
        first, end = extent = block.extent(self.cell)
        shape, box = end - first, extent * self.cell
        of_cells, of_stands = [], [np.empty((0, 3), np.int64)]
        for points, heights in block.heights_in(grown(box, 1e-3), _COUNTED):
            heights[(points.flags & STRAY > 0) & ((heights > _TALLEST) | (heights < 0))] = np.nan
            heights[_IS_BUILT[points.codes]] = 0
            x = np.floor(points.xyz[:, 0] / self.cell) - first[0]
            y = np.ceil(points.xyz[:, 1] / self.cell) - (first[1] + 1)  # rows run from the north
            own = ~np.isnan(heights) & (x >= 0) & (x < shape[0]) & (y >= 0) & (y < shape[1])
            keys = keys_of(heights[own], points.pulses["return_number"][own] <= 1)
            of_cells.append(grouped(keys, (x * shape[1] + y)[own].astype(np.int64)))
            near = self.stands.near(box)
            index = PlanIndex(points.xyz[own & bool(near)])
            for stand in near:
                levels = np.unique(
                    keys[index.inside(self.stands.shapes[stand])], return_counts=True
                )
                of_stands.append(np.insert(np.transpose(levels), 0, stand, axis=1))
        keys = np.sort(np.concatenate(of_cells))
        bands = self.definitions.of(keys, np.ones_like(keys), shape.prod()).reshape(-1, *shape)
        covered, fine = self._covered(block)
        share = covered.reshape(shape[0], -1, shape[1], len(covered) // shape[0]).mean(axis=(1, 3))
        bands = np.concatenate([bands, [share, share < WHOLE]])
        bands[:, (share == 0) & (bands[-4] == 0)] = np.nan
        return {
            **raster_part(block, self.cell, bands),
            "returns": np.concatenate(of_stands).astype(np.int32),
            "areas": self._surveyed_areas(covered, box, fine),
        }

    def _covered(self, block: Block) -> tuple[np.ndarray, float]:
        """Which finer cells of the block's own are surveyed, and their side."""
        fine = self.cell / (times := math.ceil(self.cell))
        rim, more = math.ceil(_RIM / fine), math.ceil(self.cell / 2 / fine) + 1
        has_points = block.rasterize(fine, rim + more, selecting(*REAL)).count > 0
        inner = eroded(block.is_surveyed(fine, rim + more), 2 * rim + 1)
        covered = trimmed(closed(has_points | inner, rim | 1), rim)
        start, end = block.extent(self.cell) * times - block.extent(fine, more)[0]
        return covered[*map(slice, start, end)], fine

    def _surveyed_areas(self, covered: np.ndarray, box: np.ndarray, fine: float) -> np.ndarray:
        """Rows of a stand's number, and the square metres of it that are covered."""
        if not (near := self.stands.near(box)) or not covered.any():
            return np.empty((0, 2))
        surveyed = shapely.multipolygons(patches_of(covered, np.rint(box[0] / fine), fine))
        areas = shapely.area(shapely.intersection(self.stands.shapes[near], surveyed))
        return np.column_stack([near, areas])
