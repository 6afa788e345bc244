"""Paddle3D's configs, whose parts are named by `type`, translated into ours."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any, get_args

from pointmill.compat.paddle3d import fusion
from pointmill.compat.translation import Translation
from pointmill.config.experiment import Experiment, Layer
from pointmill.config.training import LayerKind, Optimizer
from pointmill.config.tree import Tree, merge
from pointmill.detection.config import DETECTORS, NO_BOX_AUGMENTATION, RESIDUAL_VOXELS
from pointmill.errors import PointmillError
from pointmill.progress import log
from pointmill.segmentation.config import NO_AUGMENTATION, PRESETS, Network

# Translation of the models and transforms in Paddle3D's detection configs.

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
_VOXEL_PARTS = {"voxel_encoder": "VoxelMean", "middle_encoder": "SparseResNet3D"}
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
_IMPLIED_FOR_BOXES = (
    "LoadPointCloud",
    "RemoveCameraInvisiblePointsKITTI",
    "ShufflePoint",
    "HardVoxelize",
    "FilterBBoxOutsideRange",
    "FilterPointOutsideRange",
    "GenerateAnchors",
    "Gt2PointPillarsTarget",
    "Gt2CenterPointTarget",
    "LoadPointsFromFile",
    "LoadAnnotations3D",
    "LoadMultiViewImageFromFiles",
    "PointsRangeFilter",
    "SampleRangeFilter",
    "SampleNameFilter",
    "PointShuffle",
    "NormalizeImage",
    "PadImage",
    "SampleFilterByKey",
    "LoadPointsFromMultiSweeps",  # these two have settings that are no augmentation
    "ResizeImage",
)


def detector(t: Translation) -> None:
    """Translate the `model` section of a PointPillars or CenterPoint config."""
    has_voxels = t.document.at("model.voxel_encoder.type") == _VOXEL_PARTS["voxel_encoder"]
    for part, kind in (_PARTS | (_VOXEL_PARTS if has_voxels else {})).items():
        if t.document.at(f"model.{part}"):
            t.has(part.replace("_", " "), t.take(f"model.{part}.type"), [kind])
    t.backbone("downsample_strides", 8 if has_voxels else 1)
    if has_voxels:
        t.voxels(t.take("model.voxelizer.voxel_size")[2], RESIDUAL_VOXELS)
    t.carry({f"model.{theirs}": ours for theirs, ours in _KEYS.items()})
    t.pillars(t.take("model.voxelizer.voxel_size"))
    t.put("data.classes", names := t.take("train_dataset.class_names"))
    for name, anchor in zip(names or [], t.take("model.anchor_configs", []), strict=False):
        matching = [anchor["unmatched_threshold"], anchor["matched_threshold"]]
        t.anchors(name, anchor["sizes"], anchor["anchor_offsets"][2], matching)
    if t.document.at("model.bbox_head"):
        t.differences.append(
            "One head serves all classes. The cells beside a centre learn its box too."
        )


def transforms(t: Translation, section: str, split: str) -> None:
    """Translate a dataset's transforms into our augmentation settings."""
    translators = {
        "SamplingDatabase": lambda options: t.pasting(
            options["max_num_samples_per_class"], options.get("min_num_points_in_box_per_class", {})
        ),
        "RandomObjectPerturb": lambda options: {
            "object_turn": _max_magnitude(options.get("rotation_range", 0)),
            "object_shift": _max_magnitude(options.get("translation_std", 0)),
        },
        "RandomVerticalFlip": lambda options: {"mirror": True},
        "RandomHorizontalFlip": lambda options: {"reverse": True},
        "GlobalRotate": lambda options: {
            "turn": _max_magnitude([options.get("min_rot", 0), options.get("max_rot", 0)])
        },
        "GlobalScale": lambda options: {
            "scale": t.symmetric_scale(
                options.get("min_scale", 0.95), options.get("max_scale", 1.05)
            )
        },
        "GlobalTranslate": lambda options: {
            "shift": _max_magnitude(options.get("translation_std", 0))
        },
        "GlobalRotScaleTrans": lambda options: {
            "turn": _max_magnitude(options.get("rot_range", math.pi / 4)),
            "scale": t.symmetric_scale(*options.get("scale_ratio_range", [0.95, 1.05])),
            "shift": _max_magnitude(options.get("translation_std", 0)),
        },
        "RandomFlip3D": lambda options: {
            "mirror": bool(options.get("flip_ratio_bev_horizontal")),
            "reverse": bool(options.get("flip_ratio_bev_vertical")),
        },
    }
    settings: dict[str, Any] = dict(NO_BOX_AUGMENTATION)
    for transform in (listed := t.take(f"{section}.transforms")) or []:
        kind = transform.get("type")
        if kind == "LoadPointsFromMultiSweeps":  # its number leaves out the keyframe
            for entry in t.settings.get("data", {}).get(split, []):
                entry["options"]["sweeps"] = transform.get("sweeps_num", 10) + 1
        if kind == "ResizeImage" and split == "train":
            t.put("network.cameras.image_size", transform["img_scale"][0])
        if (
            not t.has("transform", kind, [*_IMPLIED_FOR_BOXES, *translators])
            or kind in _IMPLIED_FOR_BOXES
        ):
            continue
        if split == "train":
            settings |= translators[kind](transform)
        else:
            t.differences.append(f"{kind} is not applied in validation.")
    if split == "train" and listed is not None:
        t.put("training.augmentation", settings)
        t.put("training.crop", 0)


