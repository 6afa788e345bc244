"""Writing a stage's cells as a GeoTIFF for each input or each tile of a grid, with a mosaic."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from pointmill.addresses import full_path
from pointmill.collection.block import Block, cells_in
from pointmill.collection.cache import Arrays, Receipt, cache_key
from pointmill.collection.executor import Task, Worker
from pointmill.collection.folders import TileFolder
from pointmill.collection.region import Region, TileIndex
from pointmill.collection.run import Parts
from pointmill.collection.targets import require_output
from pointmill.errors import PointmillError
from pointmill.formats.table import converted_name
from pointmill.outputs import Output
from pointmill.products.cog import write_cog
from pointmill.products.lengths import parse_resolution
from pointmill.products.mosaic import file_extents, geotransform, virtual_raster
from pointmill.products.product import Made
from pointmill.products.run import ProductRun
from pointmill.progress import log

NO_DATA = -9999.0

_MOST_CELLS = 2**34  # in one file's raster, even if most have no data


def raster_part(block: Block, cell: float, cells: np.ndarray) -> Arrays:
    """What a stage returns for a block's cells, so that they can be written."""
    return {"cells": cells.astype(np.float32), "surveyed": np.packbits(block.is_surveyed(cell, 0))}


class _Tile(NamedTuple):
    target: Path
    extent: np.ndarray  # its first cell, and the one after its last
    inputs: list[Path]
    surveyed: np.ndarray  # the extents of the files, outside which it has no data


@dataclass(frozen=True)
class TiledRaster:
    """The claim on `out/<name>/<input name>.tif` and `out/<name>.vrt`."""

    pixel: float  # in the files' unit
    cell: float  # in metres
    mosaic: Output
    targets: Mapping[Path, Path]  # by input

    @classmethod
    def claim(cls, run: ProductRun, out: Path, name: str, resolution: float | str) -> "TiledRaster":
        require_output(out, is_folder=True)
        pixel = parse_resolution(resolution, run.frame.metres_per_unit)
        paths = () if run.region.grid else run.files
        names = {path: Path(converted_name(path, "laz")).with_suffix(".tif") for path in paths}
        targets = {path: out / name / own for path, own in names.items()}
        for path, target in targets.items():
            run.reserve(path, target)
        mosaic = run.claim(out / f"{name}.vrt", f"the {name} mosaic")
        return cls(pixel, pixel * run.frame.metres_per_unit, mosaic, targets)

    def write(
        self, run: ProductRun, parts: Parts, band: Mapping[str, Any], scale: float | np.ndarray
    ) -> Made:
        """Write the cells divided by `scale`, or by one for each band.

        `band` has the keywords of `write_cog`.
        """
        out, region, tiles, tasks = self.mosaic.path.parent, run.region, {}, []
        for tile in (self._of_grid if region.grid else self._of_inputs)(run, parts):
            with nullcontext() if region.grid else run.catalog.isolating(tile.inputs[0]):
                _require_size(extent := tile.extent, self.cell)
                own = parts.reaching((extent + np.array([[0.25], [-0.25]])) * self.cell)
                causes = (
                    band,
                    scale,
                    self.pixel,
                    extent,
                    tile.surveyed.tolist(),
                    own.keys,
                    region,
                    [*map(full_path, tile.inputs)],
                )
                if (receipt := Receipt(tile.target, out, cache_key(*causes))).read():
                    self._note(run, tile, is_new=False)
                else:
                    output = Output.claim(
                        tile.target, overwrite=run.options.overwrite, source=tile.inputs, folder=out
                    )
                    holds = partial(_holds, region, tile.target.stem) if region.limit else None
                    place = extent, tile.surveyed, self.cell, self.pixel, holds
                    call = partial(_write_tile, output.absolute(), own, *place, scale, band)
                    tasks.append(Task((tile, receipt), call, len(own.keys) + 1))
                tiles[tile.target] = extent
        for (tile, receipt), error in run.executor.map(
            tasks, run.writing_share, run.executor.threads
        ):
            if error and region.grid:
                raise error
            if error:
                run.catalog.fail(tile.inputs[0], error)
                del tiles[tile.target]
                continue
            if region.grid:
                receipt.write_of(tile.inputs)
            else:
                receipt.write(run.files[tile.inputs[0]])
            self._note(run, tile, is_new=True)
        if region.limit is not None and not tiles and not tasks:
            log.warning(
                "The area holds the centre of no cell with data, so there is no %s.",
                self.mosaic.path.name,
            )
        if not tiles:
            return Made([])
        with self.mosaic.open() as stream:
            named = {target.relative_to(out): extent for target, extent in tiles.items()}
            stream.write(virtual_raster(named, self.pixel, band))
        TileFolder(self.mosaic.path.with_suffix(""), out).keep_only(tiles)
        figures = {"resolution": self.pixel, "units": str(run.frame.units)}
        return Made([self.mosaic.path], figures, tiles=list(tiles))

    def _of_inputs(self, run: ProductRun, parts: Parts) -> Iterator[_Tile]:
        limit, extents = run.region.limit, file_extents(run.survey, parts, self.cell)
        for path, extent in zip(run.survey.paths, extents, strict=True):
            if limit is not None:
                if not (own := limit & shapely.box(*extent.ravel() * self.pixel)).area:
                    continue
                extent = cells_in(np.reshape(own.bounds, (2, 2)), self.pixel).clip(*extent)
            if (extent[0] < extent[1]).all():
                yield _Tile(self.targets[path], extent, [path], extent[None])

    def _of_grid(self, run: ProductRun, parts: Parts) -> Iterator[_Tile]:
        """The tiles that have cells with data in the area. Each covers all of its tile."""
        region, survey, names = run.region, run.survey, set[str]()
        extents = file_extents(survey, parts, self.cell)
        assert region.grid
        for box, part in zip(parts.boxes, parts.each("cells"), strict=True):
            first, end = cells_in(box, self.cell)
            has_data = ~np.isnan(part["cells"]).reshape(-1, *(end - first)).all(axis=0)
            cells = np.argwhere(has_data & _covered(extents, first, end)) + first
            names.update(name for name, _ in region.groups((cells + 0.5) * self.pixel))
        for name in sorted(names):
            run.reserve(name, target := self.mosaic.path.with_suffix("") / f"{name}.tif")
            extent = cells_in(region.grid.box(name), self.pixel)
            inputs = [survey.paths[own.rank] for own in survey.tiles_in(extent * self.cell)]
            near = extents[((extents[:, 0] < extent[1]) & (extents[:, 1] > extent[0])).all(axis=1)]
            yield _Tile(target, extent, inputs or survey.paths[:1], near)

    @staticmethod
    def _note(run: ProductRun, tile: _Tile, is_new: bool) -> None:
        for path in tile.inputs:
            run.note(path, None if run.region.grid else tile.target, is_new)


