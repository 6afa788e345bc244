"""Running a detector in PyTorch on validation frames, with the code that `predict` runs."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pointmill.boxes import Boxes, edges
from pointmill.detection.birds_eye import birds_eye
from pointmill.detection.evaluation import FramePredictions
from pointmill.detection.inference import LEAST_SCORE, BoxInference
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
    """Each rank gives its own samples, and gets the attempts at all, by their `index`."""
    spec = network.spec
    finder = BoxInference(network.spec, network.run)
    mine = {}
    with single_threaded_operators(), ThreadPoolExecutor(threads := dist.ranks.threads) as pool:
        found = map_ahead(pool, lambda s: (s, finder(s["scan"], LEAST_SCORE)), samples, threads)
        for number, (sample, boxes) in enumerate(found):
            frame = sample["frame"]
            mine[sample["index"]] = FramePredictions.at(frame, boxes)
            if logger.wants(stage, number):
                sure = boxes[boxes.scores >= spec.network.score_threshold]
                show(logger, f"{stage}/{number}", sample["scan"], sure, frame.boxes, spec, step)
    return dict(sorted(item for own in dist.all_gather(mine) for item in own.items()))


def show(
    logger: TensorBoardLogger,
    tag: str,
    scan: np.ndarray,
    found: Boxes,
    true: Boxes,
    spec: DetectionSpec,
    step: int,
) -> None:
    """From above, and as a cloud in which the edges of boxes are rows of points."""
    logger.picture(tag, birds_eye(scan[:, :3], found, list(spec.classes), true), step)
    ends = edges(np.vstack([found.values, true.values]))
    dots = np.linspace(ends[:, :, 0], ends[:, :, 1], _DOTS_PER_EDGE, axis=2).reshape(-1, 3)
    inks = [distinct_colour([*spec.classes].index(n)) for n in found.names] + [INK] * len(true)
    counts = [len(scan)] + [ends.shape[1] * _DOTS_PER_EDGE] * len(inks)
    colours = np.repeat([GREY, *inks], counts, axis=0)
    logger.cloud(f"{tag}/boxes", np.vstack([scan[:, :3], dots]), colours, step)
