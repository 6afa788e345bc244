"""A segmentation bundle on its engine, ready for tiled inference."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.cloud import PointCloud, finite_points
from pointmill.collection.executor import Executor
from pointmill.errors import PointmillError
from pointmill.formats.memory import MemoryReader
from pointmill.formats.source import ReadOptions, Source
from pointmill.progress import collecting_warnings
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.bundle import BUILT_IN
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.engines.table import installed_engines
from pointmill.runtime.runner import Runner
from pointmill.runtime.tensors import Arrays, size_of
from pointmill.segmentation.classification import run_and_write
from pointmill.segmentation.features import check_graph, network_inputs
from pointmill.segmentation.inference import TiledInference
from pointmill.segmentation.options import Options
from pointmill.segmentation.spec import SegmentationSpec, spec_for
from pointmill.segmentation.tiling import fields_to_read, lone_patch
from pointmill.threads import thread_count

_SAMPLE_POINTS = (12_000, 20_000, 32_000)  # few, since all engines hold their memory at once
_AS_SIMULATED = ReadOptions.of("m", up="z")
_SHARED = "Workers need this release of pointmill, and the model and files at the same paths."

_loading = threading.Lock()


class Classifier(TiledInference):
    """Tiled inference with a bundle, on the engine and device that the options name."""

    def __init__(self, artifact: Artifact, options: Options) -> None:
        self.bundle = artifact.require_bundle()
        check_graph(self.bundle, spec := SegmentationSpec.of(self.bundle))
        setup = Setup(Device.parse(options.device), 1, callers=thread_count(options.threads))
        self.model = Runner(artifact, options.engine, setup)
        self._worker_threads = 1
        super().__init__(spec, self.model.run, options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker loads the model itself, once, on the engine that was chosen here."""
        home = self.model.artifact.home
        model = Path(home.name) if home.parent == BUILT_IN else home.absolute()
        options = replace(self.options, engine=self.model.engine, threads=self._worker_threads)
        return _OnWorker, (model, options, self.bundle.digest)

    def without_format(self) -> "Classifier":
        """The same classifier, for results whose names alone give their format."""
        own = object.__new__(Classifier)
        vars(own).update(vars(self), options=replace(self.options, format=None))
        return own

    def prepare_for(self, sources: Sequence[Source], executor: Executor) -> None:
        """Choose an engine for these clouds that all the executor's workers have."""
        workers, self._worker_threads = 1, executor.threads_for(len(sources))
        if executor.is_cluster:
            self._worker_threads = self.options.threads or 1
            if self.model.undecided:
                replies = executor.client.run(installed_engines, on_error="return").values()
                theirs = [reply if isinstance(reply, set) else set() for reply in replies]
                self.model.restrict_to(set.intersection(*theirs or [set()]))
                workers = max(len(theirs), 1)
        elif executor.scheduler:
            workers = min(executor.threads, len(sources))
        self.expect(sources, workers)

    def expect(self, sources: Sequence[Source], workers: int = 1) -> None:
        """Announce these clouds, so that `auto` can choose an engine for one worker's share."""
        if not self.model.undecided or not sources:
            return
        probe, largest = self.bundle.probe()[0], max(sources, key=lambda source: source.count)
        points = sum(source.count for source in sources) / workers

        def real_tiles() -> list[Arrays]:
            with suppress(PointmillError):  # reported when that file's own turn comes
                return self.sample_tiles(largest)
            return []

        self.model.expect(points * size_of(probe) / len(probe["points"]), None, real_tiles)

    def warm_up(self) -> None:
        """Settle the engine for a long job, and run every kernel, on a simulated cloud."""
        source = Source(MemoryReader(simulated_cloud(self.spec)), _AS_SIMULATED)
        with collecting_warnings(this_thread_only=True, silent=True):
            self.model.warm_up(self.sample_tiles(source))
            run_and_write(source, self.classify(source, (), lambda _: None), None)

    def sample_tiles(self, source: Source) -> list[Arrays]:
        """The network's inputs for a few tiles of unlike sizes, from a cloud's first chunk."""
        self.check(source)
        chunk = next(source.chunks(fields_to_read(self.spec), self.threads))
        if not len(chunk := chunk[finite_points(chunk.xyz)]):
            raise PointmillError(f"{source.name}: it has no points to classify. Give another file.")
        spec = spec_for(source, self.spec, self.threads)
        samples: list[Arrays] = []
        size = self.tile_size_for(source, spec)
        for number, points in enumerate(_SAMPLE_POINTS, 1):
            centre = chunk.xyz[len(chunk) * number // (len(_SAMPLE_POINTS) + 1)]
            distance = np.maximum(*np.abs(chunk.xyz[:, :2] - centre[:2]).T)
            near = np.sort(np.argsort(distance)[:points])
            window = chunk[near[distance[near] < 0.49 * size]]
            fields = {name: values for name, values in window.fields.items() if name != "withheld"}
            moved = PointCloud(window.xyz - centre + size / 2, fields)
            samples.append(network_inputs(lone_patch(moved, spec, size), spec))
        return samples


@dataclass(frozen=True)
class _OnWorker:
    """Stands for a classifier, which is loaded within a task so that a failure is that task's."""

    model: Path
    options: Options
    digest: str

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        with _loading:
            return getattr(_load(self.model, self.options, self.digest), name)


@lru_cache(maxsize=2)
def _load(model: Path, options: Options, digest: str) -> Classifier:
    try:
        classifier = Classifier(Artifact.open(model), options)
    except PointmillError as error:
        raise PointmillError(
            f"A worker cannot load the model. {_SHARED} It said: {error}"
        ) from None
    if classifier.bundle.digest != digest:
        raise PointmillError(f"{model}: a worker sees another model here. {_SHARED}")
    return classifier


def simulated_cloud(spec: SegmentationSpec) -> PointCloud:
    """Houses and trees on a slope, with every field, and about two points in a column of voxels.

    The simulator for training is not used, because it is slow to load.
    """
    rng, count = np.random.default_rng(0), 25_000
    xy = rng.uniform(0, 70, (count, 2))
    is_roof = (np.abs(xy % 35 - 10) < 6).all(axis=1)
    is_leaf = (np.hypot(*(xy % 35 - 26).T) < 7) & (rng.random(count) < 0.7)
    z = 0.03 * xy[:, 0] + 5 * is_roof + rng.uniform(3, 12, count) * is_leaf
    shades = rng.integers(0, 2**16, count, np.uint16)
    fields: dict[str, np.ndarray] = dict.fromkeys(("intensity", "red", "green", "blue"), shades)
    fields["return_number"] = np.ones(count, np.uint8)
    fields["number_of_returns"] = 1 + is_leaf.astype(np.uint8)
    return PointCloud(np.column_stack([xy, z]) * (spec.voxel_size / 0.625), fields)
