"""Pairing the clouds of a folder with their box files, beside them or under `labels`."""

from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pointmill.decoding import read_text
from pointmill.errors import PointmillError, reading_path
from pointmill.formats.boxes.kitti import LABELS
from pointmill.formats.boxes.plain import SUFFIXES, resembles_boxes
from pointmill.formats.finding import holds_points, is_cloud
from pointmill.outputs import RECORDS

_CLOUD_FOLDERS = ("points", "clouds", "scans", "lidar", "velodyne")
_BOX_FOLDERS = ("labels", "label", "annotations")  # not `boxes`, where results often go
_FILES_TRIED = 20
_LARGEST_BOX_FILE = 2**20  # bytes


def boxed_clouds(folder: Path) -> dict[Path, Path | None]:
    """Map each cloud of the folder, in order of name, to its box file."""
    subfolders = _subfolders(folder)
    cloud_folder = next((subfolders[name] for name in _CLOUD_FOLDERS if name in subfolders), folder)
    boxes = box_files_in(
        next((subfolders[name] for name in _BOX_FOLDERS if name in subfolders), cloud_folder)
    )
    paths = [path for path in _files(cloud_folder) if is_cloud(path)]
    box_files = set(boxes.values())
    frames = {frame_name(path) for path in paths if path not in box_files}

    pairs: dict[Path, Path | None] = {}
    for path in paths:
        if path in box_files and frame_name(path) in frames:
            continue
        if holds_points(path):  # then a text file with no partner is a cloud that lacks its boxes
            pairs[path] = None if path in box_files else boxes.get(frame_name(path))
    return pairs


def box_files_in(folder: Path) -> dict[str, Path]:
    """The file of boxes for each frame that has one, by the frame's name."""
    candidates = defaultdict(list)
    for path in _files(folder):
        if path.suffix.lower() in SUFFIXES:
            candidates[frame_name(path)].append(path)
    return {name: _box_file_among(paths) for name, paths in candidates.items()}


def frame_name(path: Path) -> str:
    """The stem that a cloud and its box file have in common."""
    return path.stem.removesuffix(".boxes").removesuffix(".pcd")


def has_boxes(folder: Path) -> bool:
    """Whether the folder, or a split in it, has clouds with box files. Notes do not count."""
    for split in (folder, *_subfolders(folder).values()):
        subfolders = _subfolders(split)
        box_folders = [subfolders[name] for name in _BOX_FOLDERS if name in subfolders]
        if box_folders and subfolders.keys() & _CLOUD_FOLDERS and box_files_in(box_folders[0]):
            return True
        with suppress(PointmillError):
            files = filter(None, boxed_clouds(split).values())
            small = (path for path in files if 0 < path.stat().st_size < _LARGEST_BOX_FILE)
            if any(map(resembles_boxes, islice(small, _FILES_TRIED))):
                return True
    return False


def may_label(path: Path, cloud: Path) -> bool:
    """Whether a file of this name would be read as true boxes, the cloud's or KITTI's."""
    if path.suffix.lower() not in SUFFIXES:
        return False
    if LABELS in (path.absolute().parent.name, path.resolve().parent.name):
        return True
    return frame_name(path) == frame_name(cloud) and any(
        folder == cloud_folder
        or (
            folder.name.lower() in _BOX_FOLDERS
            and folder.parent in (cloud_folder, cloud_folder.parent)
        )
        for cloud_folder, folder in [
            (cloud.resolve().parent, path.resolve().parent),
            (cloud.absolute().parent, path.absolute().parent),  # either folder may be a link
        ]
    )


def is_result(path: Path) -> bool:
    """Whether pointmill wrote the file, though it may have been edited since."""
    if (path.parent / RECORDS / f"{path.name}.sha256").is_file():
        return True
    return path.suffix.lower() == ".json" and '"input_path"' in read_text(path)


def _box_file_among(paths: list[Path]) -> Path:
    """Choose the box file among those of one frame.

    Labels come before results. Of a table and a cloud in text, the smaller has the boxes.
    """
    if len(paths) == 1:
        return paths[0]
    sizes = {path: path.stat().st_size for path in paths}
    small = [path for path in paths if sizes[path] < _LARGEST_BOX_FILE]
    labels = [p for p in small if not is_result(p) and (not sizes[p] or resembles_boxes(p))]
    return min(labels or paths, key=sizes.__getitem__)


def _files(folder: Path) -> list[Path]:
    with reading_path(folder):
        return sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("."))


def _subfolders(folder: Path) -> dict[str, Path]:
    with suppress(OSError):
        return {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir()}
    return {}
