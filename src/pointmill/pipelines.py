"""Open3D-ML's pipelines, from `compat.open3d`. They need PyTorch, and load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pointmill import extras

if TYPE_CHECKING:
    from pointmill.compat.open3d.detection import ObjectDetection
    from pointmill.compat.open3d.pipeline import BasePipeline
    from pointmill.compat.open3d.segmentation import SemanticSegmentation

__all__ = ["BasePipeline", "ObjectDetection", "SemanticSegmentation"]

_HOMES = {
    "BasePipeline": "pipeline",
    "SemanticSegmentation": "segmentation",
    "ObjectDetection": "detection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    extras.require("train", "A pipeline")
    return getattr(import_module(f"pointmill.compat.open3d.{_HOMES[name]}"), name)
