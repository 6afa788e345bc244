"""How a training scan and its boxes are handed to a user's transforms."""

from collections.abc import Mapping, Sequence

import numpy as np

from pointmill.config.training import PlugIn
from pointmill.detection.scans import BRIGHTNESS, INTENSITY, LAG
from pointmill.detection.spec import DetectionSpec
from pointmill.detection.train.augment import LabelledScan
from pointmill.detection.train.figures import Rng
from pointmill.errors import PointmillError
from pointmill.networks import TRANSFORM_REGISTRY

_FIELDS = {"brightness": BRIGHTNESS, "time_lag": LAG, "intensity": INTENSITY}


class Transforms:
    """The transforms of a run, applied in order to a scene."""

    def __init__(self, listed: Sequence[PlugIn], spec: DetectionSpec) -> None:
        self._classes, self._width = len(spec.classes), 7 + 2 * bool(spec.network.velocity)
        if listed and spec.network.cameras:
            raise PointmillError("Transforms would move a scan against its images. Leave them out.")
        for own in listed:
            if own.name in TRANSFORM_REGISTRY and own.name not in TRANSFORM_REGISTRY.plug_ins():
                raise PointmillError(f"The transform {own.name} is for segmentation. Leave it out.")
        self._steps = [
            (own.name, TRANSFORM_REGISTRY.build(own.name, own.options, "scene", "rng"))
            for own in listed
        ]

    def __call__(self, given: LabelledScan, rng: Rng) -> LabelledScan:
        if not self._steps:
            return given
        scene = {"xyz": given.scan[:, :3], **{key: given.scan[:, n] for key, n in _FIELDS.items()}}
        scene |= {"boxes": given.values, "classes": given.classes}
        scene = {key: values.copy() for key, values in scene.items()}
        for name, step in self._steps:
            if fault := self._fault(scene := step(scene, rng)):
                raise PointmillError(f"The transform {name} {fault}.")
        scan = np.column_stack([scene[key] for key in ("xyz", *_FIELDS)]).astype(np.float32)
        return LabelledScan(
            scan, np.array(scene["boxes"], float), np.array(scene["classes"], np.int64)
        )

    def _fault(self, scene: object) -> str | None:
        keys = "xyz", *_FIELDS, "boxes", "classes"
        if not (isinstance(scene, Mapping) and scene.keys() >= {*keys}):
            return f"must return the scene, as a dict with {', '.join(keys)}"
        points, boxes = len(scene["xyz"]), len(scene["boxes"])
        shapes = (points, 3), *[(points,)] * len(_FIELDS), (boxes, self._width), (boxes,)
        for key, shape in zip(keys, shapes, strict=True):
            if np.shape(scene[key]) != shape:
                return f"gave {key} the shape {np.shape(scene[key])}, and it must be {shape}"
            if not np.isfinite(
                np.asarray(scene[key])[:, :7] if key == "boxes" else scene[key]
            ).all():
                return f"gave {key} a value that is not finite"
        if not np.isin(scene["classes"], np.arange(-1, self._classes)).all():
            return f"gave a class that is not from -1 to {self._classes - 1}"
        return None if (np.asarray(scene["boxes"])[:, 3:6] > 0).all() else "gave a box with no size"
