"""From a model and inputs to results, without PyTorch, and the predictor of each task."""

from pointmill.registry import Registry

__all__ = ["PREDICTOR_REGISTRY"]

IMAGES, FORECASTS = "image_classification", "ts_forecasting"

PREDICTOR_REGISTRY = Registry(
    "task",
    "pointmill.predictors",
    {
        "segmentation": "pointmill.segmentation.predictor:SegmentationPredictor",
        "detection": "pointmill.detection.predictor:DetectionPredictor",
        IMAGES: "pointmill.compat.paddlex.images:ImagePredictor",
        FORECASTS: "pointmill.compat.paddlex.series.predictor:ForecastPredictor",
    },
)
