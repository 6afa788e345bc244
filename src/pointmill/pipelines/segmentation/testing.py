"""Scoring a network in PyTorch on whole clouds, with the code that `predict` runs."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pointmill.cloud import NOISE_CODES, class_codes, finite_points
from pointmill.config.data import DatasetEntry
from pointmill.errors import PointmillError
from pointmill.formats.memory import MemoryReader
from pointmill.formats.source import Hints, Source
from pointmill.formats.table import result_name
from pointmill.loaders.supply import sample_of
from pointmill.metrics.confusion import Scores
from pointmill.networks.network import Net
from pointmill.pictures.colours import colours_of
from pointmill.pipelines.lesson import single_threaded_operators
from pointmill.predict.adjacency import Lender, find_places
from pointmill.predict.classifier import Labeller, Options
from pointmill.predict.job import FileReport, Job, run_job
from pointmill.predict.scoring import Evaluation
from pointmill.predict.targets import Claims
from pointmill.progress import log, meter
from pointmill.training.board import Board
from pointmill.training.team import Team


@contextmanager
def labelling(
    network: Net, device: torch.device, threads: int, keep: tuple[int, ...]
) -> Iterator[Labeller]:
    network.to(device).eval()
    labeller = Labeller(network.spec, network.run, Options(threads=threads, keep=keep))
    with single_threaded_operators(), labeller.pool:
        yield labeller


def score_datasets(
    network: Net,
    datasets: Sequence[tuple[DatasetEntry, Any]],
    team: Team,
    board: Board,
    out: Path | None,
) -> Evaluation:
    """Each cloud goes to one rank. A code that may be one of several classes is not scored."""
    classes, files, failed = network.spec.scheme, {}, {}
    total = np.zeros((256, 256), np.int64)
    for entry, dataset in datasets:
        members = classes.members(entry.classes)
        keep = tuple(code for code in NOISE_CODES if not members[code].any())
        with labelling(network, team.device, team.ranks.threads, keep) as labeller:
            mine = list(_reports(labeller, entry, dataset, team, out))
            for number in range(len(dataset)):
                if board.wants("test", number):
                    _show(labeller, sample_of(dataset, number, entry.hints).file, board, number)
        sure = np.flatnonzero(members.sum(axis=1) == 1)
        for report in sorted((r for own in team.gather(mine) for r in own), key=lambda r: r.input):
            if report.error:
                failed[report.input] = report.error
                log.error("%s", report.error)
            else:
                pairs = np.zeros_like(total)
                np.add.at(pairs, classes.written[members[sure].argmax(axis=1)], report.pairs[sure])
                files[report.input] = Scores.of(pairs, classes, classes)
                total += pairs
    if not files:
        raise PointmillError(next(iter(failed.values())))
    evaluation = Evaluation(**vars(Scores.of(total, classes, classes)), files=files, failed=failed)
    if evaluation.miou is not None:
        log.info("mIoU %.1f over %s points", evaluation.miou, f"{evaluation.points:,}")
        board.scalar("test/miou", evaluation.miou, 0)
    return evaluation


def _reports(
    labeller: Labeller, entry: DatasetEntry, dataset: Any, team: Team, out: Path | None
) -> Iterator[FileReport]:
    """Files lend each other context, as in `predict`. Clouds in memory are taken one by one."""

    def source(index: int) -> Source:
        return sample_of(dataset, index, entry.hints).file

    if (first := sample_of(dataset, 0, entry.hints)).start:
        log.warning(
            "%s has no split of its own, so the score includes any points that were trained on.",
            first.file.path.parent,
        )
    in_memory = isinstance(source(0).reader, MemoryReader)
    files = [] if in_memory else list(map(source, range(len(dataset))))
    places = find_places(files, labeller.spec)
    claims = Claims(file.path for file in files)
    mine = range(team.ranks.turn, len(dataset), team.ranks.size)
    with (
        closing(Lender(labeller, places, [files[i].path for i in mine if files])) as lender,
        meter("Testing", len(mine)) as bar,
    ):
        for index in mine:
            file = source(index) if in_memory else files[index]
            place = places.get(file.path) or find_places([file], labeller.spec)[file.path]
            target = out and out / (f"{index:06}.ply" if in_memory else result_name(file.path))
            if target:
                claims.claim(file.path, target)
            loans = lender.loans(None if in_memory else file.path, lambda _: None)
            yield run_job(labeller, Job(place, target), loans, lambda _: None)
            bar.advance(1)


def _show(labeller: Labeller, source: Source, board: Board, number: int) -> None:
    """The first chunk stands for a large cloud."""
    cloud = next(source.chunks(source.fields, 1))
    cloud = cloud[finite_points(cloud.xyz)]
    scores = labeller.scores(Source(MemoryReader(cloud), Hints()))
    classes = labeller.spec.scheme
    predicted = classes.written[scores.argmax(axis=1)]
    for kind, codes in (("truth", class_codes(cloud)), ("prediction", predicted)):
        board.cloud(f"test/{number}/{kind}", cloud.xyz, colours_of(codes, classes), 0)
