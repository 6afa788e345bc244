"""`pointmill.evaluate`: checks its arguments, and hands them to the task of the model."""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pointmill import extras
from pointmill.collection.targets import PathLike, names_folder
from pointmill.config.classes import ClassesLike
from pointmill.datasets.entries import task_at
from pointmill.errors import ConfigError, PointmillError
from pointmill.formats.finding import is_cloud
from pointmill.outputs import Output
from pointmill.predict.saving import require_suffix
from pointmill.progress import collecting_warnings, log
from pointmill.runtime.artifact import Artifact, is_archive
from pointmill.runtime.bundle import find_bundle
from pointmill.storage import require_folder
from pointmill.tasks import TASKS, get_task
from pointmill.visualization.report import REPORT, Page


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    classes: ClassesLike | Mapping[str, Sequence[str]] | Sequence[str] | None = None,
    save: PathLike | None = None,
    report: PathLike | None = None,
    engine: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    units: str | None = None,
    columns: str | Sequence[str] | None = None,
    label_field: str | None = None,
    keep: str | Iterable[int] | None = None,
    tile_size: float | None = None,
    scheduler: str | None = None,
    iou: float | None = None,
    up: str | None = None,
    crs: object = None,
    overwrite: bool = False,
) -> Any:
    """Score a model, or a folder of results by any tool, on labelled data.

    `classes` gives the codes or names that `data` has for each class. `save` is a folder for the
    results, and `report` an HTML file for the scores and pictures. `iou` is for boxes only, and
    the four before it for points only. A bad file is logged and listed in the result's `failed`,
    and the others are still scored. Without `overwrite`, only untouched outputs of ours are
    replaced.
    """
    arguments = {
        "classes": classes or None,
        "save": save,
        "engine": engine,
        "device": device,
        "threads": threads,
        "units": units,
        "columns": columns,
        "label_field": label_field,
        "keep": keep,
        "tile_size": tile_size,
        "scheduler": scheduler,
        "iou": iou,
        "up": up,
        "crs": crs,
        "overwrite": overwrite or None,
    }
    given: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    task = _task_for(Path(model), Path(data))
    evaluate_task = get_task(task).evaluate
    if odd := given.keys() - inspect.signature(evaluate_task).parameters:
        raise ConfigError(f"{min(odd)} does not apply to {task}. Leave it out.")
    page = None if report is None else _page(report, model, data, given)
    with collecting_warnings():  # for the page
        evaluation = evaluate_task(model, data, report=page, **given)
    if page:
        log.info("The report is in %s", page.path)
    return evaluation


def _task_for(model: Path, data: Path) -> str:
    """The task of the model or, for a folder of results, that of the data."""
    task = task_at(data)
    if not (find_bundle(model) or is_archive(model)):
        return task
    own = Artifact.open(model).require_bundle().manifest.task
    if own not in TASKS:
        return task
    if own != task and data.exists():
        raise PointmillError(f"{model} is for {own}, and {data} has no labels for that task.")
    return own


def _page(report: PathLike, model: PathLike, data: PathLike, given: dict[str, Any]) -> Page:
    """Claim the report's page, so that one which cannot be written is refused before any work."""
    extras.require("report", "A report")
    path = Path(report, REPORT) if names_folder(report) else Path(report)
    require_suffix(path, (".html", ".htm"))
    require_folder(path.parent)
    settings = json.loads(json.dumps({"model": model, "data": data, **given}, default=str))
    title = f"Evaluation of {Path(model).absolute().name}"
    pictured = [Path(data), *filter(is_cloud, Path(data).rglob("*"))]
    output = Output.claim(path, overwrite="overwrite" in given, source=pictured)
    return Page(output, title, f"The scores are for the labels in {data}.", settings)
