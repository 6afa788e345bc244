"""Making a cloud-optimised GeoTIFF (COG) in scratch space, and checking that it is whole."""

import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.windows import Window

from pointmill.errors import FormatError, NoSpaceError
from pointmill.formats.projection import parse_system, plan_system
from pointmill.outputs import Output
from pointmill.spill import SCRATCH_REMEDY

_COG = {"compress": "DEFLATE", "predictor": "YES", "resampling": "AVERAGE", "bigtiff": "IF_SAFER"}
_DRAFT = {"tiled": True, "sparse_ok": True, "bigtiff": "IF_SAFER"}
_CACHE_BYTES = 64 * 2**20  # GDAL's own default grows with the machine's memory
_MOST_EMPTY, _SMALL = 8, 2**24  # cells for each that is written; and in all


def write_cog(
    output: Output,
    windows: Iterable[tuple[int, int, np.ndarray]],
    size: np.ndarray,
    geotransform: Sequence[float],
    *,
    description: str | Sequence[str],
    unit: str | Sequence[str],
    crs: str | None,
    **profile: Any,
) -> None:
    """Write a raster from windows, each with its first column and row.

    Several bands have a `description` and a `unit` each, and lie along the windows' first axis.

    It is read back, since GDAL says nothing of a disk that fills as it closes a file, and takes a
    block that it could not write for one with no data.
    """
    with tempfile.TemporaryDirectory(prefix="pointmill-") as folder:
        draft, final, checksums = Path(folder, "draft.tif"), Path(folder, "final.tif"), []
        with _explained(), rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_PAM_ENABLED="NO"):
            crs, (width, height) = _for_geotiff(crs), size.tolist()
            profile |= {"crs": crs, "transform": rasterio.Affine.from_gdal(*geotransform)}
            block = 128 if max(width, height) <= 128 else 512  # a tiny raster pays for a whole one
            profile |= {"blockxsize": min(block, 256), "blockysize": min(block, 256)}
            names, units = (np.atleast_1d(own).tolist() for own in (description, unit))
            shape = width, height, len(names)
            with rasterio.open(draft, "w", "GTiff", *shape, **_DRAFT, **profile) as file:
                file.descriptions, file.units = names, units
                for column, row, cells in windows:
                    window = Window(column, row, cells.shape[-1], cells.shape[-2])
                    file.write(cells.reshape(-1, *cells.shape[-2:]), window=window)
                    checksums.append((window, zlib.crc32(cells.data)))
            # Overviews take time for every cell, even for those between two far patches.
            filled = sum(window.width * window.height for window, _ in checksums)
            is_sparse = width * height > max(_MOST_EMPTY * filled, _SMALL)
            options = _COG | {"overviews": "NONE" if is_sparse else "AUTO", "sparse_ok": is_sparse}
            rasterio.shutil.copy(draft, final, driver="COG", blocksize=block, **options)
            draft.unlink()
            with rasterio.open(final) as file:
                if plan_system(crs) and not file.crs:
                    raise RasterioError("its CRS was lost")
                if any(zlib.crc32(file.read(window=w)) != crc for w, crc in checksums):
                    raise RasterioError("cells were lost")
        with output.open() as stream, final.open("rb") as content:
            shutil.copyfileobj(content, stream)


@lru_cache(maxsize=16)
def _for_geotiff(wkt: str | None) -> str | None:
    """As much of a system as GeoTIFF keys hold. GDAL would put the rest in a file beside them.

    They hold no projection with three axes, and no shift to WGS 84 beside a height datum.
    """
    if (system := parse_system(wkt or "")) is None or plan_system(wkt) is None:
        return wkt
    flat = system.to_2d().to_wkt()
    if (plan := _plan_read_back(flat)) is None:
        raise FormatError(
            f"a GeoTIFF cannot hold the CRS {system.name}. Project the files to another first, "
            "such as their UTM zone."
        )
    whole = _plan_read_back(system.to_wkt())
    return wkt if whole is not None and whole.is_bound >= plan.is_bound else flat


def _plan_read_back(wkt: str) -> pyproj.CRS | None:
    """The horizontal system that is read from a GeoTIFF alone, if it was written with `wkt`."""
    place = {"crs": wkt, "transform": rasterio.Affine.translation(1, 1)}
    with rasterio.Env(GDAL_PAM_ENABLED="NO"), rasterio.MemoryFile() as memory:
        memory.open("GTiff", 1, 1, 1, dtype="uint8", **place).close()
        with memory.open() as file:
            return plan_system(file.crs.to_wkt(version="WKT2_2019")) if file.crs else None


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (RasterioError, CPLE_BaseError, SystemError) as error:  # the last has no message
        raise NoSpaceError(
            f"a raster cannot be written in {tempfile.gettempdir()} ({error.__cause__ or error}). "
            f"{SCRATCH_REMEDY}"
        ) from error
