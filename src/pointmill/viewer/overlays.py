"""What the page draws over the points: boxes, outlines, and the places that `qa` doubts."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from pointmill.boxes import Boxes, edges
from pointmill.errors import PointmillError
from pointmill.formats.boxes.folder import boxed_clouds, has_boxes
from pointmill.formats.boxes.kitti import LABELS, Camera, Objects, calibration_of, resembles_kitti
from pointmill.formats.boxes.plain import read_boxes
from pointmill.formats.layers import open_layer
from pointmill.formats.layers.layer import Feature, number_in
from pointmill.formats.layers.placing import Placement
from pointmill.geometry.shapes import mended
from pointmill.progress import log, printable
from pointmill.viewer.selecting import Prism
from pointmill.viewer.survey import ViewedFiles
from pointmill.visualization.colours import css, distinct_colour

TRUE_BOXES = "True boxes"


def read_box_layers(
    scans: Sequence[Path], files: Sequence[Path], calib: Path | None
) -> list[tuple[str, Boxes]]:
    """The true boxes of a single scan, if it has any, and those in the files. Each has a title."""
    if scans[1:]:
        if files:
            raise PointmillError(
                f"--boxes is for one scan, and there are {len(scans):,}. Name one."
            )
        return []
    given = [(file.name, _read_boxes(file, scans[0], calib)) for file in files]
    truth = true_boxes(scans[0], calib)
    return [(TRUE_BOXES, truth), *given] if truth else given


def true_boxes(scan: Path, calib: Path | None) -> Boxes | None:
    """The ground-truth boxes, from where training looks for them. Faulty ones only warn."""
    try:
        file = _labels_of(scan.absolute())
        return _read_boxes(file, scan, calib) if file else None
    except PointmillError as error:
        log.warning("The scan is shown without its true boxes. %s", error)
        return None


def describe_boxes(layers: Sequence[tuple[str, Boxes]], origin: np.ndarray) -> list[dict[str, Any]]:
    """A group for each class of each layer. A class has one colour in all of them."""
    names = sorted({name for _, boxes in layers for name in boxes.names.tolist()})
    return [
        {
            "layer": printable(title),
            "name": printable(name),
            "colour": css(distinct_colour(number)),
            "isTrue": title == TRUE_BOXES,
            "scores": own.scores.tolist(),
            "lines": (box_lines(own.values) - origin).round(3).tolist(),
        }
        for title, boxes in layers
        for number, name in enumerate(names)
        if len(own := boxes[boxes.names == name])
    ]


def read_doubts(path: Path, survey: ViewedFiles) -> list[dict[str, Any]]:
    """The places in a file that `qa --issues` wrote, in its order, each with any proposal."""
    features, crs = (layer := open_layer(path, "issues", {"kind": str})).read()
    features = [own for own in features if own.shape]
    shapes = [own.shape for own in features]
    placement = Placement.of(path, shapes, crs, layer.default_crs, survey.files[0])
    return [
        _doubt(own, shape, survey)
        for own, shape in zip(features, survey.local(placement.to_cloud(shapes)), strict=True)
        if rings_of(shape)
    ]


def _doubt(feature: Feature, shape: shapely.Geometry, survey: ViewedFiles) -> dict[str, Any]:
    fields = feature.fields
    code, before = (number_in(fields.get(name)) for name in ("class", "fromclass"))
    ends = [number_in(fields.get(name, z)) for name, z in (("zmin", -np.inf), ("zmax", np.inf))]
    has_proposal = code in range(256) and before in range(256)
    prisms = Prism.of(mended(shape), *sorted(map(survey.local_height, ends)))
    return {
        "key": hashlib.sha256(shapely.to_wkb(feature.shape)).hexdigest()[:16],
        "kind": printable(fields.get("kind", "")),
        "note": printable(fields.get("note") or fields.get("kind", "")),
        "rings": rings_of(shape),
        "middle": shapely.get_coordinates(mended(shape).point_on_surface()).ravel().tolist(),
        "proposal": has_proposal
        and {
            "code": int(code),
            "from_codes": [int(before)],
            "prisms": [own.model_dump() for own in prisms],
        },
    }


def rings_of(shape: shapely.Geometry) -> list[Any]:
    rings = (shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.get_parts(shape)))
    return [ring.round(3).tolist() for ring in rings if np.isfinite(ring).all()]


def box_lines(values: np.ndarray) -> np.ndarray:
    """Each box's edges, and a line from the middle of its top to its front for the heading."""
    ends = edges(values)
    heading = np.stack([ends[:, 4:8, 0].mean(axis=1), ends[:, 7].mean(axis=1)], axis=1)
    return np.concatenate([ends, heading[:, None]], axis=1)


def _labels_of(scan: Path) -> Path | None:
    if (kitti_labels := scan.parent.parent / LABELS / f"{scan.stem}.txt").is_file():
        return kitti_labels
    roots = (folder for folder in scan.parents[:2] if has_boxes(folder))
    return next(filter(None, (boxed_clouds(folder).get(scan) for folder in roots)), None)


def _read_boxes(file: Path, scan: Path, calib: Path | None) -> Boxes:
    if not resembles_kitti(file):
        return read_boxes(file)
    camera = Camera.read(calibration_of(scan, calib))
    return camera.boxes(Objects.read(file, also=None))
