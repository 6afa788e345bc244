"""Whole jobs that need PyTorch. The entry modules import it only once they know it is there."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pointmill import extras

if TYPE_CHECKING:
    from pointmill.pipelines.detection.pipeline import ObjectDetection
    from pointmill.pipelines.interface import BasePipeline
    from pointmill.pipelines.segmentation.pipeline import SemanticSegmentation

__all__ = ["BasePipeline", "ObjectDetection", "SemanticSegmentation"]

_HOMES = {
    "BasePipeline": "interface",
    "SemanticSegmentation": "segmentation.pipeline",
    "ObjectDetection": "detection.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    extras.require("train", "A pipeline")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
