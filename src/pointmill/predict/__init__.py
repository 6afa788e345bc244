"""From a model and inputs to results, without PyTorch."""

from pointmill.predict.registry import PREDICTOR_REGISTRY

__all__ = ["PREDICTOR_REGISTRY"]
