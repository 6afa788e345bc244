"""Expanding files, folders and globs into a list of cloud files."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from pointmill.addresses import is_address, refuse_address
from pointmill.errors import PointmillError, reading_path
from pointmill.formats.drives.ros.files import bag_refusal, is_bag
from pointmill.formats.las.file import LasFile
from pointmill.formats.protocol import InputFile
from pointmill.formats.scenes import is_companion, scene_reader, scenes_in
from pointmill.formats.semantic_kitti import scans_of, sequences_in
from pointmill.formats.table import FORMATS, is_copc_name
from pointmill.outputs import RECORDS, untouched_checksum
from pointmill.progress import log, notice

KNOWN = " ".join(FORMATS)

_ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".zlas")


def is_cloud(path: Path) -> bool:
    """Whether the name has the suffix of a cloud format."""
    return path.suffix.lower() in FORMATS and not is_companion(path)


def holds_points(path: Path) -> bool:
    """Whether a file with a cloud's suffix has points, unlike a readme or the like."""
    return FORMATS[path.suffix.lower()].holds_points(path)


def clouds_in(folder: Path, *, results: bool = False) -> list[Path]:
    """The cloud files directly in a folder, by name. Hidden files and readmes do not count."""
    return without_twins(list(filter(holds_points, _named_as_clouds(folder))), results)


def find_clouds(inputs: Iterable[str | os.PathLike[str]], *, results: bool = False) -> list[Path]:
    """List each cloud file that the given files, folders and globs stand for, once.

    A missing file stays in the list, so that a batch can report it and go on. `results` says that
    the latest classes are wanted, rather than the labels that a file came with.
    """
    by_real_path: dict[str, Path] = {}
    for given in map(Path, inputs):
        refuse_address(given)
        paths, others = [given], list[Path]()
        if scene_reader(given):
            pass
        elif os.path.isdir(given):  # noqa: PTH112 (pathlib raises on a name that is too long)
            paths, others = _split_off_non_clouds(_named_as_clouds(given))
            if paths:
                _warn_of_unread(given)
            paths = paths or _scans_in(given)
        elif glob.escape(str(given)) != str(given) and not os.path.lexists(given):
            matches = list(map(Path, glob.glob(str(given), recursive=True)))  # noqa: PTH207
            _warn_of_archives(matches)
            paths, others = _split_off_non_clouds(sorted(filter(is_cloud, matches)))
            paths += sorted(path for path in matches if path.is_dir() and scene_reader(path))
        if others:
            notice("Passing over text with no table of points: %s", some_names(others))
        if not paths:
            raise _no_clouds_error(given)
        for path in paths:
            by_real_path.setdefault(os.path.realpath(path), path)
    return without_twins(list(by_real_path.values()), results)


def bags_among(given: Path) -> tuple[list[Path], bool]:
    """The ROS bags that a path, a folder or a glob stands for, and whether it stands for more."""
    if is_address(given):
        return [], True
    if os.path.isdir(given) and not is_bag(given):  # noqa: PTH112
        paths = _visible(given)
        if (
            not any(map(is_bag, paths))
            or any(map(holds_points, _named_as_clouds(given)))
            or _nested_clouds(paths)
        ):
            return [], True  # any bag here is likely to be a result for those clouds
    elif glob.escape(str(given)) != str(given) and not os.path.lexists(given):
        paths = sorted(map(Path, glob.glob(str(given), recursive=True)))  # noqa: PTH207
    else:
        return ([given], False) if is_bag(given) else ([], True)
    found = [path for path in paths if is_bag(path) and path.suffix != ".yaml"]
    bags = [path for path in found if path.parent not in found]
    return bags, not bags or any(is_cloud(path) and holds_points(path) for path in paths)


def without_twins(paths: list[Path], results: bool) -> list[Path]:
    """The files, with only one of an `x.copc.laz` and an `x.laz` or `x.las` of the same points.

    QGIS leaves such an index beside every cloud that it opens, so the plain file is taken. Among
    `results`, a COPC that pointmill wrote later is taken instead.
    """
    plain = defaultdict(list)
    for path in (path for path in paths if path.suffix.lower() in (".las", ".laz")):
        plain[path.absolute().with_suffix("")].append(path)
    copies, superseded = dict[Path, Path](), dict[Path, Path]()  # each with the file that is read
    for copc in filter(is_copc_name, paths):
        namesakes = plain.get(copc.absolute().with_suffix("").with_suffix(""), ())
        if not (twins := [path for path in namesakes if _have_same_points(copc, path)]):
            continue
        if results and _is_later_result(copc, twins):
            superseded |= dict.fromkeys(twins, copc)
        else:
            copies[copc] = twins[0]
    for kind, passed in {
        "COPC copies of the files beside them": copies,
        "files that have a later COPC result beside them": superseded,
    }.items():
        if passed:
            names = some_names([*passed]), some_names([*passed.values()])
            notice("Passing over %s: %s. Reading %s instead.", kind, *names)
    return [path for path in paths if path not in copies and path not in superseded]


