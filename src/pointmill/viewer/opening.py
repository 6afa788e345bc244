"""Opening a cloud, its reference and its boxes in a viewer window."""

from collections.abc import Sequence
from pathlib import Path

from pointmill.config.classes import Classes
from pointmill.formats import open_cloud
from pointmill.formats.semantic_kitti import labels_of
from pointmill.formats.source import Hints, tell_assumptions
from pointmill.progress import log
from pointmill.segmentation.datasets import semantic_kitti
from pointmill.viewer.box_files import given_boxes, true_boxes
from pointmill.viewer.excerpt import Excerpt
from pointmill.viewer.window import Window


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
    tell_assumptions(file.assumptions())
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
