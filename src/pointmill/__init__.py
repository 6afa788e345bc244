"""Train on labelled point clouds, then classify files of any size without PyTorch.

The names in `__all__` are the public API. They load on first use, which keeps this import cheap.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pointmill.boxes import Box
    from pointmill.cloud import PointCloud
    from pointmill.errors import PointmillError
    from pointmill.formats import read
    from pointmill.pipelines.export import export
    from pointmill.pipelines.quantize import quantize
    from pointmill.pipelines.train import train
    from pointmill.predict.evaluation import evaluate
    from pointmill.predict.predictor import Predictor

__version__ = "0.2.0"
__all__ = [
    "Box",
    "PointCloud",
    "PointmillError",
    "Predictor",
    "evaluate",
    "export",
    "quantize",
    "read",
    "train",
]

_HOMES = {
    "Box": "boxes",
    "PointCloud": "cloud",
    "PointmillError": "errors",
    "Predictor": "predict.predictor",
    "evaluate": "predict.evaluation",
    "export": "pipelines.export",
    "quantize": "pipelines.quantize",
    "read": "formats",
    "train": "pipelines.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pointmill' has no attribute {name!r}")
    return getattr(import_module(f"pointmill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
