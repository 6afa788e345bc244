"""The `import` command: another tool's trained detector, as a run."""

import os
from pathlib import Path

from pointmill import extras
from pointmill.config.experiment import experiment_of
from pointmill.errors import OverwriteError
from pointmill.progress import log
from pointmill.training.run_folder import (
    BEST,
    MODEL,
    Run,
    is_run,
    require_free,
    run_files,
    run_lock,
    write_untrained,
)


def import_model(
    config: str | os.PathLike[str],
    weights: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
) -> Run:
    """Make a run of a detector that OpenPCDet, Open3D-ML or Paddle3D trained with `config`.

    Its bundle gives that tool's boxes. No code in either file is run.
    """
    extras.require("train", "Importing")
    from pointmill.compat.importing.configs import imported_spec
    from pointmill.compat.importing.files import read_tensors
    from pointmill.compat.importing.weights import Conversion
    from pointmill.training.checkpoint import Checkpoint
    from pointmill.training.export import write_bundle
    from pointmill.training.weights import new_network

    folder, path = Path(out), Path(weights)
    with run_lock(folder):
        if is_run(folder) and not overwrite:
            raise OverwriteError(
                f"{folder}: there is a run here already. Add --overwrite, or choose another --out."
            )
        require_free(folder, overwrite)
        if {path.resolve(), Path(config).resolve()} & {own.resolve() for own in run_files(folder)}:
            raise OverwriteError(f"{folder}: the run would replace an input. Choose another --out.")
        spec, translation = imported_spec(Path(config))
        given, network = (
            read_tensors(path, translation.dialect == "Paddle3D"),
            new_network(spec).eval(),
        )
        network.load_state_dict(
            Conversion(given, path, spec, translation).fill(network.state_dict())
        )
        log.info("%s's %s, for %s", translation.dialect, spec.network.name, ", ".join(spec.classes))

        stored = spec.model_dump(mode="json")
        data = {key: stored[key] for key in ("classes", "range", "shapes")}
        experiment = experiment_of({"task": spec.TASK, "data": data, "network": stored["network"]})
        settings = experiment.model_dump(mode="json")
        checkpoint = Checkpoint(spec.TASK, stored, settings, 0, {}, network.state_dict())
        write_untrained(folder, experiment)
        checkpoint.save(folder / BEST)
        write_bundle(checkpoint, network, folder / MODEL)
    return Run(folder)