def _max_magnitude(values: Any) -> float:
    """The largest magnitude, since we have one setting for both directions or all axes."""
    return float(max(map(abs, values if isinstance(values, list) else [values])))


# Translation of Paddle3D's configs, whose parts are named by `type`, into our settings.

SECTIONS = {"model", "train_dataset", "val_dataset", "optimizer", "lr_scheduler", "batch_size"}
SECTIONS |= {"val_batch_size", "iters", "epochs", "amp_cfg", "export", "save_dir"}
SECTIONS |= {"slim_type", "quant_config", "finetune_config"}

DEFAULT_RATE = 1e-4
_DETECTORS = [*(name for name in DETECTORS if name != "BEVFusion"), *fusion.NETWORKS]

DATASETS = {
    "SemanticKITTISegDataset": "SemanticKITTI",
    "KittiPCDataset": "KITTI",
    "NuscenesPCDataset": "NuScenes",
    "NuscenesMMDataset": "NuScenes",
}
_IMPLIED = ("LoadPointCloud", "LoadSemanticKITTIPointCloud", "ShufflePoint")  # we always do these
_FLIPS = ("RandomHorizontalFlip", "RandomVerticalFlip")
_TRANSFORMS = (*_IMPLIED, *_FLIPS, "GlobalRotate", "GlobalScale")


def translate(document: Mapping[str, Any], datasets: Collection[str]) -> Translation:
    """Translate a Paddle3D config. `datasets` has the names of our own datasets."""
    t = Translation("Paddle3D", document)
    if slim_type := t.take("slim_type"):
        t.has("slim_type", slim_type, ["QAT under `pointmill quantize --config` alone"])
    is_detection = (kind := str(t.document.at("model.type"))) in _DETECTORS
    if is_detection:
        (fusion.detector if kind in fusion.NETWORKS else detector)(t)
    elif t.document.at("model") and t.has("network", t.take("model.type"), [*PRESETS, *_DETECTORS]):
        t.carry({f"model.{key}": f"network.{key}" for key in Network.model_fields})
        t.carry({"model.type": "network.name", "model.voxel_size": "data.voxel_size"})
    t.put("training.init", t.take("model.pretrained") or t.take("model.backbone.pretrained"))
    for section, split in (("train_dataset", "train"), ("val_dataset", "val")):
        if t.document.at(section):
            _dataset(t, section, split, datasets)
            (transforms if is_detection else _transforms)(t, section, split)

    t.put("dataloader.batchsize", t.take("batch_size", 1))
    t.put("dataloader.batchsize_eval", t.take("val_batch_size", 1))
    length_and_rate(t)
    return t


def length_and_rate(t: Translation) -> None:
    """Translate the run's length, precision, optimiser and learning rate schedule."""
    t.carry(
        {"iters": "training.steps"} if t.document.at("iters") else {"epochs": "training.epochs"}
    )
    if (mixed := t.take("amp_cfg.use_amp")) is not None:
        t.put("training.precision", "auto" if mixed else "float32")
    if t.document.at("optimizer"):
        _optimizer(t)
        constant = {"type": "ExponentialDecay", "learning_rate": DEFAULT_RATE, "gamma": 1}
        t.put("training.schedule", constant)
    if schedule := t.take("lr_scheduler"):
        t.put("training.schedule", {k: v for k, v in schedule.items() if k != "total_step"})


def _dataset(t: Translation, section: str, split: str, datasets: Collection[str]) -> None:
    name = t.take(f"{section}.type")
    if t.has("dataset", name, [*DATASETS, *datasets]):
        sequences = t.take(f"{section}.sequences")
        options = {"sequences": sequences, "sweeps": t.take(f"{section}.max_sweeps")}
        entry = {
            "name": DATASETS.get(name, name),
            "options": {key: value for key, value in options.items() if value},
        }
        t.put(
            f"data.{split}",
            [entry | {"path": t.take(f"{section}.dataset_root") or t.take(f"{section}.data_root")}],
        )
        if t.document.at(f"{section}.mode") == split:
            t.take(f"{section}.mode")


