"""Scoring a detector, or a folder of any tool's results, on a dataset."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pointmill.collection.targets import PathLike, reserving
from pointmill.config.data import crs_text
from pointmill.config.tree import Tree
from pointmill.datasets.entries import build_dataset, entries, split_folders
from pointmill.detection.checks import ScanCheck
from pointmill.detection.config import box_classes
from pointmill.detection.datasets.frames import Frame, frame_of
from pointmill.detection.inference import LEAST_SCORE
from pointmill.detection.metrics import BoxEvaluation, FramePredictions
from pointmill.detection.predictor import (
    DetectionPredictor,
    OpenScan,
    log_scan_assumptions,
)
from pointmill.detection.report import box_report_data
from pointmill.detection.result import claim_result
from pointmill.errors import AlreadyReportedError, ConfigError, PointmillError
from pointmill.formats.boxes.folder import box_files_in
from pointmill.formats.boxes.kitti import DONT_CARE, SCORED, Objects, labelled_folder
from pointmill.formats.boxes.nuscenes import tables_in
from pointmill.formats.boxes.plain import read_boxes
from pointmill.formats.boxes.submission import read_submission
from pointmill.progress import log, meter
from pointmill.runtime.bundle import find_bundle
from pointmill.visualization.report import Page

T = TypeVar("T")
Classes = dict[str, list[str]]
PredictionsAndErrors = tuple[
    dict[int, FramePredictions], dict[str, str]
]  # by index, and errors by name


def evaluate_boxes(
    model: PathLike,
    data: PathLike,
    *,
    classes: Any = None,
    save: PathLike | None = None,
    overwrite: bool = False,
    report: Page | None = None,
    device: str | None = None,
    engine: str = "auto",
    threads: int | None = None,
    iou: float | None = None,
    units: str | None = None,
    columns: str | Sequence[str] | None = None,
    up: str | None = None,
    crs: object = None,
) -> BoxEvaluation:
    """Score a detector, or a folder of results, on a dataset or its validation split.

    `iou` is the overlap that a match must exceed.
    """
    if iou is not None and not 0 < iou < 1:
        raise ConfigError(f"iou must lie between 0 and 1, not {iou}.")
    given = box_classes(classes)
    entry: dict[str, Any] = {
        "path": str(data),
        "units": units,
        "columns": columns,
        "up": up,
        "crs": crs_text(crs),
    }
    is_submission = Path(model).suffix.lower() == ".json" and Path(model).is_file()
    if is_submission or (Path(model).is_dir() and not find_bundle(Path(model))):
        if save is not None:
            raise PointmillError(f"{model}: these are results already. Leave out --save.")
        dataset, least = _validation_set(entry, given), None
        read = _read_submission if is_submission else _read_results
        predictions, failed = read(Path(model), dataset, given)
        scored = given
    else:
        predictor = DetectionPredictor(model, device=device, engine=engine, threads=threads)
        scored = _aligned(given, predictor.spec.classes)
        if (sweeps := predictor.spec.sweeps) and tables_in(Path(data)):
            entry["options"] = {"sweeps": sweeps.count}
        dataset = _validation_set(entry, scored, _is_root(Path(data)))
        out = None if save is None else Path(save)
        predictions, failed = _detect(predictor, dataset, out, overwrite, checks_names=not given)
        least = predictor.spec.network.score_threshold
    if not predictions:
        raise AlreadyReportedError(next(iter(failed.values())))
    scored = scored or _classes_in(
        list(predictions.values()), getattr(dataset, "usual_classes", ())
    )
    evaluation = replace(BoxEvaluation.of(list(predictions.values()), scored, iou), failed=failed)
    if absent := [name for name, curve in evaluation.headlines.items() if not curve.objects]:
        log.warning("%s has no %s to score.", data, ", ".join(absent))
    if report:
        report.write(box_report_data(evaluation, predictions, dataset, scored, least))
    return evaluation


def _is_root(data: Path) -> bool:
    """Whether it is a whole dataset, on part of which a model may have been trained."""
    if kitti := labelled_folder(data):
        return kitti.absolute().name == "training"
    return bool(tables_in(data) or "train" in split_folders(data))


def _validation_set(entry: dict[str, Any], classes: Classes, trains_too: bool = False) -> Any:
    """Build the dataset to score.

    Data that `trains_too` and has no split is split as training would.
    """
    train = [entry] if trains_too else []
    cfg = Tree.of({"data": {"train": train, "val": [entry], "classes": classes}})
    if not len(dataset := build_dataset(cfg, entries(cfg, "val")[0], "val")[1]):
        raise PointmillError(f"{entry['path']}: it has no frames to score. Check its splits.")
    return dataset


def _detect(
    predictor: DetectionPredictor,
    dataset: Any,
    out: Path | None,
    overwrite: bool,
    checks_names: bool,
) -> PredictionsAndErrors:
    """Run the detector on every frame.

    Labels, headers and outputs are all checked before the first scan is run.
    """
    spec, hints = predictor.spec, dataset.entry.hints
    known = [*dict.fromkeys(n for name, own in spec.classes.items() for n in (name, *own))]
    scans = []

    def checked(index: int) -> Frame:
        frame = frame_of(dataset, index)
        if checks_names:
            frame.require_known([*known, *spec.ignored])
        if frame.scan_file:
            scans.append(OpenScan.of(frame.scan_file, hints))
        return frame

    frames, unread = _for_each_frame(checked, range(len(dataset)), dataset.names, "Reading")
    outputs = {n: claim_result(frame, out, overwrite) for n, frame in frames.items() if out}
    log_scan_assumptions(scans)
    first, check = min(frames, default=0), ScanCheck(spec, hints)

    def detect(index: int) -> FramePredictions:
        boxes = predictor.in_frame(
            frames[index], len(frames) * (index == first), check, LEAST_SCORE
        )
        prediction = FramePredictions.at(frames[index], boxes)
        if out:
            prediction.save(outputs[index])
        return prediction

    targets = [output.path for output in outputs.values()]
    with reserving(f"{out}/", targets) if out else nullcontext():
        predictions, failed = _for_each_frame(detect, frames, dataset.names, "Detecting")
    return predictions, unread | failed


def _read_results(folder: Path, dataset: Any, given: Classes) -> PredictionsAndErrors:
    """Read each frame's boxes from a folder. The objects of one with no file count as missed.

    In KITTI or nuScenes with no split, the files say which frames are scored.
    """
    in_camera = hasattr(dataset, "objects")
    home = folder / "data" if (folder / "data").is_dir() else folder
    files = box_files_in(home)
    if in_camera:  # the same boxes may be there in other forms too
        files |= {path.stem: path for path in home.glob("*.txt")}
    own = [n for names in given.values() for n in names]
    names = dataset.names if in_camera else [frame_of(dataset, n).name for n in range(len(dataset))]
    indices = [index for index, name in enumerate(names) if name in files]
    if not indices:
        raise PointmillError(f"{folder}: it is no model, and has no result such as {names[0]}.txt.")
    lacking = {index: name for index, name in enumerate(names) if name not in files}
    indices = sorted(_to_score(indices, lacking, dataset, folder))

    def read(index: int) -> FramePredictions:
        path = files.get(names[index])
        if in_camera:
            predicted = Objects.read(path, [*given, *own]) if path else Objects.none()
            return FramePredictions(names[index], dataset.objects(index), predicted)
        frame = frame_of(dataset, index)
        return FramePredictions.at(frame, read_boxes(path) if path else frame.boxes[:0])

    return _for_each_frame(read, indices, names, "Reading")


def _read_submission(path: Path, dataset: Any, given: Classes) -> PredictionsAndErrors:
    """Read a file for nuScenes' benchmark. Its order is kept, which settles equal scores."""
    if not hasattr(dataset, "tokens"):
        raise PointmillError(f"{path} can be scored only on data in nuScenes' layout.")
    samples, numbers = read_submission(path), {token: n for n, token in enumerate(dataset.tokens)}
    if not (indices := [numbers[token] for token in samples if token in numbers]):
        raise PointmillError(
            f"{path}: it has none of the data's {len(numbers):,} samples to score."
        )
    lacking = {n: token for token, n in numbers.items() if token not in samples}

    def read(index: int) -> FramePredictions:
        frame = frame_of(dataset, index)
        assert frame.on_map
        boxes = samples.get(frame.on_map.token, frame.boxes[:0])
        return FramePredictions.at(frame, boxes.moved(np.linalg.inv(frame.on_map.pose)), boxes)

    return _for_each_frame(
        read, _to_score(indices, lacking, dataset, path), dataset.names, "Reading"
    )


