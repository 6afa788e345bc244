"""The cloud files that folders and globs stand for."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from pointmill.errors import PointmillError, reading_path
from pointmill.formats.semantic_kitti import scans_of, sequences_in
from pointmill.formats.table import FORMATS
from pointmill.progress import log

KNOWN = " ".join(FORMATS)


def is_cloud(path: Path) -> bool:
    """By the name alone."""
    return path.suffix.lower() in FORMATS


def holds_points(path: Path) -> bool:
    """For a file with the suffix of a cloud: false for a readme or the like."""
    return FORMATS[path.suffix.lower()].holds_points(path)


def clouds_in(folder: Path) -> list[Path]:
    """The cloud files directly in a folder, by name. Hidden files and readmes do not count."""
    return list(filter(holds_points, _named_as_clouds(folder)))


def find_clouds(inputs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file that the given files, folders and globs stand for, once.

    A missing file stays in the list, so that a batch can report it and go on.
    """
    found: dict[str, Path] = {}
    for given in map(Path, inputs):
        paths, others = [given], list[Path]()
        if os.path.isdir(given):  # noqa: PTH112 (pathlib raises on a name that is too long)
            paths, others = _sift(_named_as_clouds(given))
            paths = paths or _scans_in(given)
        elif glob.escape(str(given)) != str(given) and not os.path.lexists(given):
            matches = map(Path, glob.glob(str(given), recursive=True))  # noqa: PTH207
            paths, others = _sift(sorted(filter(is_cloud, matches)))
        if others:
            names = ", ".join(path.name for path in others[:5])
            more = " and more" if len(others) > 5 else ""
            log.info("Passing over text with no table of points: %s%s", names, more)
        if not paths:
            raise _nothing_in(given)
        for path in paths:
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())


def _named_as_clouds(folder: Path) -> list[Path]:
    with reading_path(folder):
        paths = (path for path in folder.iterdir() if not path.name.startswith("."))
        return sorted(path for path in paths if is_cloud(path) and not path.is_dir())


def _scans_in(folder: Path) -> list[Path]:
    """Of a SemanticKITTI root, or of one of its sequences."""
    return [scan for one in sequences_in(folder).values() or [folder] for scan in scans_of(one)]


def _sift(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The clouds, and the files that only have the suffix of one."""
    clouds: list[Path] = []
    others: list[Path] = []
    for path in paths:
        (clouds if holds_points(path) else others).append(path)
    return clouds, others


def _nothing_in(given: Path) -> PointmillError:
    if not given.is_dir():
        return PointmillError(f"{given}: no point cloud file matches. Check the pattern.")
    inner = [str(path) for path in sorted(given.iterdir()) if path.is_dir() and clouds_in(path)]
    remedy = f"Name a folder inside it: {', '.join(inner[:5])}." if inner else "Check the path."
    return PointmillError(f"{given}: the folder has no point cloud files ({KNOWN}). {remedy}")
