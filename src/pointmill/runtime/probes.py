"""Inputs to try engines on, and the measure of whether two of them agree."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pointmill.errors import InputError
from pointmill.runtime.bundle import Bundle
from pointmill.runtime.tensors import Arrays, Tensor, size_of

_REALISTIC_BYTES = 8 * 2**20  # those of a tile
_LARGEST_BYTES = 256 * 2**20  # of an input that we make up
_MOST_COPIES = 10_000
_OPEN_LENGTH = 224  # for an axis other than the batch
_LEAST_MAGNITUDE = 0.01
_NORMS: dict[str, Callable[[np.ndarray], float]] = {
    "max": lambda values: np.abs(values).max(),
    "rms": lambda values: np.sqrt(np.square(values, dtype=float).mean()),
}


def enlarged_probe(bundle: Bundle) -> Arrays:
    """The bundle's probe, repeated to the size of a real input.

    The fastest engine on a small input may not be so on a tile.
    """
    inputs, _ = bundle.probe()
    size = max(size_of(inputs), 1)
    copies = bundle.manifest.probe_copies or _REALISTIC_BYTES // size
    copies = max(1, min(copies, _LARGEST_BYTES // size, _MOST_COPIES))
    return {name: np.concatenate([array] * copies) for name, array in inputs.items()}


def is_fixed(inputs: Sequence[Tensor]) -> bool:
    """Whether random inputs are as good for timing as real ones."""
    fixed = all(t.shape and None not in t.shape and t.dtype.startswith("float") for t in inputs)
    return fixed and _fit_in_memory(inputs)


def random_inputs(inputs: Sequence[Tensor]) -> Arrays:
    """Random inputs for a batch of one. Whole numbers are 0, which is a valid index."""
    if not _fit_in_memory(inputs):
        raise InputError(
            f"The model takes {'; '.join(map(str, inputs))}, which is more than the limit of "
            f"{_LARGEST_BYTES // 2**20} MiB of random numbers. Give an input."
        )
    rng, arrays = np.random.default_rng(0), {}
    for tensor in inputs:
        shape = _made_up_shape(tensor)
        values = np.full(shape, "") if tensor.dtype == "object" else rng.random(shape)
        arrays[tensor.name] = values.astype(tensor.dtype)
    return arrays


def _made_up_shape(tensor: Tensor) -> list[int]:
    lengths = (1,) if tensor.shape is None else tensor.shape
    return [n or (_OPEN_LENGTH if axis else 1) for axis, n in enumerate(lengths)]


def _fit_in_memory(inputs: Sequence[Tensor]) -> bool:
    sizes = (math.prod(_made_up_shape(t)) * np.dtype(t.dtype).itemsize for t in inputs)
    return sum(sizes) <= _LARGEST_BYTES


def tolerance_for(outputs: Arrays) -> float:
    """The difference allowed between engines. One that narrows float64 must not pass."""
    return 1e-9 if any(array.dtype == np.float64 for array in outputs.values()) else 1e-3


def difference(actual: Arrays, expected: Arrays, norm: str = "max") -> float:
    """The largest error of any output, as a fraction of its magnitude by `max` or `rms`.

    All but floats must be equal.
    """
    size = _NORMS[norm]
    worst = 0.0
    for name, wanted in expected.items():
        output = actual.get(name)
        if output is None or output.shape != wanted.shape:
            return math.inf
        finite = np.isfinite(wanted) if wanted.dtype.kind == "f" else np.zeros(wanted.shape, bool)
        if not np.array_equal(output[~finite], wanted[~finite], wanted.dtype.kind == "f"):
            return math.inf
        if finite.any():
            magnitude = max(size(wanted[finite]), _LEAST_MAGNITUDE)
            error = float(size(output[finite] - wanted[finite]) / magnitude)
            worst = max(worst, math.inf if math.isnan(error) else error)
    return worst
