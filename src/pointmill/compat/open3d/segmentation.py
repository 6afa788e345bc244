"""The `SemanticSegmentation` pipeline. It scores in PyTorch, with the code that `predict` runs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pointmill.cloud import class_codes, finite_points
from pointmill.collection.executor import Worker
from pointmill.collection.targets import OutputGuard
from pointmill.compat.open3d.pipeline import TaskPipeline
from pointmill.config.data import DatasetEntry
from pointmill.datasets.samples import Strips, as_cloud, within
from pointmill.errors import PointmillError
from pointmill.formats.memory import MemoryReader
from pointmill.formats.source import ReadOptions, Source
from pointmill.formats.table import result_name
from pointmill.networks.network import TaskNetwork
from pointmill.outputs import Output
from pointmill.progress import log, meter
from pointmill.segmentation.batch.job import FileReport
from pointmill.segmentation.batch.jobs import Jobs
from pointmill.segmentation.classification import Classification
from pointmill.segmentation.inference import TiledInference
from pointmill.segmentation.keeping import Keep
from pointmill.segmentation.metrics import Evaluation, Scores
from pointmill.segmentation.options import Options
from pointmill.segmentation.postprocessing import ChunkPrediction
from pointmill.segmentation.train.cache import prepare, sample_of
from pointmill.training.distributed import DistributedContext
from pointmill.training.task import single_threaded_operators
from pointmill.training.tensorboard import TensorBoardLogger
from pointmill.visualization.colours import colours_of


class StripInference(TiledInference):
    """Classifies whole clouds, but lets only the points in `strips` count in the score."""

    strips: Strips | None = None

    @contextmanager
    def classify(self, source: Source, *args: Any, **options: Any) -> Iterator[Classification]:
        def narrowed(
            answers: Iterator[ChunkPrediction], strips: Strips
        ) -> Iterator[ChunkPrediction]:
            for prediction, chunk in zip(answers, source.chunks((), 1), strict=True):
                inside = within(strips, chunk.xyz[prediction.classified, 0])
                yield replace(prediction, classified=prediction.classified[inside])

        with super().classify(source, *args, **options) as whole:
            yield (
                whole
                if self.strips is None
                else replace(whole, predictions=narrowed(whole.predictions, self.strips))
            )


@contextmanager
def _inference_for(
    network: TaskNetwork, device: torch.device, threads: int, keep: tuple[int, ...]
) -> Iterator[StripInference]:
    network.to(device).eval()
    inference = StripInference(
        network.spec, network.run, Options(threads=threads, keep=Keep(keep, usual=False))
    )
    with single_threaded_operators(), inference.pool:
        yield inference


def score_datasets(
    network: TaskNetwork,
    datasets: Sequence[tuple[DatasetEntry, Any]],
    dist: DistributedContext,
    logger: TensorBoardLogger,
    out: Path | None,
    *,
    strips: bool,
    overwrite: bool,
) -> Evaluation:
    """Score a network on whole clouds, and save them classified in any folder `out`.

    Each cloud goes to one rank. A code that may be one of several classes is not scored.

    With `strips`, the network was trained on the rest of any file that is split.
    """
    classes, files, failed = network.spec.scheme, {}, {}
    total = np.zeros((256, 256), np.int64)
    for entry, dataset in datasets:
        members = classes.members(entry.classes)
        keep = entry.unwanted_noise(classes)
        with _inference_for(network, dist.device, dist.ranks.threads, keep) as inference:
            mine = list(_reports(inference, entry, dataset, dist, out, strips, overwrite))
            for number in range(len(dataset)):
                if logger.wants("test", number):
                    _show(inference, sample_of(dataset, number, entry.hints).file, logger, number)
        sure = np.flatnonzero(members.sum(axis=1) == 1)
        for report in sorted(
            (r for own in dist.all_gather(mine) for r in own), key=lambda r: r.input
        ):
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
        logger.scalar("test/miou", evaluation.miou, 0)
    return evaluation


def _reports(
    inference: StripInference,
    entry: DatasetEntry,
    dataset: Any,
    dist: DistributedContext,
    out: Path | None,
    strips: bool,
    overwrite: bool,
) -> Iterator[FileReport]:
    """Classify this rank's clouds, and yield a report for each.

    Neighbouring files are read with a buffer, as in `predict`. Clouds in memory are taken one by
    one.
    """
    in_memory = isinstance(sample_of(dataset, 0, entry.hints).file.reader, MemoryReader)
    parts = [] if in_memory else [sample_of(dataset, i, entry.hints) for i in range(len(dataset))]
    files = [part.file for part in parts]
    targets = out and _targets(files, len(dataset), out, overwrite)
    mine = range(dist.ranks.shard, len(dataset), dist.ranks.size)
    with (
        closing(Jobs(inference, files)) as jobs,
        meter("Testing", len(mine)) as bar,
    ):
        for index in mine:
            part = sample_of(dataset, index, entry.hints) if in_memory else parts[index]
            file, inference.strips = part.file, None
            if strips and (part.start or part.strips):
                skip, threads = entry.unwanted_noise(inference.spec.scheme), inference.threads
                prepared = prepare(
                    part, inference.spec, skip, inference.pool, threads, lambda _: None
                )
                inference.strips = prepared.strips
            job = (Jobs(inference, [file]) if in_memory else jobs).job(file.path)
            try:
                yield replace(job, target=targets[index] if targets else None)(Worker())
            except PointmillError as error:
                yield FileReport.failure(file.path, error)
            bar.advance(1)
    inference.strips = None


def _targets(files: Sequence[Source], count: int, out: Path, overwrite: bool) -> list[Output]:
    """Claim the outputs before any work. With no `files`, clouds in memory are numbered."""
    if not files:
        return [Output.claim(out / f"{n:06}.ply", overwrite=overwrite) for n in range(count)]
    claims, targets = OutputGuard(file.path for file in files), []
    for file in files:
        claims.claim(file.path, path := out / result_name(file.path))
        targets.append(Output.claim(path, overwrite=overwrite, source=file.path, folder=out))
    return targets


def _show(
    inference: TiledInference, source: Source, logger: TensorBoardLogger, number: int
) -> None:
    """Log a cloud's true and predicted classes. The first chunk stands for a large cloud."""
    cloud = next(source.chunks(source.fields, 1))
    cloud = cloud[finite_points(cloud.xyz)]
    scores = inference.scores(Source(MemoryReader(cloud), ReadOptions()))
    classes = inference.spec.scheme
    predicted = classes.written[scores.argmax(axis=1)]
    for kind, codes in (("truth", class_codes(cloud)), ("prediction", predicted)):
        logger.cloud(f"test/{number}/{kind}", cloud.xyz, colours_of(codes, classes), 0)


