"""The layout of a run folder."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pointmill.config.documents import to_yaml
from pointmill.config.experiment import Experiment
from pointmill.config.tree import Tree
from pointmill.errors import PointmillError
from pointmill.progress import log
from pointmill.report.page import REPORT
from pointmill.runtime.bundle import GRAPH, MANIFEST, PROBE, WEIGHTS, Bundle
from pointmill.storage import atomic_file, remove_drafts, require_folder

CONFIG, SPLIT = "config.yaml", "split.json"
MODEL, LOGS, CHECKPOINTS = "model", "logs", "checkpoints"
BEST, LAST = f"{CHECKPOINTS}/best.pt", f"{CHECKPOINTS}/last.pt"

_REQUEST = f"{CHECKPOINTS}/request.json"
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
class Order:
    """What a user asked for."""

    request: Tree  # settings without defaults
    folder: Path
    device: str | None
    resume: bool
    overwrite: bool
    began: float  # on the monotonic clock, which the processes of a machine share


def best_checkpoint(folder: Path) -> Path:
    """A run that stopped before its first validation has only a last one."""
    return folder / (LAST if (folder / LAST).exists() and not (folder / BEST).exists() else BEST)


def begin(
    order: Order, experiment: Experiment, split: Mapping[str, list[str]], afresh: bool
) -> None:
    """Save the settings and the names of the samples in each split."""
    folder, config = order.folder, Tree.of(experiment)
    config.training.stop_at = None  # it belongs to one sitting, not to the run
    texts = {SPLIT: json.dumps(split, indent=2), CONFIG: to_yaml(config)}
    if afresh:
        _clear(folder)
        texts[_REQUEST] = json.dumps(order.request, default=str)
    elif _read(folder / SPLIT) != split:
        log.warning("The data is not what the run started with, so its batches will now differ.")
    for name in (*texts, BEST, LAST, MODEL, REPORT):
        remove_drafts(folder / name)
    for name, text in texts.items():
        with atomic_file(folder / name) as stream:
            stream.write(text.encode())


def first_request(folder: Path) -> dict[str, Any]:
    return _read(folder / _REQUEST)


def require_free(folder: Path, overwrite: bool) -> None:
    """Raise unless a run can go here and replace nothing but, if asked, an earlier run."""
    require_folder(folder)
    taken = [name for name in _ENTRIES if (folder / name).exists()]
    if taken and not (folder / SPLIT).exists():
        raise PointmillError(f"{folder}: a run would replace its {taken[0]}. Choose another --out.")
    if taken and not overwrite:
        raise PointmillError(
            f"{folder}: there is a run here already. Add --resume or --overwrite, or choose "
            "another --out."
        )
    require_only_bundle(folder / MODEL)


def require_only_bundle(folder: Path) -> None:
    """Raise unless replacing `folder` would lose nothing but a bundle."""
    require_folder(folder)
    own = MANIFEST, GRAPH, PROBE, WEIGHTS
    if folder.exists() and any(path.name not in own for path in folder.iterdir()):
        raise PointmillError(f"{folder}: it holds other files than a bundle. Choose another --out.")


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _clear(folder: Path) -> None:
    """Remove an earlier run, but for what stays until the new one replaces it."""
    for path in (folder / name for name in _ENTRIES if name not in (MODEL, SPLIT)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
