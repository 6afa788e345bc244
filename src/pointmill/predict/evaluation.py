"""`pointmill.evaluate`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pointmill.config.stacking import DEFAULT_TASK
from pointmill.datasets.entries import task_at
from pointmill.errors import ConfigError, PointmillError
from pointmill.predict.detection.scoring import score_boxes
from pointmill.predict.scoring import score_points
from pointmill.predict.targets import PathLike
from pointmill.runtime.archives import is_archive
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.bundle import find_bundle

_SCORERS: dict[str, Callable[..., Any]] = {DEFAULT_TASK: score_points, "detection": score_boxes}


def evaluate(model: PathLike, data: PathLike, **settings: Any) -> Any:
    """Score a model, or a folder of results by any tool, on labelled data.

    Every task takes `classes`, `save`, `device`, `engine`, `threads`, `units` and `columns`. A bad
    file is logged and listed in the result's `failed`, and the others are still scored.
    """
    task = task_at(Path(data))
    packed = find_bundle(path := Path(model)) or is_archive(path)
    if packed and (own := Artifact.open(path).require_bundle().manifest.task) != task:
        if own in _SCORERS and Path(data).exists():
            raise PointmillError(f"{model} is for {own}, and {data} has no labels for that task.")
        task = own if own in _SCORERS else task
    given = {name: value for name, value in settings.items() if value is not None}
    if odd := given.keys() - inspect.signature(_SCORERS[task]).parameters:
        raise ConfigError(f"{min(odd)} does not apply to {task}. Leave it out.")
    return _SCORERS[task](model, data, **given)
