"""The interface for networks, losses and transforms of your own, and layers to build them from.

Everything here but the registries needs PyTorch, and loads on first use.
"""

from importlib import import_module
from typing import Any

from pointmill.registry import Registry

__all__ = ["LOSS_REGISTRY", "NETWORK_REGISTRY", "TRANSFORM_REGISTRY"]

_BUILT_IN = "pointmill.segmentation.train"

NETWORK_REGISTRY = Registry(
    "network",
    "pointmill.networks",
    {
        "DeLA": f"{_BUILT_IN}.networks.dela:DeLA",
        "KPConv": f"{_BUILT_IN}.networks.kpconv:KPConv",
        "PointTransformer": f"{_BUILT_IN}.networks.point_transformer:PointTransformer",
        "RandLANet": f"{_BUILT_IN}.networks.randlanet:RandLANet",
        "SparseConvUNet": f"{_BUILT_IN}.networks.sparse_unet:SparseConvUNet",
    },
)
LOSS_REGISTRY = Registry(
    "loss",
    "pointmill.losses",
    {name: f"{_BUILT_IN}.losses:{name}" for name in ("CrossEntropy", "Focal", "Lovasz", "Offsets")},
)
TRANSFORM_REGISTRY = Registry(
    "transform",
    "pointmill.transforms",
    {
        name: f"{_BUILT_IN}.transforms:{name}"
        for name in (
            "ChromaticAutoContrast",
            "ChromaticJitter",
            "ChromaticTranslation",
            "HueSaturationTranslation",
            "RandomColorDrop",
            "RandomDropout",
        )
    },
)

_MODULE_OF_LAYER = {
    "BevBackbone": "detection.train.backbones",
    "BoxHead": "detection.train.detectors",
    "DetectorConfig": "detection.train.backbones",
    "NetworkConfig": "networks.interface",
    "PillarEncoder": "detection.train.backbones",
    "PointHead": "networks.interface",
    "SubmanifoldConv": "networks.sparse_conv",
    "VoxelEncoder": "detection.train.backbones",
    "gather": "networks.gathering",
    "gather_max": "networks.gathering",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_LAYER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"pointmill.{_MODULE_OF_LAYER[name]}"), name)
