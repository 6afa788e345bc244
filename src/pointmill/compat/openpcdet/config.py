"""OpenPCDet's configs, translated into ours. Its detectors keep their own conventions."""

import math
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from pointmill.compat.translation import INTENSITY_SCALES, Translation, from_both
from pointmill.config.documents import read_yaml
from pointmill.config.tree import merge
from pointmill.detection.config import NO_BOX_AUGMENTATION, RESIDUAL_VOXELS
from pointmill.errors import PointmillError

SECTIONS = {"CLASS_NAMES", "DATA_CONFIG", "MODEL", "OPTIMIZATION"}

_BASE = "_BASE_CONFIG_"
_NETWORKS = {"PointPillar": "PointPillars", "SECONDNet": "SECOND", "CenterPoint": "CenterPoint"}
_DATASETS = {"KittiDataset": "KITTI", "NuScenesDataset": "NuScenes"}
_FEATURES = {"x": "x", "y": "y", "z": "z", "intensity": "intensity", "timestamp": "time_lag"}
_VOXELIZERS = ("transform_points_to_voxels", "transform_points_to_voxels_placeholder")
_PROCESSORS = ("mask_points_and_boxes_outside_range", "shuffle_points", *_VOXELIZERS)
_BRANCHES = {"center": 2, "center_z": 1, "dim": 3, "rot": 2, "vel": 2}
_HEAD = "MODEL.DENSE_HEAD"


