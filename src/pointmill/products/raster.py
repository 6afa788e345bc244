"""Terrain, surface and canopy models, hillshade and density, as GeoTIFFs with a mosaic."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.canopy import canopy_model, canopy_needs
from pointmill.collection.codes import REAL, Role, selecting
from pointmill.collection.frame import Frame
from pointmill.collection.run import Needs, Parts
from pointmill.geometry.canopy import fill_rounds, without_holes
from pointmill.geometry.grids import hillshade, trimmed
from pointmill.products.lengths import Resolution
from pointmill.products.product import Made, Names, Product, Target, option, parse_names
from pointmill.products.run import ProductRun
from pointmill.products.tiled_raster import NO_DATA, TiledRaster, raster_part

KINDS = "dtm", "dsm", "chm", "hillshade", "density"

_HEIGHTS = "dtm", "dsm", "chm"


class Raster(Product):
    """Write `out/<product>/<input name>.tif`, and the mosaic `out/<product>.vrt`."""

    TARGET = Target("out", "DIR", "The folder for the GeoTIFFs and mosaics.")

    product: Names = option("dtm", "NAME,...", "dtm, dsm, chm, hillshade or density.")
    resolution: Resolution = 1.0

    @property
    def roles(self) -> set[Role]:
        others = {"chm": {Role.TERRAIN, Role.VEGETATION}, "density": set()}
        return others.get(str(self.product), {Role.TERRAIN})

    @property
    def only_terrain(self) -> bool:
        return self.product in ("dtm", "hillshade")

    @classmethod
    def in_delivery(cls, name: str) -> Mapping[str, tuple[str, Mapping[str, Any]]]:
        return {kind: (".", {"product": kind}) for kind in KINDS}

    def each(self) -> list[Self]:
        return [
            self.model_copy(update={"product": kind}) for kind in parse_names(self.product, KINDS)
        ]

    def folder(self, out: Path) -> Path:
        return out / str(self.product)

    def claim(self, run: ProductRun, out: Path) -> TiledRaster:
        return TiledRaster.claim(run, out, str(self.product), self.resolution)

    def stage(self, run: ProductRun, claimed: TiledRaster) -> "Cells":
        return Cells(str(self.product), claimed.cell)

    def write(self, run: ProductRun, claimed: TiledRaster, parts: Parts) -> Made:
        scale = run.frame.metres_per_height_unit if self.product in _HEIGHTS else 1.0
        return claimed.write(run, parts, self._band(run.frame), scale)

    def _band(self, frame: Frame) -> dict[str, Any]:
        kind, units = str(self.product), {"hillshade": "", "density": "points per square metre"}
        return {
            "description": kind,
            "unit": units.get(kind, frame.units.vertical.name),
            "dtype": "uint8" if kind == "hillshade" else "float32",
            "nodata": 0 if kind == "hillshade" else NO_DATA,
            "crs": frame.system(heights=kind in ("dtm", "dsm")),
        }


@dataclass(frozen=True)
class Cells:
    """The stage that gives the cells of one kind of raster, in metres."""

    kind: str
    cell: float

    @property
    def needs(self) -> Needs:
        cell, canopy = self.cell, canopy_needs(self.cell)
        points, terrain, terrain_cell = {
            "dtm": (None, 0.0, cell),
            "hillshade": (None, cell, cell),
            "dsm": ((fill_rounds(cell) + 1) * cell, 0.0, cell),
            "chm": (canopy.points, canopy.terrain, canopy.cell),
            "density": (cell, None, cell),
        }[self.kind]
        return Needs(points, terrain, terrain_cell, finest=cell, coarsest=cell, fills_gaps=True)

    def on_block(self, block: Block) -> Arrays:
        cell = self.cell
        if self.kind == "dtm":
            cells = block.terrain(cell)
        elif self.kind == "hillshade":
            cells = np.rint(1 + 254 * trimmed(hillshade(block.terrain(cell, 1), cell), 1))
        elif self.kind == "dsm":
            cells = _surface_model(block, cell)
        elif self.kind == "chm":
            cells, _ = canopy_model(block, cell)
        else:
            counts = block.rasterize(cell, 0, selecting(*REAL)).count
            cells = np.where(block.is_surveyed(cell, 0) | (counts > 0), counts / cell**2, np.nan)
        return raster_part(block, cell, cells)


def _surface_model(block: Block, cell: float) -> np.ndarray:
    """The highest point of each cell but for wires. Where no pulse came back, the terrain."""
    more, ground = fill_rounds(cell), block.terrain(cell)
    top = block.rasterize(cell, more, selecting(*(r for r in REAL if r != Role.WIRE))).top
    filled = np.fmax(trimmed(without_holes(top, cell), more), ground)
    return np.where(np.isnan(ground), trimmed(top, more), filled)
