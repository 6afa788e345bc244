"""Terrain, surface and canopy models, hillshade and density, as GeoTIFFs with a mosaic."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np

from pointmill.collection.block import Block, cells_in
from pointmill.collection.cache import Arrays, Receipt, cache_key
from pointmill.collection.canopy import canopy_model, canopy_needs
from pointmill.collection.codes import REAL, Role, selecting
from pointmill.collection.executor import Task, Worker
from pointmill.collection.frame import Frame
from pointmill.collection.run import Needs, Parts
from pointmill.collection.targets import require_output
from pointmill.crs import unit_named
from pointmill.errors import PointmillError
from pointmill.formats.table import converted_name
from pointmill.geometry.canopy import fill_rounds, without_holes
from pointmill.geometry.grids import hillshade, trimmed
from pointmill.outputs import Output
from pointmill.products.cog import write_cog
from pointmill.products.folders import TileFolder
from pointmill.products.mosaic import file_extents, geotransform, virtual_raster
from pointmill.products.product import Made, Names, Product, Target, checked_by, option, parse_names
from pointmill.products.run import ProductRun

KINDS = "dtm", "dsm", "chm", "hillshade", "density"

_HEIGHTS = "dtm", "dsm", "chm"
_NO_DATA = -9999.0
_FINEST, _COARSEST = 0.01, 1000.0  # metres
_MOST_CELLS = 2**34  # in one file's raster, even if most have no data


@dataclass(frozen=True)
class _Claimed:
    pixel: float  # in the files' unit
    mosaic: Output
    targets: Mapping[Path, Path]  # by input


class Raster(Product):
    """Write `out/<product>/<input name>.tif`, and the mosaic `out/<product>.vrt`."""

    TARGET = Target("out", "DIR", "The folder for the GeoTIFFs and mosaics.")

    product: Names = option("dtm", "NAME,...", "dtm, dsm, chm, hillshade or density.")
    resolution: Annotated[
        float | str, checked_by(lambda size: _parse_resolution(size, Frame()))
    ] = option(1.0, "METRES", "The side of a cell. It may have a unit, as in 3ft.")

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

    def split(self) -> list[Self]:
        return [
            self.model_copy(update={"product": kind}) for kind in parse_names(self.product, KINDS)
        ]

    def folder(self, out: Path) -> Path:
        return out / str(self.product)

    def claim(self, run: ProductRun, out: Path) -> _Claimed:
        require_output(out, is_folder=True)
        pixel = _parse_resolution(self.resolution, run.frame)
        names = {path: Path(converted_name(path, "laz")).with_suffix(".tif") for path in run.files}
        targets = {path: self.folder(out) / name for path, name in names.items()}
        for path, target in targets.items():
            run.reserve(path, target)
        mosaic = run.claim(out / f"{self.product}.vrt", f"the {self.product} mosaic")
        return _Claimed(pixel, mosaic, targets)

    def stage(self, run: ProductRun, claimed: _Claimed) -> "Cells":
        return Cells(str(self.product), claimed.pixel * run.frame.metres_per_unit)

    def write(self, run: ProductRun, claimed: _Claimed, parts: Parts) -> Made:
        stage, out, band = (
            self.stage(run, claimed),
            claimed.mosaic.path.parent,
            self._band(run.frame),
        )
        scale = run.frame.metres_per_height_unit if self.product in _HEIGHTS else 1.0
        extents, tiles, tasks = file_extents(run.survey, parts, stage.cell), {}, []
        for path, extent in zip(run.survey.paths, extents, strict=True):
            target, file = claimed.targets[path], run.files[path]
            with run.catalog.isolating(path):
                _require_size(extent, stage.cell)
                own = parts.reaching((extent + np.array([[0.25], [-0.25]])) * stage.cell)
                key = cache_key(band, scale, claimed.pixel, extent, own.keys, file.absolute_path)
                if (receipt := Receipt(target, out, key)).read():
                    run.note(path, target, is_new=False)
                else:
                    output = Output.claim(
                        target, overwrite=run.options.overwrite, source=path, folder=out
                    )
                    place = extent, stage.cell, claimed.pixel
                    call = partial(_write_tile, output.absolute(), own, *place, scale, band)
                    tasks.append(Task((path, receipt), call, len(own.keys) + 1))
                tiles[target] = extent
        for (path, receipt), error in run.executor.map(
            tasks, run.writing_share, run.executor.threads
        ):
            if error:
                run.catalog.fail(path, error)
                del tiles[receipt.output]
            else:
                receipt.write(run.files[path])
                run.note(path, receipt.output, is_new=True)
        if not tiles:
            return Made([])
        with claimed.mosaic.open() as stream:
            named = {target.relative_to(out): extent for target, extent in tiles.items()}
            stream.write(virtual_raster(named, claimed.pixel, band))
        TileFolder(self.folder(out), out).keep_only(tiles)
        figures = {"resolution": claimed.pixel, "units": str(run.frame.units)}
        return Made([claimed.mosaic.path], figures, tiles=list(tiles))

    def _band(self, frame: Frame) -> dict[str, Any]:
        kind, units = str(self.product), {"hillshade": "", "density": "points per square metre"}
        return {
            "description": kind,
            "unit": units.get(kind, frame.units.vertical.name),
            "dtype": "uint8" if kind == "hillshade" else "float32",
            "nodata": 0 if kind == "hillshade" else _NO_DATA,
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
        cell, surveyed = self.cell, block.is_surveyed(self.cell, 0)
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
            cells = np.where(surveyed | (counts > 0), counts / cell**2, np.nan)
        return {"cells": cells.astype(np.float32), "surveyed": np.packbits(surveyed)}


def _surface_model(block: Block, cell: float) -> np.ndarray:
    """The highest point of each cell but for wires. Where no pulse came back, the terrain."""
    more, ground = fill_rounds(cell), block.terrain(cell)
    top = block.rasterize(cell, more, selecting(*(r for r in REAL if r != Role.WIRE))).top
    filled = np.fmax(trimmed(without_holes(top, cell), more), ground)
    return np.where(np.isnan(ground), trimmed(top, more), filled)


def _write_tile(
    output: Output,
    parts: Parts,
    extent: np.ndarray,
    cell: float,
    pixel: float,
    scale: float,
    band: Mapping[str, Any],
    _: Worker,
) -> None:
    def windows() -> Iterator[tuple[int, int, np.ndarray]]:
        for box, part in zip(parts.boxes, parts.each("cells"), strict=True):
            first, end = cells_in(box, cell)
            low, high = np.maximum(first, extent[0]), np.minimum(end, extent[1])
            if (low < high).all():
                rows = part["cells"][*map(slice, low - first, high - first)].T[::-1] / np.float32(
                    scale
                )
                rows[np.isnan(rows)] = band["nodata"]
                yield low[0] - extent[0, 0], extent[1, 1] - high[1], rows.astype(band["dtype"], "C")

    write_cog(output, windows(), extent[1] - extent[0], geotransform(extent, pixel), **band)


def _require_size(extent: np.ndarray, cell: float) -> None:
    width, depth = (extent[1] - extent[0]).tolist()
    if width * depth > _MOST_CELLS:
        raise PointmillError(
            f"its points span {width * cell / 1000:,.1f} by {depth * cell / 1000:,.1f} km, which "
            f"is too much for cells of {cell:g} m. Class any strays as noise, or cut it up."
        )


def _parse_resolution(given: str | float, frame: Frame) -> float:
    """A cell's side in the files' unit, from metres or from a text such as `3ft`."""
    if match := re.fullmatch(r"\s*(\d+[.,]?\d*|\.\d+)\s*(\D*)", str(given)):
        number, unit = float(match[1].replace(",", ".")), unit_named(match[2] or "m")
        if unit and _FINEST <= number * unit.metres <= _COARSEST:
            ratio = unit.metres / frame.metres_per_unit
            return number if abs(ratio - 1) < 1e-4 else number * ratio  # either foot is the file's
    raise PointmillError(
        f"Cannot make cells of {given!r}. Give metres from {_FINEST:g} to {_COARSEST:g}, or a "
        "length such as 3ft."
    )
