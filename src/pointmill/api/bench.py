"""The latency and the agreement of every engine that takes a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from pointmill.compat.paddlex.config import PaddleXConfig
from pointmill.errors import InputError
from pointmill.predict import PREDICTOR_REGISTRY
from pointmill.predict.predictor import Predictor
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.engines.table import AUTO
from pointmill.runtime.limits import MIB, read_npz
from pointmill.runtime.probes import enlarged_probe, random_inputs
from pointmill.runtime.tensors import Arrays, size_of

_UNPACKED_BYTES = 2048 * MIB


def bench(model: Path, given: Path | None, **settings: Any) -> dict[str, Any]:
    """Time every engine on the `given` input or a made-up one, and keep the timings for `auto`.

    `settings` are `device`, `threads` and `trust`.
    """
    config = PaddleXConfig.read(Artifact.open(model))
    bundle, suffix = config.artifact.bundle, given.suffix.lower() if given else ""
    is_arrays = suffix == ".npz" or (suffix == ".npy" and not bundle)
    # A predictor prepares the input and, for a bundle, shares out threads as `predict` does.
    if config.task in PREDICTOR_REGISTRY and (bundle or (given and not is_arrays)):
        predictor = Predictor(model, engine=AUTO, **settings)
        runner = predictor.model
    else:
        predictor, runner = None, config.open_runner(**settings)

    if given is None:
        samples = [enlarged_probe(bundle) if bundle else random_inputs(runner.inputs)]
    elif predictor and not is_arrays:
        samples = predictor._trial_inputs(given)
    else:
        samples = [runner.session.checked(_read_arrays(given))]
    trials = runner.compare(samples)
    return {
        "model": str(model),
        "input": str(given or ("the bundle's probe, repeated" if bundle else "random numbers")),
        "shapes": {name: list(array.shape) for name, array in max(samples, key=size_of).items()},
        "threads": runner.session.threads,
        "engine": runner.engine,
        "reason": runner.reason,
        "engines": [asdict(trial) | {"agrees": not trial.fault} for trial in trials],
    }


def _read_arrays(path: Path) -> np.ndarray | Arrays:
    try:
        if path.suffix.lower() == ".npz":
            return read_npz(path, _UNPACKED_BYTES)
        try:  # mapping it shows that the file has the size that its header claims
            return np.array(np.lib.format.open_memmap(path, "r"))
        except ValueError:
            raise ValueError("it does not hold plain NumPy arrays") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"{path}: cannot be read ({cause}). Give a .npy, or a .npz with each input by name."
        ) from None
