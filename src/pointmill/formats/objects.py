"""Other libraries' points in memory, as a `PointCloud` with the field names that files get."""

import laspy
import numpy as np

from pointmill.cloud import PointCloud
from pointmill.errors import PointmillError
from pointmill.formats.las.georeference import GEO_DOUBLES, GEO_KEYS, WKT_RECORDS, read_crs
from pointmill.formats.protocol import DamageError
from pointmill.formats.schema import Schema


def from_las(las: laspy.LasData) -> PointCloud:
    """The points, fields and CRS of laspy's object."""
    records = {
        (record.user_id.encode(), record.record_id): record
        for record in [*(las.evlrs or ()), *las.vlrs]
    }
    *texts, keys, doubles = (
        records[key].record_data_bytes() if key in records else b""
        for key in (*WKT_RECORDS, GEO_KEYS, GEO_DOUBLES)
    )
    fields = {name: np.asarray(las[name]) for name in list(las.point_format.dimension_names)[3:]}
    return PointCloud(
        las.xyz, fields, read_crs(texts, keys, doubles, las.header.global_encoding.wkt)
    )


def from_records(records: np.ndarray) -> PointCloud:
    """The points of a structured array, such as a PDAL pipeline gives."""
    if "bit_fields" in (records.dtype.names or ()):
        raise PointmillError("These are laspy's raw records, with no scale. Give the LasData.")
    try:
        schema = Schema.of(records.dtype)
    except DamageError as error:
        raise PointmillError(f"Cannot take this array: {error}.") from None
    cloud = schema.cloud(records.reshape(-1), schema.fields)
    return PointCloud(cloud.xyz, cloud.fields, schema.crs())
