"""The models and transforms of Paddle3D's configs for detection."""

from typing import Any

from pointmill.compat.translation import Translation
from pointmill.detection.config import NO_BOX_AUGMENTATION

_PARTS = {
    "voxelizer": "HardVoxelizer",
    "pillar_encoder": "PillarFeatureNet",
    "voxel_encoder": "PillarFeatureNet",
    "middle_encoder": "PointPillarsScatter",
    "backbone": "SecondBackbone",
    "neck": "SecondFPN",
    "head": "SSDHead",
    "bbox_head": "CenterHead",
}
_KEYS = {
    "type": "network.name",
    "voxelizer.point_cloud_range": "data.range",
    "voxelizer.max_num_points_in_voxel": "network.pillar_points",
    "pillar_encoder.feat_channels": "network.encoder",
    "voxel_encoder.feat_channels": "network.encoder",
    "head.nms_score_threshold": "network.score_threshold",
    "head.nms_pre_max_size": "network.candidates",
    "head.nms_post_max_size": "network.most_boxes",
    "head.nms_iou_threshold": "network.nms_iou",
    "test_cfg.score_threshold": "network.score_threshold",
    "test_cfg.nms.nms_pre_max_size": "network.candidates",
    "test_cfg.nms.nms_post_max_size": "network.most_boxes",
    "test_cfg.nms.nms_iou_threshold": "network.nms_iou",
    "loss.regression_loss_weight": "training.box_weight",
    "bbox_head.weight": "training.box_weight",
}
# We always do what these do, with the model's own settings.
_IMPLIED = (
    "LoadPointCloud",
    "RemoveCameraInvisiblePointsKITTI",
    "ShufflePoint",
    "HardVoxelize",
    "FilterBBoxOutsideRange",
    "FilterPointOutsideRange",
    "GenerateAnchors",
    "Gt2PointPillarsTarget",
    "Gt2CenterPointTarget",
)


def detector(t: Translation) -> None:
    for part, kind in _PARTS.items():
        if t.document.at(f"model.{part}"):
            t.has(part.replace("_", " "), t.take(f"model.{part}.type"), [kind])
    t.backbone("downsample_strides")
    t.carry({f"model.{theirs}": ours for theirs, ours in _KEYS.items()})
    t.pillars(t.take("model.voxelizer.voxel_size"))
    t.put("data.classes", names := t.take("train_dataset.class_names"))
    for name, own in zip(names or [], t.take("model.anchor_configs", []), strict=False):
        matching = [own["unmatched_threshold"], own["matched_threshold"]]
        t.anchors(name, own["sizes"], own["anchor_offsets"][2], matching)
    if t.document.at("model.bbox_head"):
        t.differences.append(
            "One head serves all classes, and gives no velocity. The cells beside a centre learn "
            "its box too."
        )


def transforms(t: Translation, section: str, split: str) -> None:
    changes = {
        "SamplingDatabase": lambda own: t.pasting(
            own["max_num_samples_per_class"], own.get("min_num_points_in_box_per_class", {})
        ),
        "RandomObjectPerturb": lambda own: {
            "object_turn": _most(own.get("rotation_range", 0)),
            "object_shift": _most(own.get("translation_std", 0)),
        },
        "RandomVerticalFlip": lambda own: {"mirror": True},
        "RandomHorizontalFlip": lambda own: {"reverse": True},
        "GlobalRotate": lambda own: {"turn": _most([own.get("min_rot", 0), own.get("max_rot", 0)])},
        "GlobalScale": lambda own: {
            "scale": t.symmetric_scale(own.get("min_scale", 0.95), own.get("max_scale", 1.05))
        },
        "GlobalTranslate": lambda own: {"shift": _most(own.get("translation_std", 0))},
    }
    settings: dict[str, Any] = dict(NO_BOX_AUGMENTATION)
    for transform in (listed := t.take(f"{section}.transforms")) or []:
        kind = transform.get("type")
        if not t.has("transform", kind, [*_IMPLIED, *changes]) or kind in _IMPLIED:
            continue
        if split == "train":
            settings |= changes[kind](transform)
        else:
            t.differences.append(f"{kind} is not applied in validation.")
    if split == "train" and listed is not None:
        t.put("training.augmentation", settings)
        t.put("training.crop", 0)


def _most(values: Any) -> float:
    """We have one figure, for both directions or all axes."""
    return float(max(map(abs, values if isinstance(values, list) else [values])))
