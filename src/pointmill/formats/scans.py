"""Reading a driving scan whole, with the fields that a detector uses."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud, concatenate_clouds
from pointmill.formats import open_cloud
from pointmill.formats.memory import MemoryReader
from pointmill.formats.source import ReadOptions, Source
from pointmill.progress import log


def open_scan(path: Path, hints: ReadOptions) -> Source:
    """Open a scan's file.

    Bare rows have no header, so an empty `.bin` is a scan with no points.
    """
    if path.suffix.lower() == ".bin" and path.is_file() and not path.stat().st_size:
        log.warning("%s is empty (0 bytes), and is taken as a scan with no points.", path)
        nothing = PointCloud(np.empty((0, 3)), {"intensity": np.empty(0)})
        return Source(MemoryReader(nothing, str(path)), hints)
    (source := open_cloud(path, replace(hints, labelled=False))).require_known_units()
    return source


def read_scan(path: Path, hints: ReadOptions) -> PointCloud:
    return read_all(open_scan(path, hints))


def read_all(source: Source) -> PointCloud:
    """Read all points, with the fields that a detector uses."""
    names: list[str] = [name for name in ("intensity", "time_lag") if name in source.fields]
    cloud = concatenate_clouds(source.chunks(names, 1))
    return PointCloud(cloud.xyz, {name: cloud.fields[name] for name in names})
