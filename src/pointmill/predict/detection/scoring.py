"""Scoring a detector, or a folder of any tool's results, on a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pointmill.config.detection import box_classes
from pointmill.config.tree import Tree
from pointmill.datasets.entries import build_dataset, entries
from pointmill.datasets.folder import split_folders
from pointmill.datasets.frames import frame_of
from pointmill.errors import AlreadyReportedError, ConfigError, PointmillError
from pointmill.formats.boxes.folder import box_files_in
from pointmill.formats.boxes.kitti import SCORED, Objects, labelled_folder
from pointmill.formats.boxes.plain import read_boxes
from pointmill.predict.detection.findings import box_findings
from pointmill.predict.detection.judging import Attempt, BoxEvaluation
from pointmill.predict.detection.predictor import DetectionPredictor
from pointmill.predict.targets import PathLike
from pointmill.progress import log, meter
from pointmill.report.page import Page
from pointmill.runtime.bundle import find_bundle
from pointmill.storage import require_folder
from pointmill.tasks.detection.detecting import LEAST_SCORE
from pointmill.tasks.detection.inputs import scan_of

Classes = dict[str, list[str]]
Tried = tuple[dict[int, Attempt], dict[str, str]]  # attempts by index, and errors by name


def score_boxes(
    model: PathLike,
    data: PathLike,
    *,
    classes: Any = None,
    save: PathLike | None = None,
    report: Page | None = None,
    device: str | None = None,
    engine: str = "auto",
    threads: int | None = None,
    iou: float | None = None,
    units: str | None = None,
    columns: str | Sequence[str] | None = None,
) -> BoxEvaluation:
    """On the validation split, if there is one. `iou` is what a match must exceed."""
    if iou is not None and not 0 < iou < 1:
        raise ConfigError(f"iou must lie between 0 and 1, not {iou}.")
    given = box_classes(classes)
    entry = {"path": str(data), "units": units, "columns": columns}
    if Path(model).is_dir() and not find_bundle(Path(model)):
        if save is not None:
            raise PointmillError(f"{model}: these are results already. Leave out --save.")
        dataset, least = _validation_set(entry, given), None
        attempts, failed = _read_results(Path(model), dataset, given)
        scored = given
    else:
        predictor = DetectionPredictor(model, device=device, engine=engine, threads=threads)
        scored = _aligned(given, predictor.spec.classes)
        is_root = bool(labelled_folder(Path(data)) or "train" in split_folders(Path(data)))
        dataset = _validation_set(entry, scored, is_root)
        out = None if save is None else Path(save)
        attempts, failed = _detect(predictor, dataset, out, checks_names=not given)
        least = predictor.spec.network.score_threshold
    if not attempts:
        raise AlreadyReportedError(next(iter(failed.values())))
    scored = scored or _classes_in(list(attempts.values()))
    evaluation = replace(BoxEvaluation.of(list(attempts.values()), scored, iou), failed=failed)
    if absent := [name for name, curve in evaluation.headlines.items() if not curve.objects]:
        log.warning("%s has no %s to score.", data, ", ".join(absent))
    if report:
        report.write(box_findings(evaluation, attempts, dataset, scored, least))
    return evaluation


def _validation_set(entry: dict[str, Any], classes: Classes, trains_too: bool = False) -> Any:
    """Data that `trains_too` and has no split is split as training would."""
    train = [entry] if trains_too else []
    cfg = Tree.of({"data": {"train": train, "val": [entry], "classes": classes}})
    if not len(dataset := build_dataset(cfg, entries(cfg, "val")[0], "val")[1]):
        raise PointmillError(f"{entry['path']}: it has no frames to score. Check its splits.")
    return dataset


def _detect(
    predictor: DetectionPredictor, dataset: Any, out: Path | None, checks_names: bool
) -> Tried:
    spec = predictor.spec
    known = [*dict.fromkeys(n for name, own in spec.classes.items() for n in (name, *own))]
    if out:
        require_folder(out)
        if out.resolve().is_relative_to(Path(dataset.entry.path).resolve()) and out.is_dir():
            raise PointmillError(f"{out}: results here could replace labels. Save them elsewhere.")

    def attempt(index: int) -> Attempt:
        frame = frame_of(dataset, index)
        if checks_names:
            frame.require_known([*known, *spec.ignored])
        scan, unannounced = scan_of(frame.cloud()), 0 if index else len(dataset)
        made = Attempt.at(frame, predictor.find(scan, LEAST_SCORE, unannounced))
        if out:
            made.save(out)
        return made

    return _each(attempt, range(len(dataset)), dataset.names, "Detecting")


def _read_results(folder: Path, dataset: Any, given: Classes) -> Tried:
    """A frame with no file counts as having no boxes or, if there is no split, is left out."""
    files = box_files_in(folder / "data" if (folder / "data").is_dir() else folder)
    in_camera = hasattr(dataset, "objects")
    own = [n for names in given.values() for n in names]
    names = dataset.names if in_camera else [frame_of(dataset, n).name for n in range(len(dataset))]
    indices = [index for index, name in enumerate(names) if name in files]
    if not indices:
        raise PointmillError(f"{folder}: it is no model, and has no result such as {names[0]}.txt.")
    if len(indices) < len(names):
        counted = getattr(dataset, "has_split", True)
        fate = "count as having no boxes" if counted else "are left out"
        log.warning("%s lacks %d of the frames, which %s.", folder, len(names) - len(indices), fate)
        indices = list(range(len(names))) if counted else indices

    def attempt(index: int) -> Attempt:
        path = files.get(names[index])
        if in_camera:
            found = Objects.read(path, [*given, *own]) if path else Objects.none()
            return Attempt(names[index], dataset.objects(index), found)
        true = frame_of(dataset, index).boxes
        return Attempt(names[index], true, read_boxes(path) if path else true[:0])

    return _each(attempt, indices, names, "Reading")


def _each(
    attempt: Callable[[int], Attempt], indices: Sequence[int], names: Sequence[str], title: str
) -> Tried:
    attempts, failed = {}, {}
    with meter(title, len(indices), "frames") as bar:
        for index in indices:
            try:
                attempts[index] = attempt(index)
            except PointmillError as error:
                log.error("%s", error)
                failed[names[index]] = str(error)
            bar.advance(1)
    return attempts, failed


def _classes_in(attempts: Sequence[Attempt]) -> Classes:
    """As in KITTI's own evaluator, only those of its classes that the results have."""
    true = {name for attempt in attempts for name in attempt.true.names.tolist()}
    found = {name for attempt in attempts for name in attempt.found.names.tolist()}
    names = sorted({name.casefold(): name for name in sorted(true, reverse=True)}.values())
    if isinstance(attempts[0].true, Objects):
        names = [name for name in SCORED if name in found] or list(SCORED)
    if not names:
        raise PointmillError("The data has no boxes to score. Give labelled frames.")
    return {name: [name] for name in names}


def _aligned(given: Classes, model: Classes) -> Classes:
    """The given names under the model's classes."""
    own = {name.casefold(): name for name in model}
    if unknown := [name for name in given if name.casefold() not in own]:
        raise PointmillError(f"The model has no class {unknown[0]!r}. Use: {', '.join(model)}.")
    return {own[name.casefold()]: names for name, names in given.items()} or model
