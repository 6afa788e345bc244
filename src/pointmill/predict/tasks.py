"""The predictor of each task."""

from pointmill.registry import Registry

IMAGES, FORECASTS = "image_classification", "ts_forecasting"

PREDICTOR_REGISTRY = Registry(
    "task",
    "pointmill.predictors",
    {
        "segmentation": "pointmill.predict.segmentation:SegmentationPredictor",
        "detection": "pointmill.predict.detection.predictor:DetectionPredictor",
        IMAGES: "pointmill.predict.images.predictor:ImagePredictor",
        FORECASTS: "pointmill.predict.series.predictor:ForecastPredictor",
    },
)
