"""The `model` section of Open3D-ML's configs for detection."""

from typing import Any

from pointmill.compat.translation import Translation
from pointmill.detection.config import DETECTORS, NO_BOX_AUGMENTATION

_TRANSFORMS = ("PointShuffle", "ObjectRangeFilter", "ObjectSample")  # we always do the first two
_KEYS = {
    "name": "network.name",
    "preset": "network.preset",
    "classes": "data.classes",
    "point_cloud_range": "data.range",
    "voxelize.max_num_points": "network.pillar_points",
    "voxel_encoder.feat_channels": "network.encoder",
    "head.score_thr": "network.score_threshold",
    "loss.smooth_l1.loss_weight": "training.box_weight",
}


def detector(t: Translation) -> None:
    """Translate the settings of a PointPillars model."""
    t.put("task", "detection")
    if not t.has("network", t.document.at("model.name", "CenterPoint"), list(DETECTORS)):
        return
    t.backbone("layer_strides")
    t.carry({f"model.{theirs}": ours for theirs, ours in _KEYS.items()})
    t.carry({"model.head.nms_pre": "network.most_boxes"})
    t.pillars(t.take("model.voxelize.voxel_size"))
    if sizes := t.take("model.head.sizes"):
        ranges = t.take("model.head.ranges")
        matching = t.take("model.head.iou_thr", [[0.35, 0.5]])
        for n, name in enumerate(t.document.at("model.classes")):
            t.anchors(name, sizes[n], ranges[n % len(ranges)][2], matching[n % len(matching)])
    if (transforms := t.take("model.augment")) is not None:
        settings: dict[str, Any] = dict(NO_BOX_AUGMENTATION)
        for name in transforms:
            t.has("transform", name, _TRANSFORMS)
        if sample := transforms.get("ObjectSample"):
            settings |= t.pasting(sample["sample_dict"], sample.get("min_points_dict", {}))
        t.put("training.augmentation", settings)
        t.put("training.crop", 0)
