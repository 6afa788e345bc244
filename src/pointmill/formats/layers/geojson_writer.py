"""Writing a layer as GeoJSON, in WGS 84 as RFC 7946 prescribes.

GDAL is not used, since it overlooks a disk that fills in a file's last block.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import shapely

from pointmill.crs import Units
from pointmill.errors import PointmillError
from pointmill.formats.layers.features import Adding, Features, LayerWriter
from pointmill.formats.projection import plan_system, plan_transform
from pointmill.formats.vertical import local_wkt
from pointmill.geometry.shapes import moved_in_plan
from pointmill.outputs import Output
from pointmill.progress import log

_WGS84 = "OGC:CRS84"
_DEGREE_DECIMALS, _LOCAL_DECIMALS = 8, 3  # about a millimetre each


class GeoJsonWriter(LayerWriter):
    """The claim on a GeoJSON file, which is replaced whole."""

    def __init__(self, output: Output) -> None:
        self.path, self._output = output.path, output

    @contextmanager
    def open(self, crs: str | None) -> Iterator[Adding]:
        """Yield a function that adds features. Those with no place on earth keep their numbers."""
        head: dict[str, object] = {"type": "FeatureCollection", "name": self.path.stem}
        to_degrees = plan_transform(crs, _WGS84) if crs and plan_system(crs) else None
        if not to_degrees:
            head["crs"] = {"type": "name", "properties": {"name": crs or local_wkt(Units(), "z")}}
            log.warning(
                "%s is in the clouds' own coordinates, since they name no CRS, and most programs "
                "will take those for degrees. Give --crs to get WGS 84, or write a .gpkg.",
                self.path,
            )
        separator = "\n"

        def add(features: Features) -> None:
            nonlocal separator
            if to_degrees:
                shapes = self._in_degrees(features.shapes, to_degrees)
            else:
                shapes = moved_in_plan(features.shapes, lambda xy: xy.round(_LOCAL_DECIMALS))
            geometries = shapely.to_geojson(shapely.orient_polygons(shapes))
            for geometry, values in zip(geometries, features.rows(), strict=True):
                fields = json.dumps(dict(zip(features.fields, values, strict=True)))
                feature = f'{{"type": "Feature", "properties": {fields}, "geometry": {geometry}}}'
                stream.write(f"{separator}{feature}".encode())
                separator = ",\n"
            stream.flush()  # so that a full disk stops a command's files before any is replaced

        with self._output.open() as stream:
            stream.write(f'{json.dumps(head)[:-1]}, "features": ['.encode())
            yield add
            stream.write(b"\n]}\n")

    def _in_degrees(
        self, shapes: np.ndarray, to_degrees: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        shapes = moved_in_plan(shapes, lambda xy: to_degrees(xy).round(_DEGREE_DECIMALS))
        if not np.isfinite(shapely.get_coordinates(shapes)).all():
            raise PointmillError(
                f"{self.path}: the clouds lie outside their CRS, so they have no longitude and "
                "latitude. Correct the CRS, or write a .gpkg."
            )
        west, _, east, _ = shapely.bounds(shapes).reshape(-1, 4).T
        for index in np.flatnonzero(east - west > 180):
            shapes[index] = _cut_at_antimeridian(shapes[index])
        return np.asarray(shapes)


def _cut_at_antimeridian(shape: shapely.Geometry) -> shapely.Geometry:
    [whole] = moved_in_plan(np.array([shape]), lambda xy: xy + np.outer(xy[:, 0] < 0, [360, 0]))
    sides = shapely.intersection(whole, shapely.box([0, 180], -90, [180, 360], 90))
    parts = shapely.get_parts([sides[0], *moved_in_plan(sides[1:], lambda xy: xy - [360, 0])])
    collect = shapely.multipolygons if shape.area else shapely.multilinestrings
    return collect(parts[shapely.get_dimensions(parts) == shapely.get_dimensions(shape)])
