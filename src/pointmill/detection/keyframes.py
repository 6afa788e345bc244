"""Predicting on a dataset in nuScenes' layout, whose scans have sweeps and images."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pointmill.boxes import Boxes
from pointmill.collection.report import ModelReport, Outcome
from pointmill.collection.targets import PathLike, names_folder, reserving
from pointmill.detection.datasets.frames import Frame
from pointmill.detection.datasets.nuscenes import keyframe, standard_scenes
from pointmill.detection.nds import on_the_map
from pointmill.detection.spec import DetectionSpec
from pointmill.errors import PointmillError
from pointmill.formats.boxes.nuscenes import (
    CLASSES,
    SWEEPS,
    Record,
    Tables,
    benchmark_names,
    open_tables,
    tables_in,
)
from pointmill.formats.boxes.submission import write_submission
from pointmill.formats.source import ReadOptions
from pointmill.outputs import Output
from pointmill.predict.saving import require_suffix
from pointmill.progress import collecting_warnings, counted, log, meter, notice
from pointmill.runtime.runner import Runner

_SUBMISSION = "submission.json"


class Keyframes:
    """Finds the keyframes that a model is given, each with as many sweeps as it learnt from."""

    def __init__(self, spec: DetectionSpec, hints: ReadOptions) -> None:
        self._spec, self._hints = spec, hints
        self._known: dict[str, tuple[Tables, Record]] = {}

    def listed(self, root: Path) -> list[Path]:
        """The files of all keyframes; none if the folder has another layout."""
        if (folder := tables_in(root)) is None:
            return []
        tables = open_tables(folder)
        keys = {tables.path(key): key for keys in tables.keyframes.values() for key in keys}
        self._known |= {os.path.abspath(path): (tables, key) for path, key in keys.items()}  # noqa: PTH100
        return list(keys)

    def at(self, path: Path) -> Frame | None:
        """The keyframe of a file. Tables are slow, so they are read only if the model gains."""
        whole, spec = Path(os.path.abspath(path)), self._spec  # noqa: PTH100
        if (spec.has_sweeps or spec.network.cameras) and whole.parent.parent.name == "samples":
            for folder in sorted(whole.parents[2].glob("v1.0-*")):
                if str(whole) not in self._known:
                    self.listed(folder)
        return self._frame(*self._known[str(whole)]) if str(whole) in self._known else None

    def submit(
        self,
        inputs: Any,
        out: PathLike,
        overwrite: bool,
        find: Callable[[Frame, int], Boxes],
        runner: Runner,
    ) -> ModelReport:
        """Write the benchmark's file. It needs every sample, so a scan that fails stops it."""
        started, spec, outcomes = time.monotonic(), self._spec, list[Outcome]()
        target = Path(out, _SUBMISSION) if names_folder(out) else Path(out)
        require_suffix(target, [".json"])
        output = Output.claim(target, overwrite=overwrite)

        def samples() -> Iterator[tuple[str, Boxes]]:
            for number, key in enumerate(keys):
                began, frame = time.monotonic(), self._frame(tables, key)
                boxes = find(frame, 0 if number else len(keys))
                yield key["sample_token"], on_the_map(boxes, tables.pose(key))
                outcomes.append(Outcome(tables.path(key), target, "done", time.monotonic() - began))
                bar.advance(1)

        with collecting_warnings() as warnings:
            _check_classes(spec)
            tables, keys = _submitted(inputs)
            if target.resolve().parent == tables.folder.resolve():
                raise PointmillError(f"{target} would lie among the tables. Write elsewhere.")
            output = replace(output, sources=(tables.folder / "sample.json",))
            with reserving(out, [target]), meter("Predicting", len(keys), "scans") as bar:
                write_submission(output, samples(), bool(spec.network.cameras))
        return ModelReport.of(runner, time.monotonic() - started, outcomes, warnings)

    def _frame(self, tables: Tables, key: Record) -> Frame:
        sweeps = self._spec.sweeps
        return keyframe(tables, key, sweeps.count if sweeps else SWEEPS, self._hints)


def _check_classes(spec: DetectionSpec) -> None:
    others = [
        name
        for name, theirs in zip(spec.classes, benchmark_names(spec.names), strict=True)
        if theirs not in CLASSES
    ]
    if len(others) == len(spec.classes):
        raise PointmillError(f"The model has none of nuScenes' classes: {', '.join(CLASSES)}.")
    if others:
        log.warning("nuScenes has no class %s, so those boxes are left out.", ", ".join(others))


def _submitted(inputs: Any) -> tuple[Tables, list[Record]]:
    """The keyframes of the scenes that validate or, if the dataset does not say, of all."""
    root, *others = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs) or [""]
    if others or not isinstance(root, str | os.PathLike) or not (folder := tables_in(Path(root))):
        raise PointmillError(
            "A submission to nuScenes is made from a whole dataset. Give its root, or its folder "
            "of tables, such as v1.0-test."
        )
    tables = open_tables(folder)
    scenes = standard_scenes(tables, "val")
    which = "all of" if scenes is None else "the validation split of"
    keys = [key for scene in scenes or tables.keyframes for key in tables.keyframes[scene]]
    notice("The submission has %s, from %s %s.", counted(len(keys), "sample"), which, folder)
    return tables, keys
