"""From a model and inputs to results, without PyTorch."""

from pointmill.predict.tasks import PREDICTOR_REGISTRY

__all__ = ["PREDICTOR_REGISTRY"]
