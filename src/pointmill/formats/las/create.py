"""New LAS files, for clouds that did not come from one."""

from pathlib import Path

import laspy
import numpy as np

from pointmill.cloud import PointCloud, numbers
from pointmill.errors import FormatError
from pointmill.formats.las import laz
from pointmill.storage import atomic_file

_FINEST_STEP = 0.001


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".las", ".laz"):
        raise FormatError(f"{path}: this result can only be LAS. End the name in .laz or .las.")


def create_las(path: Path, cloud: PointCloud) -> None:
    """Write LAS 1.4 at 1 mm. A field that LAS cannot hold exactly becomes an extra field."""
    check_suffix(path)
    if not np.isfinite(cloud.xyz).all():
        raise FormatError(f"{path}: LAS cannot hold NaN or infinite points. Remove them first.")
    point_format = 8 if "nir" in cloud.fields else 7 if "red" in cloud.fields else 6
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    header.generating_software = "pointmill"
    if len(cloud):
        header.offsets = np.floor(cloud.xyz.min(axis=0))
        needed = (cloud.xyz.max(axis=0) - header.offsets + 1) / np.iinfo(np.int32).max
        header.scales = np.maximum(10 ** np.ceil(np.log10(needed)), _FINEST_STEP)

    standard = {dimension.name: dimension for dimension in header.point_format.dimensions}
    fields = {}
    for name, values in cloud.fields.items():
        if values.dtype.kind not in "biuf":
            raise FormatError(f"{path}: LAS holds only numbers. Remove the field {name!r}.")
        values = numbers(cloud, name) if name in standard else values
        if name not in standard or not _fits(values, standard[name]):
            name = f"original_{name}" if name in standard else name
            values = values.astype(np.uint8) if values.dtype == bool else values
            header.add_extra_dim(laspy.ExtraBytesParams(name, (values.dtype, values.shape[1:])))
        elif standard[name].kind != laspy.DimensionKind.FloatingPoint:
            values = values.astype(np.int64)
        fields[name] = values

    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header))
    if len(cloud):
        las.xyz = cloud.xyz
        for name, values in fields.items():
            las[name] = values
    with atomic_file(path) as stream, laz.writing():
        las.write(stream, do_compress=path.suffix.lower() == ".laz")


def _fits(values: np.ndarray, dimension: laspy.DimensionInfo) -> bool:
    if dimension.kind == laspy.DimensionKind.FloatingPoint:
        return True
    return bool(((values % 1 == 0) & (values >= dimension.min) & (values <= dimension.max)).all())
