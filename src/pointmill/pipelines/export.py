"""`pointmill.export`."""

import os
from pathlib import Path

from pointmill import extras
from pointmill.pipelines.run import CHECKPOINTS, best_checkpoint, require_only_bundle


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Path:
    """Write the run's best weights, or those of `checkpoint`, as a bundle in `out`.

    A bundle that is already there is replaced; any other content is refused.
    """
    extras.require("train", "Exporting")
    folder, source = Path(out), best_checkpoint(Path(run))
    if checkpoint is not None:
        places = (Path(checkpoint), Path(run) / checkpoint, Path(run, CHECKPOINTS, checkpoint))
        source = next((path for path in places if path.exists()), places[0])
    require_only_bundle(folder)

    from pointmill.pipelines.bundling import write_bundle

    write_bundle(source, folder.resolve())
    return folder
