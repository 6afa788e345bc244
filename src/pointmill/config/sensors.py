"""Defaults for each `data.sensor`, where they differ from those of the typed settings."""

from typing import Any

SENSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "aerial": {},
    # A scan is in its sensor's frame, so height and range mean something and must stay true.
    "spinning": {
        "data": {
            "density": 25.0,
            "voxel_size": 0.2,
            "fields": {"returns": "unused", "viewpoint": "required"},
        },
        "dataloader": {"batchsize": 4},
        "training": {
            "crop_cells": 6,
            "class_balance": 0.8,
            "consistency": 0,
            "augmentation": {
                "thinning": 0.3,
                "scale": 0.1,
                "tilt": 0.05,
                "brightness": 0.2,
                "field_dropout": 0.1,
                "low_buildings": 0,
                "rough_buildings": 0,
                "building_brightness": 0,
            },
        },
    },
}
SENSOR_PRESETS = {("spinning", "DeLA"): "deep"}  # fine voxels need another level to see a bus whole
