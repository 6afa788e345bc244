"""The `ObjectDetection` pipeline. It scores in PyTorch, with the code that `predict` runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pointmill.boxes import Box
from pointmill.compat.open3d.pipeline import TaskPipeline
from pointmill.config.data import DatasetEntry
from pointmill.datasets.samples import as_cloud
from pointmill.detection.config import box_classes
from pointmill.detection.datasets.frames import frame_of
from pointmill.detection.datasets.kitti import KITTI
from pointmill.detection.inference import BoxInference
from pointmill.detection.metrics import BoxEvaluation
from pointmill.detection.result import claim_result
from pointmill.detection.scans import scan_of
from pointmill.detection.train.module import predict_frames
from pointmill.errors import PointmillError
from pointmill.networks.network import TaskNetwork
from pointmill.progress import log, meter
from pointmill.training.distributed import DistributedContext
from pointmill.training.tensorboard import TensorBoardLogger


def score_datasets(
    network: TaskNetwork,
    datasets: Sequence[tuple[DatasetEntry, Any]],
    dist: DistributedContext,
    logger: TensorBoardLogger,
    out: Path | None,
    *,
    overwrite: bool,
) -> BoxEvaluation:
    """Score a detector on datasets, and save its boxes in any folder `out`.

    Several datasets are pooled if all of them have a camera, or none does.
    """
    places = [(dataset, index) for _, dataset in datasets for index in range(len(dataset))]
    shard = range(dist.ranks.shard, len(places), dist.ranks.size)

    def sample(index: int) -> dict[str, Any]:
        bar.advance(1)
        frame = frame_of(*places[index])
        return {"index": index, "frame": frame, "scan": scan_of(frame.cloud())}

    outputs = [claim_result(frame_of(*place), out, overwrite) for place in places] if out else []
    if out and len({output.path for output in outputs}) < len(outputs):
        raise PointmillError(
            f"{out}: frames of one name would share a result. Test each set alone."
        )
    network.to(dist.device).eval()
    with meter("Testing", len(shard)) as bar:
        predictions = list(
            predict_frames(network, map(sample, shard), dist, logger, "test", 0).values()
        )
    if out and dist.is_main:
        for prediction, output in zip(predictions, outputs, strict=True):
            prediction.save(output)
    evaluation = BoxEvaluation.of(predictions, network.spec.classes)
    for name, curve in evaluation.headlines.items():
        if curve.ap is not None:
            log.info("%s: 3D AP %.1f over %d objects", name, curve.ap, curve.objects)
            logger.scalar(f"test/ap/{name}", curve.ap, 0)
    return evaluation


_CAR = (3.9, 1.6, 1.56, -1.0)


class ObjectDetection(TaskPipeline):
    """Trains, tests and runs a detector, as Open3D-ML's pipeline of this name does."""

    _TASK, _OPEN3D_NAME = "detection", "ObjectDetection"

    def _score(self, *arguments: Any) -> Any:
        return score_datasets(*arguments, overwrite=bool(self.cfg.at("overwrite")))

    def run_inference(self, data: Mapping[str, Any]) -> list[Box]:
        """Detect boxes in `point` (N x 3, or N x 4 with intensity) and any `feat`, best first."""
        given = {key: data[key] for key in data if key not in ("boxes", "names", "bounding_boxes")}
        scan = scan_of(as_cloud(given, "The data"))
        network = self._network().to(self.device).eval()
        return list(
            BoxInference(network.spec, network.run)(scan, network.spec.network.score_threshold)
        )

    def _without_data(self) -> dict[str, Any]:
        names = self.cfg.at("classes") or self.model.get("classes") or ["Car"]
        classes = box_classes(names)
        data = {"classes": classes, "shapes": dict.fromkeys(classes, _CAR), "ignored": []}
        return {"task": self._TASK, "data": KITTI.defaults["data"] | data}
