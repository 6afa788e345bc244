"""Where results go, and the guard that keeps them off files of true boxes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from pointmill.datasets.frames import Frame
from pointmill.errors import FormatError, OverwriteError
from pointmill.formats.boxes.folder import may_label
from pointmill.outputs import Output


def claim_result(frame: Frame, folder: Path, overwrite: bool) -> Output:
    """The file in `folder` for a frame's result: KITTI's label file if it has a camera, or JSON."""
    target = folder / f"{frame.name}{'.txt' if frame.camera else '.json'}"
    claim = partial(Output.claim, source=frame.scan_file)
    if frame.scan_file and may_label(target, frame.scan_file):
        return claim_among_labels(claim, target)
    return claim(target, overwrite=overwrite)


def claim_among_labels(claim: Callable[..., Output], target: Path) -> Output:
    """Claim a place where true boxes may be kept, for which `--overwrite` does not count.

    That option is given for a whole batch, and one wrong folder would cost all of its labels.
    """
    try:
        return claim(target, overwrite=False)
    except OverwriteError:
        raise FormatError(
            f"{target}: it may hold true boxes, which even --overwrite does not replace. "
            "Delete it, or write elsewhere."
        ) from None
