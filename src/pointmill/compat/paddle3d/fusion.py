"""The models of Paddle3D's BEVFusion configs, with cameras or of the lidar alone."""

from pointmill.compat.translation import Translation

NETWORKS = {"BEVFFasterRCNN": "BEVFusion", "MVXFasterRCNN": "PointPillars"}

_PARTS = {
    "pts_voxel_encoder": "HardVFE",
    "pts_middle_encoder": "PointPillarsScatter",
    "pts_backbone": "SecondBackbone",
    "pts_neck": "SecondFPN",
    "pts_bbox_head": "Anchor3DHead",
}
_KEYS = {
    "pts_voxel_layer.point_cloud_range": "data.range",
    "pts_voxel_layer.max_num_points_in_voxel": "network.pillar_points",
    "pts_voxel_encoder.feat_channels": "network.encoder",
    "pts_bbox_head.test_cfg.nms_pre": "network.candidates",
    "pts_bbox_head.test_cfg.nms_thr": "network.nms_iou",
    "pts_bbox_head.test_cfg.score_thr": "network.score_threshold",
    "pts_bbox_head.test_cfg.max_num": "network.most_boxes",
}


def detector(t: Translation) -> None:
    """Translate the `model` section."""
    t.put("network.name", name := NETWORKS[t.take("model.type")])
    t.put("network.coding", "anchors")
    for part, kind in _PARTS.items():
        t.has(part.replace("_", " "), t.take(f"model.{part}.type"), [kind])
    t.backbone("downsample_strides", prefix="pts_")
    t.carry({f"model.{theirs}": ours for theirs, ours in _KEYS.items()})
    t.pillars(t.take("model.pts_voxel_layer.voxel_size"))
    t.put("data.classes", t.take("train_dataset.class_names"))
    t.take("model.pts_bbox_head.anchor_generator")
    t.differences += [
        "Each class has two anchors of its usual size in the data, with one score each, and boxes "
        "of all classes suppress each other. The losses have pointmill's weights.",
        "Boxes and splits come from nuScenes' own tables and ImageSets/val.txt, and no pickle is "
        "read.",
    ]
    if name == "BEVFusion":
        _cameras(t)


def _cameras(t: Translation) -> None:
    for key in ("camera_stream", "lc_fusion"):  # the published file ends one with a comma
        t.has(key, str(t.take(f"model.{key}", True)).rstrip(","), ["True"])
    keys = {
        "downsample": "stride",
        "img_neck.outC": "neck",
        "pts_bbox_head.in_channels": "fused_width",
    }
    t.carry({f"model.{theirs}": f"network.cameras.{ours}" for theirs, ours in keys.items()})
    for key in ("se", "load_cam_from", "load_lidar_from"):
        t.take(f"model.{key}")
    backbone, neck = (t.take(f"model.img_{part}", {}).get("type") for part in ("backbone", "neck"))
    t.differences += [
        f"Images go through timm's resnet50 and a plain feature pyramid, not {backbone} and "
        f"{neck}. They are resized to exactly the size given, and normalised as for ImageNet.",
        "Each cell of the map gathers image features at 8 heights, from depths of up to 72 m. The "
        "lidar's depth is an input to that, and has no loss. One convolution fuses the two maps, "
        "with no squeeze and excitation.",
        "Both branches train together from the start, and the weights in load_cam_from and "
        "load_lidar_from are not read. training.image_weights=true starts from ImageNet's.",
    ]
