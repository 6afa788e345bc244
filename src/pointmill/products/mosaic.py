"""How the rasters of single files make one: the extent of each, and a GDAL virtual raster."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from pointmill.collection.block import cells_in, grown
from pointmill.collection.run import Parts
from pointmill.collection.survey import Survey
from pointmill.geometry.grids import paste
from pointmill.geometry.tiled_tin import LONGEST_EDGE


def file_extents(survey: Survey, parts: Parts, cell: float) -> np.ndarray:
    """For each file, its first cell and the one after its last.

    They are the cells of its points, and any surveyed ones that no file has and it is nearest to.
    Each part has those of its block as the bits `surveyed`.
    """
    own = np.floor([tile.bounds / cell for tile in survey.tiles]).astype(np.int64) + np.array(
        [[0], [1]]
    )
    extents, low, high = own.copy(), own[:, 0].min(axis=0), own[:, 1].max(axis=0)
    for box, part in zip(parts.boxes, parts.each("surveyed") if len(own) > 1 else (), strict=False):
        first, end = cells_in(box, cell)
        left = np.unpackbits(part["surveyed"], count=(end - first).prod()).reshape(end - first)
        for start, stop in own[(own[:, 0] < end).all(axis=1) & (own[:, 1] > first).all(axis=1)]:
            paste(left, np.broadcast_to(0, stop - start), start - first)
        cells = np.argwhere(left) + first
        if len(cells := cells[((cells >= low) & (cells < high)).all(axis=1)]):
            near = grown(np.array([cells.min(axis=0), cells.max(axis=0)]), LONGEST_EDGE / cell)
            ranks = np.flatnonzero(((own[:, 0] <= near[1]) & (own[:, 1] >= near[0])).all(axis=1))
            least, owner = np.full(len(cells), np.inf), np.zeros(len(cells), np.intp)
            for rank in ranks:
                gap = np.hypot(*(cells - cells.clip(own[rank, 0], own[rank, 1] - 1)).T)
                owner[gap < least], least = rank, np.minimum(gap, least)
            np.minimum.at(extents[:, 0], owner[least < np.inf], cells[least < np.inf])
            np.maximum.at(extents[:, 1], owner[least < np.inf], cells[least < np.inf] + 1)
    return np.asarray(extents)


def geotransform(extent: np.ndarray, pixel: float) -> Sequence[float]:
    return float(extent[0, 0] * pixel), pixel, 0.0, float(extent[1, 1] * pixel), 0.0, -pixel


def virtual_raster(
    tiles: Mapping[Path, np.ndarray], pixel: float, band: Mapping[str, Any]
) -> bytes:
    """A mosaic of the tiles, by their relative paths, so that the folder can be moved."""

    def add(parent: Element, tag: str, text: object = "", **attributes: object) -> Element:
        child = SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})
        child.text = str(text) or None
        return child

    corners = np.concatenate(list(tiles.values()))
    whole = np.array([corners.min(axis=0), corners.max(axis=0)])
    width, height = whole[1] - whole[0]
    root = Element("VRTDataset", rasterXSize=str(width), rasterYSize=str(height))
    if band["crs"]:
        add(root, "SRS", band["crs"])
    add(root, "GeoTransform", ", ".join(map(repr, geotransform(whole, pixel))))
    kind = "Byte" if band["dtype"] == "uint8" else "Float32"
    names, units = (np.atleast_1d(band[key]) for key in ("description", "unit"))
    for number, (name, unit) in enumerate(zip(names, units, strict=True), 1):
        parent = add(root, "VRTRasterBand", dataType=kind, band=number)
        add(parent, "Description", name)
        add(parent, "NoDataValue", band["nodata"])
        add(parent, "UnitType", unit)
        for path, extent in tiles.items():
            source, (columns, rows) = add(parent, "ComplexSource"), extent[1] - extent[0]
            add(source, "SourceFilename", path.as_posix(), relativeToVRT=1)
            add(source, "SourceBand", number)
            add(source, "SrcRect", xOff=0, yOff=0, xSize=columns, ySize=rows)
            east, south = extent[0, 0] - whole[0, 0], whole[1, 1] - extent[1, 1]
            add(source, "DstRect", xOff=east, yOff=south, xSize=columns, ySize=rows)
            add(source, "NODATA", band["nodata"])
    indent(root)
    return tostring(root, "unicode").encode(errors="surrogateescape")
