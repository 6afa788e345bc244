"""Scoring a detector in PyTorch, with the code that `predict` runs."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.boxes import Boxes, edges
from pointmill.config.data import DatasetEntry
from pointmill.datasets.frames import frame_of
from pointmill.errors import PointmillError
from pointmill.networks.network import Net
from pointmill.pictures.birds_eye import birds_eye
from pointmill.pictures.colours import GREY, INK, distinct_colour
from pointmill.pipelines.lesson import single_threaded_operators
from pointmill.predict.detection.judging import Attempt, BoxEvaluation
from pointmill.predict.detection.targets import claim_result
from pointmill.progress import log, meter
from pointmill.tasks.detection.detecting import LEAST_SCORE, BoxFinder
from pointmill.tasks.detection.inputs import scan_of
from pointmill.tasks.detection.spec import DetectionSpec
from pointmill.threads import map_ahead
from pointmill.training.board import Board
from pointmill.training.team import Team

_DOTS_PER_EDGE = 20


def attempts_at(
    network: Net, samples: Iterable[dict[str, Any]], team: Team, board: Board, stage: str, step: int
) -> dict[int, Attempt]:
    """Each rank gives its own samples, and gets the attempts at all, by their `index`."""
    spec = network.spec
    finder = BoxFinder(network.spec, network.run)
    mine = {}
    with single_threaded_operators(), ThreadPoolExecutor(threads := team.ranks.threads) as pool:
        found = map_ahead(pool, lambda s: (s, finder(s["scan"], LEAST_SCORE)), samples, threads)
        for number, (sample, boxes) in enumerate(found):
            frame = sample["frame"]
            mine[sample["index"]] = Attempt.at(frame, boxes)
            if board.wants(stage, number):
                sure = boxes[boxes.scores >= spec.network.score_threshold]
                show(board, f"{stage}/{number}", sample["scan"], sure, frame.boxes, spec, step)
    return dict(sorted(item for own in team.gather(mine) for item in own.items()))


def score_datasets(
    network: Net,
    datasets: Sequence[tuple[DatasetEntry, Any]],
    team: Team,
    board: Board,
    out: Path | None,
    *,
    overwrite: bool,
) -> BoxEvaluation:
    """Several datasets are pooled if all of them have a camera, or none does."""
    places = [(dataset, index) for _, dataset in datasets for index in range(len(dataset))]
    mine = range(team.ranks.turn, len(places), team.ranks.size)

    def sample(index: int) -> dict[str, Any]:
        bar.advance(1)
        frame = frame_of(*places[index])
        return {"index": index, "frame": frame, "scan": scan_of(frame.cloud())}

    outputs = [claim_result(frame_of(*place), out, overwrite) for place in places] if out else []
    if out and len({output.path for output in outputs}) < len(outputs):
        raise PointmillError(
            f"{out}: frames of one name would share a result. Test each set alone."
        )
    network.to(team.device).eval()
    with meter("Testing", len(mine)) as bar:
        attempts = list(attempts_at(network, map(sample, mine), team, board, "test", 0).values())
    if out and team.leads:
        for attempt, output in zip(attempts, outputs, strict=True):
            attempt.save(output)
    evaluation = BoxEvaluation.of(attempts, network.spec.classes)
    for name, curve in evaluation.headlines.items():
        if curve.ap is not None:
            log.info("%s: 3D AP %.1f over %d objects", name, curve.ap, curve.objects)
            board.scalar(f"test/ap/{name}", curve.ap, 0)
    return evaluation


def show(
    board: Board,
    tag: str,
    scan: np.ndarray,
    found: Boxes,
    true: Boxes,
    spec: DetectionSpec,
    step: int,
) -> None:
    """From above, and as a cloud in which the edges of boxes are rows of points."""
    board.picture(tag, birds_eye(scan[:, :3], found, list(spec.classes), true), step)
    ends = edges(np.vstack([found.values, true.values]))
    dots = np.linspace(ends[:, :, 0], ends[:, :, 1], _DOTS_PER_EDGE, axis=2).reshape(-1, 3)
    inks = [distinct_colour([*spec.classes].index(n)) for n in found.names] + [INK] * len(true)
    counts = [len(scan)] + [ends.shape[1] * _DOTS_PER_EDGE] * len(inks)
    colours = np.repeat([GREY, *inks], counts, axis=0)
    board.cloud(f"{tag}/boxes", np.vstack([scan[:, :3], dots]), colours, step)
