"""Open3D-ML's pipeline for detection."""

from collections.abc import Mapping
from typing import Any

from pointmill.boxes import Box
from pointmill.config.detection import box_classes
from pointmill.datasets.kitti import KITTI
from pointmill.datasets.samples import as_cloud
from pointmill.pipelines.detection.testing import score_datasets
from pointmill.pipelines.task_pipeline import TaskPipeline
from pointmill.tasks.detection.detecting import BoxFinder
from pointmill.tasks.detection.inputs import scan_of

_CAR = (3.9, 1.6, 1.56, -1.0)


class ObjectDetection(TaskPipeline):
    _TASK, _OPEN3D_NAME = "detection", "ObjectDetection"

    def _score(self, *arguments: Any) -> Any:
        return score_datasets(*arguments, overwrite=bool(self.cfg.at("overwrite")))

    def run_inference(self, data: Mapping[str, Any]) -> list[Box]:
        """For `point` (N x 3, or N x 4 with intensity) and any `feat`; the best comes first."""
        given = {key: data[key] for key in data if key not in ("boxes", "names", "bounding_boxes")}
        scan = scan_of(as_cloud(given, "The data"))
        network = self._network().to(self.device).eval()
        return list(
            BoxFinder(network.spec, network.run)(scan, network.spec.network.score_threshold)
        )

    def _without_data(self) -> dict[str, Any]:
        names = self.cfg.at("classes") or self.model.get("classes") or ["Car"]
        classes = box_classes(names)
        data = {"classes": classes, "shapes": dict.fromkeys(classes, _CAR), "ignored": []}
        return {"task": self._TASK, "data": KITTI.defaults["data"] | data}
