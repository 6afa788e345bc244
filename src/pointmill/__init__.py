"""Train on labelled point clouds, then classify files of any size without PyTorch.

The names in `__all__` are the public API. They load on first use, which keeps this import cheap.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pointmill.api.compare import compare
    from pointmill.api.convert import convert
    from pointmill.api.deliver import deliver
    from pointmill.api.evaluate import evaluate
    from pointmill.api.export import export
    from pointmill.api.importing import import_model
    from pointmill.api.products import (
        buildings,
        change,
        contours,
        footprints,
        lines,
        metrics,
        qa,
        raster,
        trees,
        volume,
        water,
    )
    from pointmill.api.quantize import quantize
    from pointmill.api.serve import serve
    from pointmill.api.simulate import simulate
    from pointmill.api.track import track
    from pointmill.api.train import train
    from pointmill.api.view import view
    from pointmill.boxes import Box
    from pointmill.cloud import PointCloud
    from pointmill.detection.tracker import Tracker
    from pointmill.errors import PointmillError
    from pointmill.formats import read
    from pointmill.predict.predictor import Predictor

__version__ = "0.3.0"
__all__ = [
    "Box",
    "PointCloud",
    "PointmillError",
    "Predictor",
    "Tracker",
    "buildings",
    "change",
    "compare",
    "contours",
    "convert",
    "deliver",
    "evaluate",
    "export",
    "footprints",
    "import_model",
    "lines",
    "metrics",
    "qa",
    "quantize",
    "raster",
    "read",
    "serve",
    "simulate",
    "track",
    "train",
    "trees",
    "view",
    "volume",
    "water",
]

_MODULE_OF_NAME = {
    "Box": "boxes",
    "PointCloud": "cloud",
    "PointmillError": "errors",
    "Predictor": "predict.predictor",
    "Tracker": "detection.tracker",
    "compare": "api.compare",
    "convert": "api.convert",
    "deliver": "api.deliver",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "import_model": "api.importing",
    "quantize": "api.quantize",
    "read": "formats",
    "serve": "api.serve",
    "simulate": "api.simulate",
    "track": "api.track",
    "train": "api.train",
    "view": "api.view",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pointmill' has no attribute {name!r}")
    return getattr(import_module(f"pointmill.{_MODULE_OF_NAME.get(name, 'api.products')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