def _to_score(present: list[int], lacking: dict[int, str], dataset: Any, owner: Path) -> list[int]:
    """The frames that have results and, if the data has a split, those that lack them."""
    if lacking and not getattr(dataset, "has_split", True):
        log.warning(
            "The data has no split, so only the %d of its %d frames that %s has are scored.",
            *(len(present), len(dataset), owner),
        )
        return present
    if lacking:
        log.warning(
            "%s lacks %d of the frames, such as %s, and their objects count as missed.",
            *(owner, len(lacking), next(iter(lacking.values()))),
        )
    return [*present, *lacking]


def _for_each_frame(
    step: Callable[[int], T], indices: Collection[int], names: Sequence[str], title: str
) -> tuple[dict[int, T], dict[str, str]]:
    """Run `step` on each frame, and give the results by index and the errors by name."""
    done, failed = {}, {}
    with meter(title, len(indices), "frames") as bar:
        for index in indices:
            try:
                done[index] = step(index)
            except PointmillError as error:
                log.error("%s", error)
                failed[names[index]] = str(error)
            bar.advance(1)
    return done, failed


def _classes_in(predictions: Sequence[FramePredictions], usual: Iterable[str]) -> Classes:
    """The classes to score: the benchmark's `usual` ones, or else all.

    Of KITTI's, only those that the results have are scored.
    """
    true = {name for prediction in predictions for name in prediction.true.names.tolist()} - {
        DONT_CARE
    }
    predicted = {name for prediction in predictions for name in prediction.predicted.names.tolist()}
    true = true.intersection(usual) or true
    names = sorted({name.casefold(): name for name in sorted(true, reverse=True)}.values())
    if isinstance(predictions[0].true, Objects):
        names = [name for name in SCORED if name in predicted] or list(SCORED)
    if not names:
        raise PointmillError("The data has no boxes to score. Give labelled frames.")
    return {name: [name] for name in names}


def _aligned(given: Classes, model: Classes) -> Classes:
    """The given names under the model's classes."""
    own = {name.casefold(): name for name in model}
    if unknown := [name for name in given if name.casefold() not in own]:
        raise PointmillError(f"The model has no class {unknown[0]!r}. Use: {', '.join(model)}.")
    return {own[name.casefold()]: names for name, names in given.items()} or model