def with_base(document: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The config with its dataset's, which it names from a folder above its own."""
    data = document.get("DATA_CONFIG")
    if not (isinstance(data, Mapping) and (name := data.get(_BASE))):
        return dict(document)
    places = (folder / str(name) for folder in (*path.absolute().parents, Path()))
    if not (found := next(filter(Path.is_file, places), None)):
        raise PointmillError(
            f"{path}: its {_BASE}, {name}, is in no folder above it. Give the config where it "
            "lies in OpenPCDet's tools/cfgs, or copy that file along."
        )
    own = {key: value for key, value in data.items() if key != _BASE}
    return {**document, "DATA_CONFIG": merge(dict(read_yaml(found)), own)}


def translate(document: Mapping[str, Any], datasets: object = ()) -> Translation:
    t = Translation("OpenPCDet", document)
    detector(t)
    _datasets(t)
    _augmentation(t)
    _optimization(t)
    t.differences.append(
        "The network, its inputs and its decoding are OpenPCDet's. Anchors are matched by their "
        "rotated footprint, and the cells beside a centre learn its box too."
    )
    return t


def detector(t: Translation) -> None:
    """Translate all that a trained model's results depend on."""
    t.put("task", "detection")
    if not t.has("network", name := t.take("MODEL.NAME"), list(_NETWORKS)):
        return
    t.put("network", {"name": _NETWORKS[name], "preset": "published"})
    t.carry({"CLASS_NAMES": "data.classes", "DATA_CONFIG.POINT_CLOUD_RANGE": "data.range"})
    scale = INTENSITY_SCALES.get(_DATASETS.get(t.take("DATA_CONFIG.DATASET"), ""))
    t.convention(tool=t.dialect, intensity_scale=scale)
    for stage in ("PFE", "POINT_HEAD", "ROI_HEAD"):
        t.only(f"MODEL.{stage}.NAME", None)
    stride = _encoder(t)
    t.only("MODEL.BACKBONE_2D.NAME", "BaseBEVBackbone")
    keys = {"NUM_FILTERS": "widths", "LAYER_NUMS": "blocks", "LAYER_STRIDES": "strides"}
    keys["NUM_UPSAMPLE_FILTERS"] = "neck"
    t.carry({f"MODEL.BACKBONE_2D.{key}": f"network.{ours}" for key, ours in keys.items()})
    stride *= t.take("MODEL.BACKBONE_2D.LAYER_STRIDES")[0]
    t.put(
        "network.output_stride",
        stride := round(stride / t.take("MODEL.BACKBONE_2D.UPSAMPLE_STRIDES")[0]),
    )
    t.only(f"{_HEAD}.CLASS_AGNOSTIC", False)
    t.carry({f"{_HEAD}.LOSS_CONFIG.LOSS_WEIGHTS.loc_weight": "training.box_weight"})
    heads = {"AnchorHeadSingle": _anchor_head, "CenterHead": _centre_head}
    if t.has("head", kind := t.take(f"{_HEAD}.NAME"), list(heads)) and not t.lacking:
        heads[kind](t, stride)


def _encoder(t: Translation) -> int:
    """Returns the stride of its map."""
    steps = t.take("DATA_CONFIG.DATA_PROCESSOR")
    steps = {own["NAME"]: own for own in steps if t.has("data processor", own["NAME"], _PROCESSORS)}
    voxels = steps.get(_VOXELIZERS[0]) or steps[_VOXELIZERS[1]]
    t.has("DOUBLE_FLIP", bool(voxels.get("DOUBLE_FLIP")), ["False"])
    t.pillars(size := voxels["VOXEL_SIZE"])
    t.put("network.pillar_points", voxels.get("MAX_POINTS_PER_VOXEL"))
    t.convention(most_voxels=voxels.get("MAX_NUMBER_OF_VOXELS", {}).get("test"))
    used = t.take("DATA_CONFIG.POINT_FEATURE_ENCODING")["used_feature_list"]
    used = dict.fromkeys([*"xyz", *used])
    t.only("DATA_CONFIG.POINT_FEATURE_ENCODING.filter_sweeps", False)
    t.only("DATA_CONFIG.POINT_FEATURE_ENCODING.encoding_type", "absolute_coordinates_encoding")
    if "intensity" in used and t.take("DATA_CONFIG.DATASET") == "WaymoDataset":
        t.has("intensity scale of", "WaymoDataset", list(_DATASETS))
    features = [_FEATURES[own] for own in used if t.has("point feature", own, list(_FEATURES))]
    t.has("encoder", kind := t.take("MODEL.VFE.NAME"), ["PillarVFE", "DynPillarVFE", "MeanVFE"])
    if kind == "MeanVFE":
        t.only("MODEL.MAP_TO_BEV.NAME", "HeightCompression")
        t.only("MODEL.BACKBONE_3D.last_pad", 0)
        kinds = {"VoxelBackBone8x": False, "VoxelResBackBone8x": True}
        t.has("voxel backbone", name := t.take("MODEL.BACKBONE_3D.NAME"), list(kinds))
        plain = {"voxel_widths": [16, 32, 64, 64], "voxel_blocks": [1, 2, 2, 2], "residual": False}
        t.voxels(size[2], RESIDUAL_VOXELS if kinds.get(name) else plain)
        t.convention(features=features)
        return 8
    t.only("MODEL.MAP_TO_BEV.NAME", "PointPillarScatter")
    t.only("MODEL.BACKBONE_3D.NAME", None)
    t.only("MODEL.VFE.USE_NORM", True)
    t.require_whole_height(size[2])
    t.put("network.backbone", "pillars")
    t.carry({"MODEL.VFE.NUM_FILTERS": "network.encoder"})
    features = features[0 if t.take("MODEL.VFE.USE_ABSLOTE_XYZ") else 3 :] + from_both("xyz")
    features += ["distance"] * bool(t.take("MODEL.VFE.WITH_DISTANCE"))
    t.convention(features=features, voxelizer="first" if kind == "PillarVFE" else "dynamic")
    return 1


def _suppression(t: Translation, section: str) -> None:
    t.only(f"{section}.NMS_CONFIG.NMS_TYPE", "nms_gpu")
    t.only(f"{section}.NMS_CONFIG.MULTI_CLASSES_NMS", False)
    keys = {
        "NMS_THRESH": "nms_iou",
        "NMS_PRE_MAXSIZE": "candidates",
        "NMS_POST_MAXSIZE": "most_boxes",
    }
    t.carry({f"{section}.NMS_CONFIG.{key}": f"network.{ours}" for key, ours in keys.items()})
    t.put("network.score_threshold", t.take(f"{section}.SCORE_THRESH") or 0)


def _anchor_head(t: Translation, stride: int) -> None:
    _suppression(t, "MODEL.POST_PROCESSING")
    t.only("MODEL.POST_PROCESSING.OUTPUT_RAW_SCORE", False)
    t.only(f"{_HEAD}.USE_MULTIHEAD", False)
    t.only(f"{_HEAD}.NUM_DIR_BINS", 2)
    t.only(f"{_HEAD}.TARGET_ASSIGNER_CONFIG.BOX_CODER", "ResidualCoder")
    t.only(f"{_HEAD}.TARGET_ASSIGNER_CONFIG.BOX_CODER_CONFIG", None)
    for key, value in {"coding": "anchors", "head_width": 0, "branches": False}.items():
        t.put(f"network.{key}", value)
    if t.take(f"{_HEAD}.USE_DIRECTION_CLASSIFIER") is not None:  # as there, False is as True
        t.convention(
            heading=t.take(f"{_HEAD}.DIR_OFFSET") - math.pi * t.take(f"{_HEAD}.DIR_LIMIT_OFFSET")
        )
    anchors, bounds = [], t.settings["data"]["range"]
    for own in t.take(f"{_HEAD}.ANCHOR_GENERATOR_CONFIG"):
        t.has("stride of anchors", own["feature_map_stride"], [str(stride)])
        first, step = t.spread(bounds, stride, own.get("align_center", False))
        name, bases, sizes = own["class_name"], own["anchor_bottom_heights"], own["anchor_sizes"]
        t.has("class for the anchors of", name, t.take("CLASS_NAMES"))
        t.has("number of anchor heights", len(bases), ["1"])
        for size, yaw in product(sizes, own["anchor_rotations"]):
            shape = [*size, round(bases[0] + size[2] / 2, 6)]
            anchors.append({"name": name, "shape": shape, "yaw": yaw, "first": first, "step": step})
        matching = [own["unmatched_threshold"], own["matched_threshold"]]
        t.anchors(name, [sizes[0][1], sizes[0][0], sizes[0][2]], bases[0], matching)
    t.convention(anchors=anchors)


def _centre_head(t: Translation, stride: int) -> None:
    _suppression(t, section := f"{_HEAD}.POST_PROCESSING")
    t.only(f"{section}.USE_IOU_TO_RECTIFY_SCORE", False)
    t.only(f"{_HEAD}.NUM_HM_CONV", 2)
    t.only(f"{_HEAD}.TARGET_ASSIGNER_CONFIG.FEATURE_MAP_STRIDE", stride)
    for name, own in (branches := t.take(f"{_HEAD}.SEPARATE_HEAD_CFG")["HEAD_DICT"]).items():
        t.has("branch", name, list(_BRANCHES))
        t.has("number of layers in a branch", own["num_conv"], ["2"])
    t.put("network.coding", "centres")
    t.put("network.branches", True)
    t.carry({f"{_HEAD}.SHARED_CONV_CHANNEL": "network.head_width"})
    t.convention(
        heads=t.take(f"{_HEAD}.CLASS_NAMES_EACH_HEAD"),
        velocity="vel" in branches,
        peaks=t.take(f"{section}.MAX_OBJ_PER_SAMPLE"),
        limits=t.take(f"{section}.POST_CENTER_LIMIT_RANGE"),
    )


def _datasets(t: Translation) -> None:
    if t.has("dataset", name := t.take("DATA_CONFIG.DATASET"), list(_DATASETS)):
        sweeps = t.take("DATA_CONFIG.MAX_SWEEPS")
        entry = {"name": _DATASETS[name], "options": {"sweeps": sweeps} if sweeps else {}}
        for split in ("train", "val"):
            t.put(f"data.{split}", [entry | {"path": t.take("DATA_CONFIG.DATA_PATH")}])


def _augmentation(t: Translation) -> None:
    def counts(listed: list[str]) -> dict[str, int]:
        return {name: int(count) for name, count in (own.split(":") for own in listed)}

    def turn(angles: Any) -> float:
        return float(max(map(abs, angles if isinstance(angles, list) else [angles])))

    translators = {
        "gt_sampling": lambda own: t.pasting(
            counts(own["SAMPLE_GROUPS"]), counts(own["PREPARE"].get("filter_by_min_points", []))
        ),
        "random_world_flip": lambda own: {
            "mirror": "x" in own["ALONG_AXIS_LIST"],
            "reverse": "y" in own["ALONG_AXIS_LIST"],
        },
        "random_world_rotation": lambda own: {"turn": turn(own["WORLD_ROT_ANGLE"])},
        "random_world_scaling": lambda own: {"scale": t.symmetric_scale(*own["WORLD_SCALE_RANGE"])},
        "random_world_translation": lambda own: {"shift": turn(own["NOISE_TRANSLATE_STD"])},
    }
    settings: dict[str, Any] = dict(NO_BOX_AUGMENTATION)
    given = t.take("DATA_CONFIG.DATA_AUGMENTOR", {})
    for own in given.get("AUG_CONFIG_LIST", []):
        is_on = own["NAME"] not in given.get("DISABLE_AUG_LIST", [])
        if is_on and t.has("transform", own["NAME"], list(translators)):
            settings |= translators[own["NAME"]](own)
    t.put("training.augmentation", settings)
    t.put("training.crop", 0)


def _optimization(t: Translation) -> None:
    def take(key: str, default: Any = None) -> Any:
        return t.take(f"OPTIMIZATION.{key}", default)

    t.put("dataloader.batchsize", take("BATCH_SIZE_PER_GPU"))
    t.put("training.epochs", take("NUM_EPOCHS"))
    if t.document.at("OPTIMIZATION") and t.has("optimizer", take("OPTIMIZER"), ["adam_onecycle"]):
        peak, (high, low), ratio = take("PCT_START"), take("MOMS"), take("DIV_FACTOR")
        beta1 = {"type": "OneCycleDecayWarmupMomentum", "step_ratio_peak": peak}
        beta1 |= {"momentum_peak": high, "momentum_trough": low}
        optimizer = {"type": "OneCycleAdam", "beta1": beta1, "beta2": 0.99}
        optimizer |= {"weight_decay": take("WEIGHT_DECAY"), "clip_norm": take("GRAD_NORM_CLIP")}
        t.put("training.optimizer", optimizer)
        schedule = {
            "type": "OneCycleWarmupDecayLr",
            "step_ratio_peak": peak,
            "lr_ratio_peak": ratio,
        }
        t.put("training.schedule", schedule | {"base_learning_rate": take("LR") / ratio})
