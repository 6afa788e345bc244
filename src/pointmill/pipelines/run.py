"""The layout of a run folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pointmill.errors import PointmillError
from pointmill.runtime.bundle import GRAPH, MANIFEST, PROBE, Bundle
from pointmill.storage import require_folder

CONFIG, SPLIT = "config.yaml", "split.json"
MODEL, LOGS, CHECKPOINTS = "model", "logs", "checkpoints"
BEST, LAST = f"{CHECKPOINTS}/best.pt", f"{CHECKPOINTS}/last.pt"

_ENTRIES = (CONFIG, SPLIT, MODEL, LOGS, CHECKPOINTS)


@dataclass(frozen=True)
class Run:
    """A training run on disk."""

    folder: Path

    @property
    def model_dir(self) -> Path:
        """The bundle of the best weights."""
        return self.folder / MODEL

    @property
    def metrics(self) -> dict[str, Any]:
        """The validation scores of those weights: `miou` and `iou`, in percent."""
        return dict(Bundle.open(self.model_dir).manifest.metrics["validation"])


def require_free(folder: Path, overwrite: bool) -> None:
    """Raise unless a run can go here and replace nothing but, if asked, an earlier run."""
    require_folder(folder)
    taken = [name for name in _ENTRIES if (folder / name).exists()]
    if taken and not (folder / SPLIT).exists():
        raise PointmillError(f"{folder}: a run would replace its {taken[0]}. Choose another --out.")
    if taken and not overwrite:
        raise PointmillError(
            f"{folder}: there is a run here already. Choose another --out, or add --overwrite."
        )
    require_only_bundle(folder / MODEL)


def require_only_bundle(folder: Path) -> None:
    """Raise unless replacing `folder` would lose nothing but a bundle."""
    require_folder(folder)
    if folder.exists() and {path.name for path in folder.iterdir()} - {MANIFEST, GRAPH, PROBE}:
        raise PointmillError(f"{folder}: it holds other files than a bundle. Choose another --out.")


def clear(folder: Path) -> None:
    """Remove an earlier run, but for its model, which stays until the new one replaces it."""
    for path in (folder / name for name in _ENTRIES if name != MODEL):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
