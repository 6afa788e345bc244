"""Writing a stage's cells as a GeoTIFF for each input, with a mosaic of them all."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.collection.block import Block, cells_in
from pointmill.collection.cache import Arrays, Receipt, cache_key
from pointmill.collection.executor import Task, Worker
from pointmill.collection.run import Parts
from pointmill.collection.targets import require_output
from pointmill.errors import PointmillError
from pointmill.formats.table import converted_name
from pointmill.outputs import Output
from pointmill.products.cog import write_cog
from pointmill.products.folders import TileFolder
from pointmill.products.lengths import parse_resolution
from pointmill.products.mosaic import file_extents, geotransform, virtual_raster
from pointmill.products.product import Made
from pointmill.products.run import ProductRun

NO_DATA = -9999.0

_MOST_CELLS = 2**34  # in one file's raster, even if most have no data


def raster_part(block: Block, cell: float, cells: np.ndarray) -> Arrays:
    """What a stage returns for a block's cells, so that they can be written."""
    return {"cells": cells.astype(np.float32), "surveyed": np.packbits(block.is_surveyed(cell, 0))}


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
        names = {path: Path(converted_name(path, "laz")).with_suffix(".tif") for path in run.files}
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
        out = self.mosaic.path.parent
        extents, tiles, tasks = file_extents(run.survey, parts, self.cell), {}, []
        for path, extent in zip(run.survey.paths, extents, strict=True):
            target, file = self.targets[path], run.files[path]
            with run.catalog.isolating(path):
                _require_size(extent, self.cell)
                own = parts.reaching((extent + np.array([[0.25], [-0.25]])) * self.cell)
                key = cache_key(band, scale, self.pixel, extent, own.keys, file.absolute_path)
                if (receipt := Receipt(target, out, key)).read():
                    run.note(path, target, is_new=False)
                else:
                    output = Output.claim(
                        target, overwrite=run.options.overwrite, source=path, folder=out
                    )
                    place = extent, self.cell, self.pixel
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
        with self.mosaic.open() as stream:
            named = {target.relative_to(out): extent for target, extent in tiles.items()}
            stream.write(virtual_raster(named, self.pixel, band))
        TileFolder(self.mosaic.path.with_suffix(""), out).keep_only(tiles)
        figures = {"resolution": self.pixel, "units": str(run.frame.units)}
        return Made([self.mosaic.path], figures, tiles=list(tiles))


def _write_tile(
    output: Output,
    parts: Parts,
    extent: np.ndarray,
    cell: float,
    pixel: float,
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
