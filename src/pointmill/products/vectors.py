"""Polygons from rasters, joining them across borders, and writing layers through GDAL."""

import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyogrio.errors
import pyogrio.raw
import rasterio
import rasterio.features
import shapely
from scipy import sparse

from pointmill.errors import PointmillError
from pointmill.formats.projection import parse_system
from pointmill.outputs import Output
from pointmill.products.frame import Frame
from pointmill.products.jobs import Part
from pointmill.progress import log
from pointmill.spill import SCRATCH_REMEDY

# rasterio hides this warning about its own scratch raster, but not on several threads at once.
warnings.filterwarnings("ignore", "Dataset has no geotransform", module="rasterio.features")

_DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON"}


def outlines(labels: np.ndarray, first_cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A polygon for each patch of one label above 0, in cell coordinates, and those labels."""
    if not labels.any():
        return np.empty(0, object), np.empty(0, np.int64)
    cells = np.ascontiguousarray(labels.T, np.int32)
    placement = rasterio.Affine.translation(*first_cell.tolist())
    vertices, rings, polygons, values = [], [0], [0], []
    for shape, value in rasterio.features.shapes(cells, cells > 0, transform=placement):
        for ring in shape["coordinates"]:
            vertices += ring
            rings.append(len(vertices))
        polygons.append(len(rings) - 1)
        values.append(int(value))
    offsets = np.array(rings), np.array(polygons)
    kind = shapely.GeometryType.POLYGON
    return shapely.from_ragged_array(kind, np.array(vertices), offsets), np.array(values)


def packed(shapes: Sequence[shapely.Geometry] | np.ndarray, name: str = "shapes") -> Part:
    """Geometries as plain arrays."""
    encoded = shapely.to_wkb(np.asarray(shapes, object)).tolist()
    ends = np.cumsum([0, *map(len, encoded)])
    return {name: np.frombuffer(b"".join(encoded), np.uint8), f"{name}_ends": ends}


def concatenated(parts: Sequence[Part]) -> Part:
    """Several `packed` lists as one."""
    lengths = np.concatenate([[0], *(np.diff(part["shapes_ends"]) for part in parts)])
    return {"shapes": np.concatenate([p["shapes"] for p in parts]), "shapes_ends": lengths.cumsum()}


def unpacked(part: Part, name: str = "shapes") -> np.ndarray:
    content, ends = part[name].tobytes(), part[f"{name}_ends"].tolist()
    encoded = np.array([content[a:b] for a, b in pairwise(ends)], object)
    return np.asarray(shapely.from_wkb(encoded), object)


def joined(pieces: np.ndarray) -> Iterable[tuple[shapely.Geometry, np.ndarray]]:
    """The shapes that pieces make where they touch, each with its pieces' indices."""
    if not len(pieces):
        return
    first, second = shapely.STRtree(pieces).query(pieces, "intersects")
    links = sparse.coo_array((np.ones(len(first), bool), (first, second)), (len(pieces),) * 2)
    groups = sparse.csgraph.connected_components(links, directed=False)[1]
    order = np.argsort(groups, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        yield shapely.normalize(shapely.simplify(shapely.union_all(pieces[members]), 0)), members


def scaled(shapes: np.ndarray, factor: float) -> np.ndarray:
    return np.asarray(shapely.transform(shapes, lambda xy: xy * factor), object)


@dataclass(frozen=True)
class Features:
    """Some features of a layer, in the files' units."""

    layer: str
    kind: str  # of geometry
    shapes: np.ndarray
    fields: Mapping[str, np.ndarray]


def require_vector_name(path: Path) -> None:
    if path.suffix.lower() not in _DRIVERS:
        raise PointmillError(f"{path}: unknown format. End the name in {' or '.join(_DRIVERS)}.")


def write_layers(outputs: Mapping[str, Output], batches: Iterable[Features], frame: Frame) -> None:
    """Write each layer into its output, batch by batch. Layers may share a GeoPackage."""
    system = frame.system(heights=False)
    code = system and (known := parse_system(system)) and known.to_epsg()
    with tempfile.TemporaryDirectory(prefix="pointmill-") as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        drafts = {o: Path(folder, f"{n}{o.suffix}") for n, o in enumerate({*outputs.values()})}
        begun = set()
        for features in _empty_ones_last(batches):
            output = outputs[features.layer]
            is_json = _DRIVERS[output.suffix] == "GeoJSON"
            try:
                pyogrio.raw.write(
                    str(drafts[output]),
                    shapely.to_wkb(features.shapes),
                    list(features.fields.values()),
                    list(features.fields),
                    layer=features.layer,
                    driver=_DRIVERS[output.suffix],
                    geometry_type=features.kind,
                    crs=f"EPSG:{code}" if code and is_json else system,
                    append=features.layer in begun,
                    layer_options={"COORDINATE_PRECISION": "3"} if is_json else None,
                    dataset_options=None if is_json else {"VERSION": "1.2"},  # for older readers
                )
            except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
                raise PointmillError(
                    f"{output}: GDAL failed ({error}). {SCRATCH_REMEDY}"
                ) from error
            begun.add(features.layer)
        for output, draft in drafts.items():
            if output.suffix == ".geojson" and not code:
                log.warning(
                    "%s cannot name this CRS, so programs will take it for degrees. Give an EPSG "
                    "code with --crs, or write a .gpkg.",
                    output,
                )
            with output.open() as stream, draft.open("rb") as content:
                shutil.copyfileobj(content, stream)


def _empty_ones_last(batches: Iterable[Features]) -> Iterator[Features]:
    """An empty GeoJSON has no fields to append to, so only a layer that stays empty gets one."""
    empty, filled = {}, set()
    for features in batches:
        if len(features.shapes):
            filled.add(features.layer)
            yield features
        else:
            empty[features.layer] = features
    yield from (features for layer, features in empty.items() if layer not in filled)
