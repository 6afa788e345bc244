"""The tiles and the crops that corrections are learnt from.

In place of a class code, each point has a mark, which says what the loss is to do with it.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from pointmill.cloud import PointCloud, class_codes, concatenate_clouds, finite_points
from pointmill.config.classes import Classes
from pointmill.config.data import PHASES, DatasetEntry
from pointmill.config.experiment import experiment_of
from pointmill.config.settings import Settings, validate
from pointmill.datasets.entries import DatasetConfig
from pointmill.datasets.samples import Part
from pointmill.errors import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.memory import MemoryReader
from pointmill.formats.source import ReadOptions, Source
from pointmill.loaders.context import Ranks
from pointmill.segmentation.config import SegmentationExperiment
from pointmill.segmentation.correcting import read_fixes
from pointmill.segmentation.datasets.simulated import Simulated
from pointmill.segmentation.inference import TiledInference
from pointmill.segmentation.options import Options
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.tiling import Patch, fields_to_read
from pointmill.segmentation.train.crops import CropSampler
from pointmill.segmentation.train.wrapper import Sample, SegmentationWrapper
from pointmill.spill import Spill
from pointmill.training.task import single_threaded_operators
from pointmill.training.weights import load_network

MOST_CLASSES = 100
# The first mark of each kind. The first two add a class's index, and the third a LAS code.
CORRECTED, STAND_IN, SIMULATED, UNSURE = 0, MOST_CLASSES, 2 * MOST_CLASSES, 255

_CONFIDENT = 0.9
_OTHER_POINTS = 300_000  # from the middle of each tile that has no corrections
_DENSE_SCENES, _SPARSE_SCENES, _SCENE_VOXELS = 16, 4, 96


class _Options(Settings):
    tiles: list[str]  # as the user gave them
    corrected: list[str]
    others: list[str]


class Corrected:
    """The tiles that have corrections. For training, also parts of others, and simulated scenes."""

    def __init__(self, cfg: Any, split: str) -> None:
        self.entry = DatasetConfig.of(cfg).entry
        options = validate(_Options, self.entry.options)
        experiment: SegmentationExperiment = experiment_of(
            {key: value for key, value in cfg.items() if key != "dataset"}
        )
        assert experiment.data.scheme is not None
        self._classes, training = experiment.data.scheme, split in PHASES
        self.fixes = read_fixes(Path(experiment.training.fixes or ""), self._classes)
        self.model = load_network(Path(experiment.training.init or ""))
        self._spec = spec = cast(SegmentationSpec, self.model.spec)
        self._corrected = [Path(name) for name in options.corrected]
        self._others = [Path(name) for name in options.others if training]
        self._scenes = _scenes_for(spec) if training else []
        self.paths = [*self._corrected, *self._others, self.fixes.path]
        self.names = [str(path) for path in self.paths[:-1]]
        weights = b"".join(own.numpy().tobytes() for own in self.model.state_dict().values())
        self._causes = (
            f"{hashlib.sha256(weights).hexdigest()} {spec!r} {self._classes} {_CONFIDENT}"
        )

    def __len__(self) -> int:
        return len(self.names) + len(self._scenes)

    def __getitem__(self, index: int) -> Part:
        if index >= len(self.names):
            return Part(_Marked(self._scenes[index - len(self.names)], "simulated", _as_simulated))
        file = open_cloud(self.paths[index], self.entry.hints)
        whole = index < len(self._corrected)
        causes = f"{self._causes} {self.fixes if whole else ''}"
        return Part(_Marked(file, causes, partial(self._answered, whole)))

    def _answered(self, whole: bool, file: Source, threads: int) -> Iterator[PointCloud]:
        """The chunks of a file, or of its middle, marked by the model and the corrections."""
        fields, marks = fields_to_read(self._spec), Spill(np.uint8)
        if not whole:
            file = _middle_of(file, fields, threads)
        options = Options(threads=threads, fixes=self.fixes if whole else None)
        inference = TiledInference(self._spec, self.model.run, options)
        with closing(marks):
            with (
                single_threaded_operators(),
                inference.pool,
                inference.classify(file, (), lambda _: None, scores=True) as classification,
            ):
                for prediction in classification.predictions:
                    assert prediction.scores is not None
                    indices = self._classes.index_of_code[prediction.codes]
                    sure = prediction.classified[prediction.scores.max(axis=1) > _CONFIDENT]
                    own = np.full(len(indices), UNSURE)
                    own[sure] = STAND_IN + indices[sure]
                    own[prediction.fixed] = CORRECTED + indices[prediction.fixed]
                    marks.append(own)
            start = 0
            for chunk in file.chunks(fields, threads):
                own = marks.read(start, len(chunk))
                seen = ~np.isin(class_codes(chunk), inference.kept.hidden) | (own < STAND_IN)
                yield PointCloud(chunk.xyz, {**chunk.fields, "classification": own})[seen]
                start += len(chunk)


class _Marked(Source):
    """A file whose `classification` has marks. They are worked out only if the cache lacks them."""

    def __init__(
        self, file: Source, causes: str, mark: Callable[[Source, int], Iterator[PointCloud]]
    ) -> None:
        super().__init__(file.reader, file.hints)
        self._file, self._causes, self._mark = file, causes, mark

    def identity(self) -> str:
        return f"{self._file.identity()} {self._causes}"

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        return self._mark(self._file, threads)


def _middle_of(file: Source, fields: list[str], threads: int) -> Source:
    """A square of the file with about `_OTHER_POINTS` at most, in memory and in metres."""
    if file.count <= _OTHER_POINTS:
        return file
    middle, kept = file.claimed_bounds[:, :2].mean(axis=0), list[PointCloud]()
    for chunk in file.chunks(fields, threads):
        cloud = concatenate_clouds([*kept, chunk[finite_points(chunk.xyz)]])
        distance = np.maximum(*np.abs(cloud.xyz[:, :2] - middle).T)
        kept = [cloud[np.sort(np.argsort(distance, kind="stable")[:_OTHER_POINTS])]]
    return Source(MemoryReader(kept[0], file.name), ReadOptions.of("m", up="z"))


def _scenes_for(spec: SegmentationSpec) -> list[Source]:
    """Simulated surveys of the densities that the model knows. Other sensors have none."""
    if spec.sensor != "aerial" or "required" in (spec.fields.color, spec.fields.viewpoint):
        return []
    scenes = []
    for count, coarser in ((_DENSE_SCENES, 1), (_SPARSE_SCENES * (spec.scales > 1), 3)):
        size = np.clip(_SCENE_VOXELS * spec.voxel_size * coarser, 20, 1000)
        density = np.clip(np.array([0.15, 1.2]) * spec.density / coarser**3, 0.001, 1000)
        options = {"scenes": max(count, 1), "size": float(size), "density": density.tolist()}
        dataset = Simulated(DatasetConfig(DatasetEntry(options=options), None, False), "train")
        scenes += [dataset[index].file for index in range(count)]
    return scenes


def _as_simulated(file: Source, threads: int) -> Iterator[PointCloud]:
    for chunk in file.chunks(file.fields, threads):
        yield replace(
            chunk, fields={**chunk.fields, "classification": class_codes(chunk) + SIMULATED}
        )


class CorrectionWrapper(SegmentationWrapper):
    """Cuts crops around corrections, around confident answers and from simulated scenes, alike.

    A sample also has the `marks` of its points.
    """

    _has_marks = True

    def _members(self, classes: Classes, entry: DatasetEntry) -> np.ndarray:
        corrected, stand_ins = (np.eye(256, len(classes), -k, bool) for k in (CORRECTED, STAND_IN))
        return np.asarray(corrected | stand_ins)

    def _start_training(self, deadline: float, ranks: Ranks) -> None:
        self._prefetcher.prepare_until(lambda: False, ranks)
        self._scored, self._buildings = self._settings.scored_points, np.zeros(256, bool)
        kinds = zip((CORRECTED, STAND_IN, SIMULATED), (STAND_IN, SIMULATED, UNSURE), strict=True)
        samplers = [
            CropSampler(self._prefetcher.ready, np.eye(256, dtype=bool)[:, a:b], self._settings)
            for a, b in kinds
        ]
        if not samplers[0].class_points().any():
            raise PointmillError(
                f"{self._settings.fixes}: the model gives no point in these polygons their "
                "from_class, so there is nothing to learn. Start from the model that made the "
                "errors, or leave from_class empty."
            )
        self._samplers = [own for own in samplers if own.class_points().any()]

    def _start_scoring(self, split: str, deadline: float, ranks: Ranks) -> None:
        super()._start_scoring(split, math.inf, ranks)

    def _draw(self, rng: np.random.Generator) -> tuple[Patch, SegmentationSpec]:
        return self._samplers[rng.integers(len(self._samplers))].draw(rng)

    def _sample(self, patch: Patch, poses: np.ndarray, spec: SegmentationSpec) -> Sample:
        return super()._sample(patch, poses, spec) | {"marks": patch.codes[: patch.core]}

    def collate_fn(self, samples: Sequence[Sample]) -> Sample:
        batch = super().collate_fn(samples)
        marks = np.concatenate([sample["marks"] for sample in samples])
        return batch | {"marks": torch.from_numpy(np.resize(marks, len(batch["targets"])))}

    @property
    def class_counts(self) -> np.ndarray:
        """One more than there are, since a class that the tiles lack is no fault here."""
        return super().class_counts + 1