def _is_later_result(copc: Path, twins: list[Path]) -> bool:
    with suppress(OSError):
        is_later = all(copc.stat().st_mtime_ns >= path.stat().st_mtime_ns for path in twins)
        return is_later and untouched_checksum(copc) is not None
    return False


def _have_same_points(copc: Path, plain: Path) -> bool:
    """Whether the headers count as many points, in one place. A bad file is left to fail later."""
    try:
        first, second = (LasFile(InputFile(path), None) for path in (copc, plain))
    except PointmillError:
        return False
    (low, high), (other_low, other_high) = first.claimed_bounds, second.claimed_bounds
    common = np.minimum(high, other_high) - np.maximum(low, other_low)
    return first.count == second.count and bool((common >= (high - low) / 2).all())


def _warn_of_unread(folder: Path) -> None:
    """Warn of archives and subfolders that may hold more clouds, other than our results."""
    entries = _visible(folder)
    _warn_of_archives(entries)
    if bags := list(filter(is_bag, entries)):
        notice("Passing over the ROS bags among the clouds: %s", some_names(bags))
    if nested := _nested_clouds(entries):
        log.warning(
            "%s has clouds in subfolders, which are not read: %s. Name those folders too, or give "
            'the pattern "%s".',
            folder,
            some_names(nested),
            folder / "**" / "*",
        )


def _nested_clouds(entries: list[Path]) -> list[Path]:
    """The folders among these that hold clouds, other than our results."""
    subfolders = (path for path in entries if path.is_dir() and not (path / RECORDS).is_dir())
    return list(filter(_holds_clouds, subfolders))


def _warn_of_archives(paths: list[Path]) -> None:
    if packed := [path for path in paths if path.suffix.lower() in _ARCHIVE_SUFFIXES]:
        log.warning(
            "Packed files are not read: %s. If they hold clouds, unpack them first.",
            some_names(packed),
        )


def _holds_clouds(folder: Path) -> bool:
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    visible = (path for path in files if not path.name.startswith("."))
    return any(
        p.suffix.lower() in _ARCHIVE_SUFFIXES or (is_cloud(p) and holds_points(p)) for p in visible
    )


def some_names(paths: list[Path]) -> str:
    """The names of the first few files, for a message."""
    more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    return ", ".join(path.name for path in paths[:5]) + more


def _visible(folder: Path) -> list[Path]:
    with reading_path(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _named_as_clouds(folder: Path) -> list[Path]:
    with reading_path(folder):
        return [path for path in _visible(folder) if is_cloud(path) and not path.is_dir()]


def _scans_in(folder: Path) -> list[Path]:
    """The scans of a SemanticKITTI root or sequence, or the indoor scenes of a root or a split."""
    scans = [scan for one in sequences_in(folder).values() or [folder] for scan in scans_of(one)]
    return scans or scenes_in(folder) or [s for inner in _visible(folder) for s in scenes_in(inner)]


def _split_off_non_clouds(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The clouds, and the files that only have the suffix of one."""
    clouds: list[Path] = []
    others: list[Path] = []
    for path in paths:
        (clouds if holds_points(path) else others).append(path)
    return clouds, others


def _no_clouds_error(given: Path) -> PointmillError:
    if bags := bags_among(given)[0]:
        return bag_refusal(bags[0])
    if not given.is_dir():
        return PointmillError(f"{given}: no point cloud file matches. Check the pattern.")
    entries, remedy = _visible(given), "Check the path."
    if inner := [path for path in entries if path.is_dir() and _holds_clouds(path)]:
        remedy = f"Name a folder inside it: {', '.join(map(str, inner[:5]))}."
    elif packed := [path for path in entries if path.suffix.lower() in _ARCHIVE_SUFFIXES]:
        remedy = f"Unpack {some_names(packed)} first."
    elif any(given.glob("*.pth")) or any(given.glob("*/*.pth")):
        remedy = "A .pth file can run code, and is not read. Prepare the scenes as .npy folders."
    return PointmillError(f"{given}: the folder has no point cloud files ({KNOWN}). {remedy}")
