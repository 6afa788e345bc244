"""The spec of each task that has bundles."""

from pointmill.tasks.detection.spec import DetectionSpec
from pointmill.tasks.segmentation.spec import SegmentationSpec
from pointmill.tasks.spec import Spec

SPECS: dict[str, type[Spec]] = {kind.TASK: kind for kind in (SegmentationSpec, DetectionSpec)}
