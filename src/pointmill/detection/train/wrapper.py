"""The wrapper that turns scans with boxes into the inputs and targets of a detector."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pointmill.config.data import PHASES
from pointmill.detection.box_coder import IGNORED
from pointmill.detection.config import class_numbers
from pointmill.detection.datasets.frames import frame_of
from pointmill.detection.features import concatenate, network_inputs
from pointmill.detection.inference import coder_of
from pointmill.detection.lifting import Picture, pictures_of
from pointmill.detection.scans import scan_of
from pointmill.detection.spec import DetectionSpec
from pointmill.detection.train.augment import (
    LabelledScan,
    ObjectDatabase,
    lose_sweeps,
    vary_objects,
    vary_scene,
)
from pointmill.detection.train.figures import Rng
from pointmill.detection.train.plan import plan_detection
from pointmill.detection.train.proposals import jittered_proposals
from pointmill.detection.train.transforms import Transforms
from pointmill.formats.cameras import View
from pointmill.geometry.pillars import Grid
from pointmill.loaders.building import wrapper_config
from pointmill.loaders.sampling import SeededIndex, seeded_order
from pointmill.progress import log, meter

Sample = dict[str, Any]

_DATABASE_FRAMES, _VALIDATION_FRAMES, _BYTES_KEPT = 4000, 300, 2**29
_LOST_CAMERAS = 0.05


class DetectionWrapper:
    """Turns a dataset of scans with boxes into samples for a detector.

    A training sample has a changed `scene` with its `inputs` and `targets`.

    Any other has its `index`, a `frame` and its `scan` as they are, and a batch of those is a
    list.
    """

    seeds_itself, plan = True, staticmethod(plan_detection)

    def __init__(self, cfg: Any, dataset: Any, split: str = "train") -> None:
        config = wrapper_config(cfg, plan_detection)
        experiment = config.experiment
        self.dataset, self.spec = dataset, DetectionSpec.for_experiment(experiment)
        self._settings, self._training = experiment.training, split in PHASES
        self._coding = coder_of(self.spec, self._settings.matching)
        self._transforms = Transforms(self._settings.transforms, self.spec)
        self._kept: dict[int, LabelledScan] = {}
        self.class_counts = np.zeros(len(self.spec.classes), int)
        if not self._training:
            step = math.ceil(len(dataset) / _VALIDATION_FRAMES) if split == "val" else 1
            self._indices = range(0, len(dataset), step)
            for index in self._indices:
                self._count(class_numbers(frame_of(dataset, index).boxes.names, self.spec.classes))
            return
        self._indices = range(math.ceil(len(dataset) * config.entry.weight))
        scenes = self._first_pass(config.context.deadline)
        if self.spec.network.cameras:  # nothing is pasted, but the pass also counts the classes
            deque(scenes, maxlen=0)
            return
        self._database = ObjectDatabase(scenes, self.spec, self._settings.augmentation)
        if self._settings.augmentation.paste:
            simulated = self._database.simulated
            log.info(
                "%s objects from the training frames%s are ready to paste.",
                f"{len(self._database) - simulated:,}",
                f", and {simulated:,} simulated ones," * bool(simulated),
            )

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Sample:
        number, seed = self._indices[index], self._settings.seed
        if not self._training:
            frame = frame_of(self.dataset, number)
            return {"index": number, "frame": frame.without_cloud(), "scan": scan_of(frame.cloud())}
        rng = np.random.default_rng(
            [seed, index.seed if isinstance(index, SeededIndex) else number]
        )
        if len(self) != len(self.dataset):
            number = int(rng.integers(len(self.dataset)))
        scene, grid = self._varied(number, rng)
        inputs = network_inputs(scene.scan, grid, self.spec, scene.pictures)
        cells = grid.coarser(self.spec.network.output_stride)
        targets = dict(vars(self._coding.encode(scene.values, scene.classes, cells)))
        sample: Sample = {"scene": scene, "grid": grid, "inputs": inputs, "targets": targets}
        if self.spec.network.refinements:
            sample["proposals"] = jittered_proposals(scene, self.spec, rng)
        return sample

    def collate_fn(self, samples: Sequence[Sample]) -> Any:
        if not self._training:
            return list(samples)
        each = [dict(sample["targets"]) for sample in samples]
        for number, own in enumerate(each):
            own["rows"] = own["rows"] + number * len(own["scores"]) * self._coding.boxes
        targets = {name: np.concatenate([own[name] for own in each]) for name in each[0]}
        inputs = concatenate([sample["inputs"] for sample in samples])
        return {
            "inputs": {name: torch.from_numpy(array) for name, array in inputs.items()},
            "targets": {
                name: torch.from_numpy(array.astype("f") if array.dtype == float else array)
                for name, array in targets.items()
            },
            "scenes": [sample["scene"] for sample in samples],
            "boxes": [torch.from_numpy(own["scene"].values[:, :7].astype("f")) for own in samples],
            "classes": [torch.from_numpy(own["scene"].classes) for own in samples],
            "grids": [sample["grid"] for sample in samples],
            "proposals": [sample["proposals"] for sample in samples if "proposals" in sample],
        }

    def _varied(self, index: int, rng: Rng) -> tuple[LabelledScan, Grid]:
        changes, side, spec = self._settings.augmentation, self._settings.crop, self.spec
        spot = _spot_in(whole := self._scene(index), side, rng)
        scene = whole.around(spot, 0.62 * side) if side else whole
        if cameras := spec.network.cameras:  # objects stay where the images have them
            views = frame_of(self.dataset, index).views
            views = _facing(views, scene, self._settings.cameras if side else 0, rng)
            pictures = pictures_of(views, whole.scan, cameras) or [Picture.blank(cameras)]
            scene = replace(scene, pictures=pictures)
        else:
            scene = vary_objects(self._database.paste(scene, rng), changes, rng)
        scene = lose_sweeps(scene, changes, rng) if spec.has_sweeps else scene
        scene, spot = vary_scene(scene, spot, changes, rng)
        scene, grid = self._transforms(scene, rng), _crop(spec, spot, side)
        is_seen = spec.within_range(scene.scan, () if spec.network.conventions else (2,))
        scan = scene.scan[is_seen & (grid.cells_of(scene.scan) >= 0)]
        return replace(scene, scan=scan).without_unseen(), grid

    def _scene(self, index: int) -> LabelledScan:
        if index in self._kept:
            return self._kept[index]
        frame = frame_of(self.dataset, index)
        scan = scan_of(frame.cloud())
        classes = class_numbers(frame.boxes.names, self.spec.classes)
        columns = frame.boxes.values, *[frame.boxes.velocities] * bool(self.spec.network.velocity)
        return LabelledScan(scan[self.spec.within_range(scan, (0, 1))], np.hstack(columns), classes)

    def _first_pass(self, deadline: float) -> Iterator[LabelledScan]:
        """Yield as many frames as there is time for, and keep some in memory."""
        order, room = (
            seeded_order(self.dataset, self._settings.seed)[:_DATABASE_FRAMES],
            _BYTES_KEPT,
        )
        with meter("Preparing", len(order)) as bar:
            for index in order:
                yield (scene := self._scene(index))
                self._count(scene.classes)
                if (room := room - scene.scan.nbytes) > 0:
                    self._kept[index] = scene
                bar.advance(1)
                if time.monotonic() > deadline and self.class_counts.all():
                    return

    def _count(self, classes: np.ndarray) -> None:
        self.class_counts += np.bincount(classes + 1, minlength=len(self.class_counts) + 1)[1:]


def _crop(spec: DetectionSpec, middle: np.ndarray, side: float) -> Grid:
    """Another tool's detector knows where it is, so its crop is a part of the whole grid."""
    whole, corner = spec.whole_grid, middle - side / 2
    if not side:
        return whole
    if not spec.network.conventions:
        return spec.grid(*np.append(corner, [side, side]).tolist())
    first, step = np.array([whole.x, whole.y]), spec.network.period * whole.cell
    extent = np.array([whole.columns, whole.rows]) * whole.cell
    sides = np.minimum(np.ceil(side / step) * step, extent)
    corner = first + (np.round((corner - first) / step) * step).clip(0, extent - sides)
    return spec.grid(*np.append(corner, sides).tolist())