class SemanticSegmentation(TaskPipeline):
    """Trains, tests and runs a segmentation network, as Open3D-ML's pipeline of this name does."""

    _TASK, _OPEN3D_NAME = "segmentation", "SemanticSegmentation"

    def run_inference(self, data: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Classify `point` (N x 3) with any `feat`.

        The result has `predict_scores` (N x classes) and their argmax, `predict_labels`.
        """
        unlabelled = {key: value for key, value in data.items() if key != "label"}
        source = Source(MemoryReader(as_cloud(unlabelled, "The data")), ReadOptions())
        with _inference_for(
            self._network(), self.device, self._ranks.threads, keep=()
        ) as inference:
            inference.check(source)
            scores = inference.scores(source)
        return {"predict_labels": scores.argmax(axis=1), "predict_scores": scores}

    def _score(self, *arguments: Any) -> Any:
        strips, overwrite = self._trained_with is not None, bool(self.cfg.at("overwrite"))
        return score_datasets(*arguments, strips=strips, overwrite=overwrite)

    def _without_data(self) -> dict[str, Any]:
        count = self.model.get("num_classes", 19)  # as in Open3D-ML
        classes = {f"class_{n}": [n] for n in range(count)}
        return {"data": {"classes": classes, "density": 25, "voxel_size": 0.25}}
