"""The spec of another tool's trained detector, from its config."""

import math
from collections.abc import Callable
from itertools import product
from pathlib import Path

from pointmill.compat.dialects import read_document, well_formed
from pointmill.compat.open3d import config as open3d
from pointmill.compat.openpcdet import config as openpcdet
from pointmill.compat.paddle3d import config as paddle3d
from pointmill.compat.translation import INTENSITY_SCALES, Translation, from_both
from pointmill.config.documents import read_layers
from pointmill.config.settings import validate
from pointmill.detection.config import box_classes
from pointmill.detection.spec import DetectionSpec
from pointmill.errors import PointmillError
from pointmill.formats.boxes.nuscenes import ATTRIBUTES, SWEEP_SECONDS, SWEEPS

_UNKNOWN_SHAPE = 4.0, 2.0, 1.5  # a heat map's boxes do not depend on it
_COLUMNS = ["x", "y", "z", "intensity"]


def imported_spec(path: Path) -> tuple[DetectionSpec, Translation]:
    if path.suffix.lower() in (".pth", ".pt", ".pdparams"):
        raise PointmillError(f"{path}: these are weights. Give the config first, and then them.")
    document = read_document(read_layers(path))
    if document.keys() & openpcdet.SECTIONS:
        dialect = "OpenPCDet"
    elif isinstance(model := document.get("model"), dict) and model.keys() & {"name", "type"}:
        dialect = "Paddle3D" if "type" in model else "Open3D-ML"
    else:
        raise PointmillError(
            f"{path}: it is no model's config of OpenPCDet, Open3D-ML or Paddle3D. Give the one "
            "that the weights were trained with."
        )
    t = Translation(dialect, document)
    with well_formed(path):
        _TRANSLATORS[dialect](t)
        if t.lacking:
            raise PointmillError(f"{path}: for importing, pointmill has {'; '.join(t.lacking)}.")
        data, classes = t.settings["data"], box_classes(t.settings["data"]["classes"])
        usual = *_UNKNOWN_SHAPE, (data["range"][2] + data["range"][5]) / 2
        shapes = {name: data.get("shapes", {}).get(name, usual) for name in classes}
    settings = {"classes": classes, "ignored": [], "range": data["range"], "shapes": shapes}
    network = t.settings["network"]
    if (sweeps := int(t.take("DATA_CONFIG.MAX_SWEEPS", 1))) > 1:  # of nuScenes
        seconds = round(SWEEP_SECONDS * (sweeps - 1) / (SWEEPS - 1), 3)
        settings["sweeps"] = {"count": sweeps, "seconds": seconds}
        settings["attributes"] = {name: ATTRIBUTES[name] for name in classes if name in ATTRIBUTES}
        network["velocity"] = network["conventions"].get("velocity", False)
    spec = validate(DetectionSpec, settings | {"network": network}, lambda _: f"{path}: ")
    grid, sides = spec.whole_grid, (spec.range[3] - spec.range[0], spec.range[4] - spec.range[1])
    if (grid.columns, grid.rows) != tuple(round(side / grid.cell) for side in sides):
        raise PointmillError(f"{path}: its strides do not divide its grid. Check its range.")
    return spec, t


def _anchor(name: str, size: list[float], base: float, yaw: float) -> dict[str, object]:
    """Both tools give a width before a length, and turn clockwise from the right."""
    shape = [size[1], size[0], size[2], round(base + size[2] / 2, 6)]
    return {"name": name, "shape": shape, "yaw": -yaw - math.pi / 2}


def _in_testing(most: int | list[int]) -> int:
    return most[-1] if isinstance(most, list) else most


def _open3d(t: Translation) -> None:
    if not t.has("network", t.take("model.name"), ["PointPillars"]):
        return
    t.document.model.pop("augment", None)
    open3d.detector(t)
    t.require_whole_height(t.take("model.voxelize.voxel_size")[2])
    t.only("model.voxel_encoder.in_channels", 4)
    t.only("model.voxel_encoder.voxel_size", t.take("model.voxelize.voxel_size"))
    for key in ("candidates", "most_boxes"):
        t.put(f"network.{key}", t.take("model.head.nms_pre", 100))
    t.put("network.nms_iou", 0.01)
    t.put("network.score_threshold", t.take("model.head.score_thr", 0.1))
    names, ranges, anchors = t.take("model.classes"), t.take("model.head.ranges"), []
    t.has("number of anchor sizes", len(sizes := t.take("model.head.sizes")), [str(len(names))])
    for (n, name), yaw in product(enumerate(names), t.take("model.head.rotations", [0, 1.57])):
        first, step = t.spread(
            own := ranges[n % len(ranges)], t.settings["network"]["output_stride"]
        )
        anchors.append(_anchor(name, sizes[n], own[2], yaw) | {"first": first, "step": step})
    t.convention(
        tool=t.dialect,
        features=_COLUMNS + from_both("xy"),
        voxelizer="sorted",
        most_voxels=_in_testing(t.take("model.voxelize.max_voxels", 40000)),
        intensity_scale=INTENSITY_SCALES.get(t.take("dataset.name")),
        anchors=anchors,
        heading=-t.take("model.head.dir_offset", 0) - math.pi / 2,
        by_class=True,
    )


def _paddle3d(t: Translation) -> None:
    if not t.has("network", t.take("model.type"), ["PointPillars"]):
        return
    paddle3d.detector(t)
    t.require_whole_height(t.take("model.voxelizer.voxel_size")[2])
    # What the legacy encoder computes depends on the version of Paddle.
    t.has("pillar encoder with legacy", t.take("model.pillar_encoder.legacy", True), ["False"])
    t.only("model.pillar_encoder.in_channels", 4)
    for part, key in product(
        ("pillar_encoder", "middle_encoder"), ("voxel_size", "point_cloud_range")
    ):
        t.only(f"model.{part}.{key}", t.take(f"model.voxelizer.{key}"))
    t.only("model.neck.use_spatial_attn_before_concat", False)
    t.only("model.head.encode_background_as_zeros", True)
    t.only("model.head.box_code_size", 7)
    usual = {"score_threshold": 0.05, "candidates": 1000, "most_boxes": 300, "nms_iou": 0.5}
    t.settings["network"] = usual | t.settings["network"]
    names, anchors = t.take("train_dataset.class_names"), []
    t.has("number of anchor sizes", len(given := t.take("model.anchor_configs")), [str(len(names))])
    for name, own in zip(names, given, strict=False):
        *first, base = own["anchor_offsets"]
        place = {"first": first, "step": own["anchor_strides"][:2]}
        anchors += [_anchor(name, own["sizes"], base, yaw) | place for yaw in own["rotations"]]
    has_distance = bool(t.take("model.pillar_encoder.with_distance"))
    t.convention(
        tool=t.dialect,
        features=_COLUMNS + from_both("xy") + ["distance"] * has_distance,
        most_voxels=_in_testing(t.take("model.voxelizer.max_num_voxels")),
        intensity_scale=INTENSITY_SCALES.get(
            paddle3d.DATASETS.get(t.take("train_dataset.type"), "")
        ),
        anchors=anchors,
        heading="sign" if t.take("model.head.use_direction_classifier", True) else None,
        from_base=True,
        empty_pillars=t.take("model.anchor_area_threshold", 1),
        limits=t.take("model.head.prediction_center_limit_range"),
    )


_TRANSLATORS: dict[str, Callable[[Translation], None]] = {
    "OpenPCDet": openpcdet.detector,
    "Open3D-ML": _open3d,
    "Paddle3D": _paddle3d,
}