def _covered(extents: np.ndarray, first: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Which of the cells from `first` to `end` lie in any of the extents."""
    is_covered, own = np.zeros(end - first, bool), extents.clip(first, end) - first
    for low, high in own[(own[:, 0] < own[:, 1]).all(axis=1)]:
        is_covered[*map(slice, low, high)] = True
    return is_covered


def _holds(region: Region, name: str, centres: np.ndarray) -> np.ndarray:
    """Which of N x 2 places, which lie within a tile's extent, belong to it."""
    if not isinstance(region.grid, TileIndex):
        return region.holds(centres)
    is_own = np.zeros(len(centres), bool)
    is_own[dict(region.groups(centres)).get(name, [])] = True
    return is_own


def _write_tile(
    output: Output,
    parts: Parts,
    extent: np.ndarray,
    surveyed: np.ndarray,
    cell: float,
    pixel: float,
    holds: Callable[[np.ndarray], np.ndarray] | None,
    scale: float | np.ndarray,
    band: Mapping[str, Any],
    _: Worker,
) -> None:
    def windows() -> Iterator[tuple[int, int, np.ndarray]]:
        for box, part in zip(parts.boxes, parts.each("cells"), strict=True):
            first, end = cells_in(box, cell)
            low, high = np.maximum(first, extent[0]), np.minimum(end, extent[1])
            if (low < high).all():
                across, along = map(slice, low - first, high - first)
                cells = part["cells"][..., across, along]
                if not (is_covered := _covered(surveyed, low, high)).all():
                    cells = np.where(is_covered, cells, np.nan)
                if holds:
                    centres = (np.indices(high - low).reshape(2, -1).T + low + 0.5) * pixel
                    cells = np.where(holds(centres).reshape(high - low), cells, np.nan)
                rows = (cells.T / np.asarray(scale, np.float32)).T.swapaxes(-1, -2)[..., ::-1, :]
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
