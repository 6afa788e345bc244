"""The run folder: its layout, its records and its lock."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pointmill.config.documents import to_yaml
from pointmill.config.experiment import Experiment
from pointmill.config.tree import Tree
from pointmill.errors import OverwriteError, PointmillError, explaining_os_errors, reading_path
from pointmill.outputs import RECORDS
from pointmill.runtime.bundle import PROBE, Bundle
from pointmill.storage import WRITE_REMEDY, atomic_file, file_lock, remove_drafts, require_folder
from pointmill.training.bundle_folder import BUNDLE_FILES, require_replaceable
from pointmill.training.plug_ins import PlugIns
from pointmill.visualization.report import REPORT

CONFIG, SPLIT = "config.yaml", "split.json"
MODEL, LOGS, CHECKPOINTS = "model", "logs", "checkpoints"
BEST, LAST = f"{CHECKPOINTS}/best.pt", f"{CHECKPOINTS}/last.pt"
REQUEST, FINGERPRINTS = f"{CHECKPOINTS}/request.json", f"{CHECKPOINTS}/data.json"

_ENTRIES = (CONFIG, SPLIT, MODEL, LOGS, CHECKPOINTS, REPORT)


@dataclass(frozen=True)
class Run:
    """A training run on disk."""

    folder: Path

    @property
    def model_dir(self) -> Path:
        """The bundle of the best weights."""
        return self.folder / MODEL

    @property
    def report(self) -> Path:
        """The page with the run's curves, scores and pictures."""
        return self.folder / REPORT

    @property
    def metrics(self) -> dict[str, Any]:
        """The validation scores of those weights, in percent: `miou` and `iou`, or `ap`."""
        return dict(Bundle.open(self.model_dir).manifest.metrics["validation"])


@dataclass(frozen=True)
class TrainRequest:
    """A training run as the user asked for it."""

    settings: Tree  # as they were given, without defaults
    folder: Path
    device: str | None
    resume: bool
    overwrite: bool
    began: float  # on the monotonic clock, which the processes of a machine share
    processes: int = 1  # that pointmill starts; the one that starts them holds the folder
    plug_ins: PlugIns = field(default_factory=PlugIns)
    warnings: Sequence[str] = ()  # that were given before it began


def best_checkpoint(folder: Path) -> Path:
    """The path of a run's best checkpoint.

    A run that stopped before its first validation has only a last one.
    """
    return folder / (LAST if (folder / LAST).exists() and not (folder / BEST).exists() else BEST)


def write_records(
    request: TrainRequest,
    experiment: Experiment,
    split: Mapping[str, list[str]],
    fingerprints: Mapping[str, str],
    afresh: bool,
) -> None:
    """Save the settings, the names of the samples in each split, and their files' fingerprints."""
    folder, config = request.folder, Tree.of(experiment)
    config.training.stop_at = None  # it belongs to one command, not to the run
    texts = {
        SPLIT: json.dumps(split, indent=2),
        CONFIG: to_yaml(config),
        FINGERPRINTS: json.dumps(fingerprints),
    }
    if afresh:
        _clear(folder)
        texts = {REQUEST: json.dumps(request.settings, default=str), **texts}
    remove_drafts(*(folder / name for name in (*texts, BEST, LAST, MODEL, REPORT)))
    for name, text in texts.items():
        with atomic_file(folder / name) as stream:
            stream.write(text.encode())


def write_untrained(folder: Path, experiment: Experiment) -> None:
    """Save the settings of a run that has weights from elsewhere, and so no data."""
    request = TrainRequest(Tree(), folder, None, resume=False, overwrite=True, began=0)
    write_records(request, experiment, {}, {}, afresh=True)


def run_files(folder: Path) -> list[Path]:
    """Every file that a run writes. Any other in its folder is the user's."""
    names = [BEST, LAST, REPORT, FINGERPRINTS, REQUEST, CONFIG, SPLIT]
    names += [f"{MODEL}/{name}" for name in BUNDLE_FILES]
    return [*(folder / name for name in names), *folder.glob(f"{LOGS}/events.out.tfevents.*")]


def require_free(folder: Path, overwrite: bool = False, resume: bool = False) -> None:
    """Raise unless a run can go here and replace nothing but, if asked, an earlier run."""
    require_folder(folder)
    taken = [name for name in _ENTRIES if (folder / name).exists()]
    if taken and not is_run(folder):
        raise OverwriteError(f"{folder}: a run would replace its {taken[0]}. Choose another --out.")
    if taken and not (overwrite or resume):
        raise OverwriteError(
            f"{folder}: there is a run here already. Add --resume or --overwrite, or choose "
            "another --out."
        )
    if resume and taken and is_imported(folder):
        raise OverwriteError(
            f"{folder}: it was imported, so there is nothing to resume. To train it further, give "
            "it to --init with another --out."
        )
    require_replaceable(folder / MODEL, overwrite, "Move it out of the run folder first.")
    finished = [folder / name for name in (MODEL, REPORT) if name in taken]
    if resume and finished and not best_checkpoint(folder).exists():
        raise OverwriteError(
            f"{folder}: the run has no checkpoint to resume from, and starting again would replace "
            f"{finished[0]}. To train its model further, give it to --init with another --out; to "
            "start again, give --overwrite in place of --resume."
        )


def is_run(folder: Path) -> bool:
    """Whether the folder holds a run of ours.

    Other tools have files named split.json and config.yaml too.
    """
    if (folder / SPLIT).exists():
        with suppress(OSError):
            if (folder / MODEL / PROBE).exists() or b"\ndata_wrapper:" in (
                folder / CONFIG
            ).read_bytes():
                return True
    return (folder / REQUEST).exists()


def is_imported(folder: Path) -> bool:
    """Whether a run has its weights from another tool, and so has seen no data."""
    return (folder / SPLIT).exists() and not read_record(folder / SPLIT, "Remove it.")


def read_record(path: Path, remedy: str) -> dict[str, Any]:
    """A JSON object that a run has saved; empty if the file is not there."""
    if not path.exists():
        return {}
    try:
        with reading_path(path):
            return dict(Tree.of(dict(json.loads(path.read_bytes()))))
    except (ValueError, TypeError, RecursionError):
        raise PointmillError(f"{path}: damaged, or nested too deeply. {remedy}") from None


def _clear(folder: Path) -> None:
    """Remove an earlier run's files, but for those that stay until the new one replaces them."""
    for path in run_files(folder):
        if path.parent != folder / MODEL and path not in (folder / SPLIT, folder / REQUEST):
            with explaining_os_errors(path, "be replaced", WRITE_REMEDY):
                path.unlink(missing_ok=True)


_HELD: ContextVar[frozenset[Path]] = ContextVar("locked run folders", default=frozenset())


@contextmanager
def run_lock(folder: Path) -> Iterator[None]:
    """Hold `folder` for the block, or raise at once. A thread that holds it may take it again.

    A block that writes nothing leaves nothing behind, not even the folder.
    """
    require_folder(folder)
    if (place := folder.resolve()) in _HELD.get():
        yield
        return
    lock = place / RECORDS / "run.lock"
    made = [path for path in lock.parents if not path.exists()]
    refusal = (
        f"{folder}: another pointmill command is working in this run folder. Wait for it to end, "
        "or choose another --out."
    )
    try:
        with file_lock(lock, refusal):
            token = _HELD.set(_HELD.get() | {place})
            try:
                yield
            finally:
                _HELD.reset(token)
                with suppress(OSError):  # on Windows, it goes when it is released
                    lock.unlink()
    finally:
        with suppress(OSError):  # at the first that is not empty
            for path in made:
                path.rmdir()
