"""Going on with a run, and making sure that it is the same run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pointmill.config.experiment import Experiment
from pointmill.config.stacking import experiment_of
from pointmill.config.tree import Tree, leaves
from pointmill.errors import ModelError, PointmillError
from pointmill.pipelines.run import BEST, LAST
from pointmill.progress import log
from pointmill.training.checkpoint import Checkpoint

_LENGTHS = ("training.time", "training.steps", "training.epochs")
# None of these changes the weights.
_FREE = (
    "dataloader.num_workers",
    "dataloader.batchsize_eval",
    "training.summary",
    "training.validate_every",
    "training.save_every",
    "training.stop_at",
)


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    path = next((folder / name for name in (LAST, BEST) if (folder / name).exists()), None)
    if path is None:
        log.info("%s has no checkpoint yet, so the run starts from its first step.", folder)
        return None
    try:
        return Checkpoint.load(path)
    except ModelError as error:
        if path == folder / LAST and (folder / BEST).exists():
            raise ModelError(f"{error} To go on from best.pt instead, delete last.pt.") from error
        raise


def continued(
    checkpoint: Checkpoint, request: Tree, first_request: Mapping[str, Any]
) -> Experiment:
    """The run's own settings. A request may repeat them, and may change only the run's length."""
    saved = experiment_of(checkpoint.experiment)
    before = dict(leaves(first_request))
    resolved = dict(leaves(checkpoint.experiment))
    typed = dict(leaves(experiment_of(request).model_dump(mode="json")))
    changes: dict[str, Any] = {"training.stop_at": None}
    for key, value in leaves(request):
        if key.startswith((*_LENGTHS, *_FREE)):
            stop_behind = key == "training.stop_at" and value and value <= checkpoint.step
            changes[key] = None if stop_behind else value
        elif value is not None and not (
            _same(key, value, before.get(key))
            or _same(key, typed.get(key, value), resolved.get(key))
        ):
            raise PointmillError(
                f"The run was started with {key}={resolved.get(key)}, not {value}. Resume it with "
                "its own settings, or start another from its weights with --init."
            )
    experiment: Experiment = experiment_of(saved.model_dump(), **changes)
    if (old := _length(saved)) != (new := _length(experiment)):
        log.warning(
            "The run's length changes from %s to %s. The schedule is fitted to the new length, so "
            "the weights will differ from those of a run that had it from the start.",
            old,
            new,
        )
    return experiment


def _same(key: str, value: Any, other: Any) -> bool:
    if key in ("data.path", "training.init") and other is not None:
        return Path(value).resolve() == Path(other).resolve()
    return bool(value == other)


def _length(experiment: Experiment) -> str:
    own = experiment.training
    if own.time:
        return f"{own.time:g} s"
    return f"{own.steps} steps" if own.steps else f"{own.epochs} epochs"
