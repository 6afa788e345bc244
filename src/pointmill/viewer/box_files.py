"""Loading the predicted and ground-truth boxes to show with a scan."""

from collections.abc import Sequence
from pathlib import Path

from pointmill.boxes import Boxes
from pointmill.errors import PointmillError
from pointmill.formats.boxes.folder import boxed_clouds, has_boxes
from pointmill.formats.boxes.kitti import LABELS, Camera, Objects, calibration_of, resembles_kitti
from pointmill.formats.boxes.plain import read_boxes
from pointmill.progress import log


def given_boxes(files: Sequence[Path], scan: Path, calib: Path | None) -> dict[str, Boxes]:
    return {str(file): _read(file, scan, calib) for file in files}


def true_boxes(scan: Path, calib: Path | None) -> Boxes | None:
    """The ground-truth boxes, from where training looks for them. Faulty ones only warn."""
    try:
        file = _labels_of(scan.absolute())
        return _read(file, scan, calib) if file else None
    except PointmillError as error:
        log.warning("The scan is shown without its true boxes. %s", error)
        return None


def _labels_of(scan: Path) -> Path | None:
    if (kitti_labels := scan.parent.parent / LABELS / f"{scan.stem}.txt").is_file():
        return kitti_labels
    roots = (folder for folder in scan.parents[:2] if has_boxes(folder))
    return next(filter(None, (boxed_clouds(folder).get(scan) for folder in roots)), None)


def _read(file: Path, scan: Path, calib: Path | None) -> Boxes:
    if not resembles_kitti(file):
        return read_boxes(file)
    camera = Camera.read(calibration_of(scan, calib))
    return camera.boxes(Objects.read(file, also=None))