def _facing(views: Sequence[View], scene: LabelledScan, most: int, rng: Rng) -> list[View]:
    """Up to `most` of the views, which face the most objects. Now and then one is left out."""
    views = [view for view in views if rng.random() > _LOST_CAMERAS and view.exists]
    if not 0 < most < len(views):
        return views
    depths = np.array([view.project(scene.values[scene.classes != IGNORED])[2] for view in views])
    votes = np.bincount(depths.argmax(axis=0), minlength=len(views)) + rng.random(len(views))
    return [views[number] for number in np.argsort(-votes)[:most]]


def _spot_in(scene: LabelledScan, side: float, rng: Rng) -> np.ndarray:
    """The middle of a random crop.

    It is near an object or else near a point, with far points as likely by area as near ones.
    """
    objects = scene.values[scene.classes != IGNORED, :2]
    if len(objects) and rng.random() < 0.5:
        return np.asarray(objects[rng.integers(len(objects))] + rng.uniform(-0.35, 0.35, 2) * side)
    if not len(xy := scene.scan[::8, :2].astype(float)):
        return np.zeros(2)
    cumulative = np.cumsum((xy**2).sum(axis=1) + 1)
    return np.asarray(xy[np.searchsorted(cumulative, rng.random() * cumulative[-1])])
