"""Opening a cloud, its reference and its boxes in a viewer window."""

from collections.abc import Sequence
from pathlib import Path

from pointmill.boxes import Boxes
from pointmill.config.classes import Classes
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.boxes.folder import boxed_clouds, has_boxes
from pointmill.formats.boxes.kitti import LABELS, Camera, Objects, calibration_of, resembles_kitti
from pointmill.formats.boxes.plain import read_boxes
from pointmill.formats.semantic_kitti import labels_of
from pointmill.formats.source import Hints, log_assumptions
from pointmill.progress import log
from pointmill.segmentation.datasets import semantic_kitti
from pointmill.viewer.excerpt import Excerpt
from pointmill.viewer.window import Window

# Loading the predicted and ground-truth boxes to show with a scan.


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


# Opening a cloud, its reference and its boxes in a viewer window.


def open_window(
    path: Path,
    hints: Hints,
    *,
    points: int,
    port: int,
    reference: Path | None = None,
    boxes: Sequence[Path] = (),
    calib: Path | None = None,
    classes: Classes | None = None,
    colour: str | None = None,
) -> Window:
    """Read the files and start serving them. The caller closes the window."""
    file = open_cloud(path, hints)
    predicted, truth = given_boxes(boxes, path, calib), true_boxes(path, calib)
    log_assumptions(file.assumptions())
    excerpt = Excerpt.read(file, points, open_cloud(reference, hints) if reference else None)
    if excerpt.is_thinned:
        log.info("%s: %s For more, raise --points.", path, excerpt.summary)

    if not classes and file.label_field and labels_of(path):  # its codes are not those of LAS
        classes = Classes.of(semantic_kitti.CLASSES)
    window = Window(excerpt, classes, colour, port)
    if truth:
        window.add_boxes("True boxes", truth, None)
    names = sorted(
        {name for file_boxes in predicted.values() for name in file_boxes.names.tolist()}
    )
    for title, file_boxes in predicted.items():
        window.add_boxes(Path(title).name, file_boxes, names)
    return window