def _transforms(t: Translation, section: str, split: str) -> None:
    settings: dict[str, Any] = dict(NO_AUGMENTATION)
    for transform in t.take(f"{section}.transforms", []):
        kind = transform.get("type")
        if not t.has("transform", kind, _TRANSFORMS) or kind in _IMPLIED:
            continue
        if split != "train":
            t.differences.append(f"{kind} is not applied in validation.")
        elif kind in _FLIPS:
            settings["mirror"] = True
        elif kind == "GlobalScale":
            bounds = transform.get("min_scale", 0.95), transform.get("max_scale", 1.05)
            settings["scale"] = t.symmetric_scale(*bounds)
        else:
            settings["rotate"] = True
            if transform.get("max_rot", 0) - transform.get("min_rot", 0) < 1.99 * math.pi:
                t.differences.append("GlobalRotate turns a crop by any angle.")
    if split == "train" and t.document.at(f"{section}.transforms") is not None:
        t.put("training.augmentation", settings)


def _optimizer(t: Translation) -> None:
    kind = t.take("optimizer.type")
    if not t.has("optimizer", kind, get_args(Optimizer.model_fields["type"].annotation)):
        return
    clipping = t.take("optimizer.grad_clip.type")
    if clipping:
        t.has("gradient clipping", clipping, ["ClipGradByGlobalNorm"])
    settings = {
        "type": kind,
        "weight_decay": t.take("optimizer.weight_decay", 0.01 if kind == "AdamW" else 0),
        "clip_norm": t.take("optimizer.grad_clip.clip_norm"),
    }
    t.put("training.optimizer", settings)
    keys = {"momentum": "beta1", "beta1": "beta1", "beta2": "beta2", "epsilon": "epsilon"}
    t.carry({f"optimizer.{theirs}": f"training.optimizer.{ours}" for theirs, ours in keys.items()})


# Translation of Paddle3D's configs for quantisation-aware training (QAT).

# The values that we can honour. PaddleSlim's default comes first.
_CHOICES: dict[str, list[Any]] = {
    "weight_quantize_type": ["channel_wise_abs_max", "abs_max"],
    "activation_quantize_type": ["moving_average_abs_max"],
    "weight_preprocess_type": [None],
    "activation_preprocess_type": [None],
    "weight_bits": [8, 7, 6, 5, 4],
    "activation_bits": [8],
    "dtype": ["int8"],
}
_OTHERS = ("moving_rate", "quantizable_layer_type", "window_size")  # the last is for another type


def ours_or_translated(layers: Sequence[Layer]) -> Sequence[Layer]:
    """The config layers unchanged if they are ours, or else translated from Paddle3D's."""
    document, owner = reduce(merge, (layer for _, layer in layers), Tree()), layers[-1][0]
    if document.keys() <= Experiment.model_fields.keys():
        return layers
    try:
        t = _translate(Tree.of(document))
    except (TypeError, AttributeError, ValueError) as error:
        raise PointmillError(
            f"{owner}: a value has the wrong form for a QAT file ({error})."
        ) from error
    if t.lacking:
        raise PointmillError(f"{owner}: pointmill has {'; '.join(t.lacking)}.")
    if t.without_effect:
        log.warning("%s: these keys have no effect: %s.", owner, ", ".join(t.without_effect))
    log.info("The int8 network learns from the float one's outputs, not from the labels.")
    return [(owner, t.settings)]


def _translate(document: Tree) -> Translation:
    tuning = document.pop("finetune_config", None) or {}
    if tuning.get("epochs") and not tuning.get("iters"):
        document.pop("iters", None)
    t = Translation("Paddle3D", merge(document, tuning))
    t.has("slim_type", t.take("slim_type"), ["QAT"])
    for key in t.document.at("quant_config", {}):
        t.has("quant_config key", key, [*_CHOICES, *_OTHERS])
    chosen = {key: t.take(f"quant_config.{key}", values[0]) for key, values in _CHOICES.items()}
    for key, value in chosen.items():
        t.has(key, value, [*map(str, _CHOICES[key])])
    kinds = t.take("quant_config.quantizable_layer_type", ["Conv2D", "Linear"])
    ours = {
        "mode": "qat",
        "weight_bits": chosen["weight_bits"],
        "per_channel": chosen["weight_quantize_type"] != "abs_max",
        "symmetric": True,
        "moving_rate": t.take("quant_config.moving_rate", 0.9),
        "layers": [kind for kind in kinds if t.has("layer type", kind, get_args(LayerKind))],
    }
    t.put("quantization", ours)
    t.carry({"batch_size": "dataloader.batchsize"})
    length_and_rate(t)
    return t
