"""Point cloud files: one module or package per format, behind `protocol.CloudFile`."""

import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from pointmill.cloud import PointCloud
from pointmill.errors import FormatError, PointmillError, reading_path
from pointmill.formats.las.file import LasFile
from pointmill.formats.protocol import CloudFile
from pointmill.threads import allowed_cores

FORMATS: dict[str, Callable[[Path], CloudFile]] = {".las": LasFile, ".laz": LasFile}

_KNOWN = " or ".join(FORMATS)


def is_cloud(path: Path) -> bool:
    """By the name alone."""
    return path.suffix.lower() in FORMATS


def open_cloud(path: Path) -> CloudFile:
    with reading_path(path):
        missing = not path.exists()
    if missing:
        raise FormatError(f"{path}: no such file. Check the path.")
    if path.is_dir():
        raise FormatError(f"{path}: this is a folder. Name one of the files in it.")
    if not is_cloud(path):
        raise FormatError(f"{path}: not a format that pointmill reads. Give a {_KNOWN} file.")
    if path.stat().st_size == 0:
        raise FormatError(f"{path}: the file is empty (0 bytes). Copy or export it again.")
    return FORMATS[path.suffix.lower()](path)


def read(path: str | os.PathLike[str]) -> PointCloud:
    """A whole file, with float64 `xyz` in the file's units and every other field by name."""
    file = open_cloud(Path(path))
    chunks = list(file.chunks(file.fields, allowed_cores()))
    fields = {name: np.concatenate([c.fields[name] for c in chunks]) for name in file.fields}
    return PointCloud(np.concatenate([chunk.xyz for chunk in chunks]), fields)


def clouds_in(folder: Path) -> list[Path]:
    """The cloud files directly in a folder, by name. Hidden files do not count."""
    with reading_path(folder):
        paths = (path for path in folder.iterdir() if not path.name.startswith("."))
        return sorted(path for path in paths if is_cloud(path) and not path.is_dir())


def find_clouds(inputs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file that the given files, folders and globs stand for, once.

    A missing file stays in the list, so that a batch can report it and go on.
    """
    found: dict[str, Path] = {}
    for given in map(Path, inputs):
        if os.path.isdir(given):  # noqa: PTH112 (pathlib raises on a name that is too long)
            paths = clouds_in(given) or _refuse_empty(given)
        elif glob.escape(str(given)) != str(given) and not os.path.lexists(given):
            matches = map(Path, glob.glob(str(given), recursive=True))  # noqa: PTH207
            paths = sorted(filter(is_cloud, matches))
            if not paths:
                raise PointmillError(f"{given}: no {_KNOWN} file matches. Check the pattern.")
        else:
            paths = [given]
        for path in paths:
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())


def _refuse_empty(folder: Path) -> list[Path]:
    inner = [str(path) for path in sorted(folder.iterdir()) if path.is_dir() and clouds_in(path)]
    remedy = f"Name a folder inside it: {', '.join(inner[:5])}." if inner else "Check the path."
    raise PointmillError(f"{folder}: the folder has no {_KNOWN} files. {remedy}")
