"""Reading and writing point cloud files. A format is a `Reader` and a line in `FORMATS`."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pointmill.addresses import refuse_address
from pointmill.cloud import PointCloud, concatenate_clouds
from pointmill.errors import FormatError, reading_path
from pointmill.formats.conversion import convert
from pointmill.formats.drives.ros.files import bag_refusal, is_bag
from pointmill.formats.finding import KNOWN, is_cloud
from pointmill.formats.memory import MemoryReader
from pointmill.formats.protocol import InputFile
from pointmill.formats.scenes import scene_reader
from pointmill.formats.source import ReadOptions, Source
from pointmill.formats.table import FORMATS, creator_for
from pointmill.outputs import Output
from pointmill.threads import allowed_cores

_NO_HINTS = ReadOptions()


def open_cloud(path: Path, hints: ReadOptions = _NO_HINTS) -> Source:
    """Open a cloud file of any format for reading in chunks."""
    refuse_address(path)
    with reading_path(path):
        missing = not path.exists()
    if missing:
        raise FormatError(f"{path}: no such file. Check the path.")
    if scene := scene_reader(path):
        return Source(scene(path), hints)
    if is_bag(path):
        raise bag_refusal(path)
    if path.is_dir():
        raise FormatError(f"{path}: this is a folder. Name one of the files in it.")
    if not is_cloud(path):
        raise FormatError(f"{path}: not a format that pointmill reads. Those are {KNOWN}.")
    if (original := InputFile(path)).size == 0:
        raise FormatError(f"{path}: the file is empty (0 bytes). Copy or export it again.")
    return Source(FORMATS[original.suffix].open(original, hints.columns), hints)


def read(path: str | os.PathLike[str], *, columns: str | Sequence[str] | None = None) -> PointCloud:
    """Read a whole file, with float64 `xyz` in the file's units and every other field by name.

    `columns` names those of text, `.bin` or `.npy` that does not name them itself.
    """
    source = open_cloud(Path(path), ReadOptions.of(columns=columns))
    reader = source.reader
    cloud = concatenate_clouds(reader.chunks(reader.fields, allowed_cores()))
    fields = {name: cloud.fields[name] for name in reader.fields}
    codes = fields.get("classification")
    if codes is not None and codes.dtype.kind == "f" and np.isin(codes, np.arange(256)).all():
        fields["classification"] = codes.astype(np.uint8)
    return PointCloud(cloud.xyz, fields, source.crs)


def write(path: Path, cloud: PointCloud) -> None:
    """Write a cloud in the format that the suffix names, with no overwrite check.

    This is for files of our own, such as simulated data.
    """
    convert(MemoryReader(cloud), creator_for(path), Output.unrecorded(path), None, 1, cloud.crs.wkt)
