"""Open3D-ML's pipeline for segmentation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pointmill.datasets.samples import as_cloud
from pointmill.formats.memory import MemoryReader
from pointmill.formats.source import Hints, Source
from pointmill.pipelines.segmentation.testing import labelling, score_datasets
from pointmill.pipelines.task_pipeline import TaskPipeline


class SemanticSegmentation(TaskPipeline):
    _TASK, _OPEN3D_NAME = "segmentation", "SemanticSegmentation"

    def run_inference(self, data: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """For `point` (N x 3) and any `feat`, `predict_scores` (N x classes) and its argmax."""
        unlabelled = {key: value for key, value in data.items() if key != "label"}
        source = Source(MemoryReader(as_cloud(unlabelled, "The data")), Hints())
        with labelling(self._network(), self.device, self._ranks.threads, keep=()) as labeller:
            labeller.check(source)
            scores = labeller.scores(source)
        return {"predict_labels": scores.argmax(axis=1), "predict_scores": scores}

    def _score(self, *arguments: Any) -> Any:
        strips, overwrite = self._settled is not None, bool(self.cfg.at("overwrite"))
        return score_datasets(*arguments, strips=strips, overwrite=overwrite)

    def _without_data(self) -> dict[str, Any]:
        count = self.model.get("num_classes", 19)  # as in Open3D-ML
        classes = {f"class_{n}": [n] for n in range(count)}
        return {"data": {"classes": classes, "density": 25, "voxel_size": 0.25}}
