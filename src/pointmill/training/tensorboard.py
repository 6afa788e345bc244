"""Curves and point clouds for TensorBoard."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image

from pointmill.config.training import Summary
from pointmill.storage import atomic_file

_POINT_SIZE = 0.004  # of a cloud's width


def _open_writer(folder: Path, purge: int | None) -> Any:
    """Open a `SummaryWriter` without loading TensorFlow, which is slow and loud.

    TensorBoard leaves it alone if it finds the marker module `notf`.
    """
    sys.modules.setdefault("tensorboard.compat.notf", ModuleType("notf"))
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(folder), purge_step=purge)


def _restrict(folder: Path, sources: Sequence[Path]) -> None:
    """Make the folder no more open than the sources, since TensorBoard makes its own files."""
    with atomic_file(model := folder / ".mode", no_more_open_than=sources, sync=False):
        pass
    readers = model.stat().st_mode & 0o044
    model.unlink()
    with suppress(OSError):  # some file systems have no permissions
        folder.chmod(folder.stat().st_mode & (0o7700 | readers | readers >> 1 | readers >> 2))


class TensorBoardLogger:
    """Writes scalars, clouds and pictures for TensorBoard. With no folder, it writes nothing.

    Whatever an interrupted run logged beyond `after_step` is hidden. Logs that have clouds are
    no more open than the `sources` of those.
    """

    def __init__(
        self,
        folder: Path | None,
        summary: Summary,
        after_step: int = 0,
        sources: Sequence[Path] = (),
    ) -> None:
        if folder and summary.record_for:
            _restrict(folder, sources)
        purge = after_step + 1 if after_step else None
        self._writer = _open_writer(folder, purge) if folder else None
        self._summary = summary

    def scalar(self, tag: str, value: float, step: int) -> None:
        if self._writer:
            self._writer.add_scalar(tag, value, step)

    def wants(self, stage: str, recorded: int) -> bool:
        """Whether to give it another cloud of `train`, `valid` or `test`."""
        has_room = recorded < (self._summary.max_outputs or np.inf)
        return bool(self._writer) and stage in self._summary.record_for and has_room

    def cloud(self, tag: str, xyz: np.ndarray, colours: np.ndarray, step: int) -> None:
        """Log a cloud to the Mesh tab, which is y-up and float32. `colours` are N x 3 bytes."""
        if not (self._writer and len(xyz)):
            return
        picked = np.random.default_rng(0).permutation(len(xyz))[: self._summary.max_pts]
        x, y, z = (xyz[picked] - xyz[picked].mean(axis=0)).T
        size = _POINT_SIZE * float(max(np.ptp(x), np.ptp(y), 1))
        self._writer.add_mesh(
            tag,
            torch.tensor(np.column_stack([x, z, -y])[None], dtype=torch.float32),
            torch.tensor(colours[picked][None], dtype=torch.int32),
            config_dict={"material": {"cls": "PointsMaterial", "size": size}},
            global_step=step,
        )

    def picture(self, tag: str, image: Image.Image, step: int) -> None:
        if self._writer:
            self._writer.add_image(tag, np.array(image), step, dataformats="HWC")

    def close(self) -> None:
        if self._writer:
            self._writer.close()
