"""The record of the detection task."""

from typing import TYPE_CHECKING

from pointmill.detection.config import DetectionExperiment
from pointmill.detection.evaluate import evaluate_boxes
from pointmill.detection.inspection import describe_frames
from pointmill.detection.spec import DetectionSpec
from pointmill.formats.boxes.folder import has_boxes
from pointmill.formats.boxes.kitti import labelled_folder
from pointmill.formats.boxes.nuscenes import tables_in
from pointmill.tasks import Task

if TYPE_CHECKING:
    from pointmill.training.task import TaskTraining


def _load_training() -> "TaskTraining":
    from pointmill.detection.train.task import TRAINING

    return TRAINING


TASK = Task(
    experiment=DetectionExperiment,
    spec=DetectionSpec,
    layouts={"KITTI": labelled_folder, "NuScenes": tables_in, "BoxFolder": has_boxes},
    evaluate=evaluate_boxes,
    describe_dataset=describe_frames,
    load_training=_load_training,
)
