"""Running a detector in PyTorch on validation frames, with the code that `predict` runs."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pointmill.boxes import Boxes, edges
from pointmill.detection.birds_eye import birds_eye
from pointmill.detection.inference import LEAST_SCORE, BoxInference
from pointmill.detection.metrics import FramePredictions
from pointmill.detection.spec import DetectionSpec
from pointmill.networks.network import TaskNetwork
from pointmill.threads import map_ahead
from pointmill.training.distributed import DistributedContext
from pointmill.training.module import single_threaded_operators
from pointmill.training.tensorboard import TensorBoardLogger
from pointmill.visualization.colours import GREY, INK, distinct_colour

_DOTS_PER_EDGE = 20


def predict_frames(
    network: TaskNetwork,
    samples: Iterable[dict[str, Any]],
    dist: DistributedContext,
    logger: TensorBoardLogger,
    stage: str,
    step: int,
) -> dict[int, FramePredictions]:
    """Detect boxes in this rank's samples. Returns the predictions of all ranks, by `index`."""
    spec = network.spec
    inference = BoxInference(network.spec, network.run)
    local = {}
    with single_threaded_operators(), ThreadPoolExecutor(threads := dist.ranks.threads) as pool:
        predicted = map_ahead(
            pool, lambda s: (s, inference(s["scan"], LEAST_SCORE)), samples, threads
        )
        for number, (sample, boxes) in enumerate(predicted):
            frame = sample["frame"]
            local[sample["index"]] = FramePredictions.at(frame, boxes)
            if logger.wants(stage, number):
                confident = boxes[boxes.scores >= spec.network.score_threshold]
                log_frame(
                    logger, f"{stage}/{number}", sample["scan"], confident, frame.boxes, spec, step
                )
    return dict(sorted(item for own in dist.all_gather(local) for item in own.items()))


def log_frame(
    logger: TensorBoardLogger,
    tag: str,
    scan: np.ndarray,
    predicted: Boxes,
    true: Boxes,
    spec: DetectionSpec,
    step: int,
) -> None:
    """Log a frame from above, and as a cloud in which the edges of boxes are rows of points."""
    logger.picture(tag, birds_eye(scan[:, :3], predicted, list(spec.classes), true), step)
    ends = edges(np.vstack([predicted.values, true.values]))
    dots = np.linspace(ends[:, :, 0], ends[:, :, 1], _DOTS_PER_EDGE, axis=2).reshape(-1, 3)
    inks = [distinct_colour([*spec.classes].index(n)) for n in predicted.names] + [INK] * len(true)
    counts = [len(scan)] + [ends.shape[1] * _DOTS_PER_EDGE] * len(inks)
    colours = np.repeat([GREY, *inks], counts, axis=0)
    logger.cloud(f"{tag}/boxes", np.vstack([scan[:, :3], dots]), colours, step)
