"""Reading the tensors of PyTorch's and Paddle's checkpoints, without running any of their code.

NumPy's arrays and numbers in a pickle are rebuilt by stand-ins, which take only plain numbers.
"""

import pickle
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pointmill.errors import ModelError, reading_path

_HOLDERS = ("model_state", "model_state_dict", "state_dict")  # the keys that weights lie under
_CORES = ("numpy.core", "numpy._core")


class _Dtype:
    def __init__(self, name: str, *_: object) -> None:
        self.name, self.order = name, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _Array:
    def __init__(self, *_: object) -> None:
        self.values = np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        self.values = _from_buffer(content, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: Any, order: Any) -> np.ndarray:
    kind = np.dtype(dtype.name).newbyteorder(dtype.order)  # type: ignore[arg-type]
    return np.frombuffer(content, kind).reshape(shape, order=order)


def _number(*_: object) -> None:
    """One such as a learning rate, which is not needed."""


_STAND_INS: dict[str, Any] = {"numpy.dtype": _Dtype}
_STAND_INS |= {f"{core}.multiarray.scalar": _number for core in _CORES}
_FOR_ARRAYS: dict[str, Any] = {"numpy.ndarray": _Array, "collections.OrderedDict": OrderedDict}
_FOR_ARRAYS |= {f"{core}.multiarray._reconstruct": _Array for core in _CORES}
_FOR_ARRAYS |= {f"{core}.numeric._frombuffer": _from_buffer for core in _CORES}
_FOR_ARRAYS["_codecs.encode"] = lambda text, _: text.encode("latin1")


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if found := (_STAND_INS | _FOR_ARRAYS).get(f"{module}.{name}"):
            return found
        raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {module}.{name} ")


def read_tensors(path: Path, is_paddle: bool) -> dict[str, torch.Tensor]:
    """The weights in a checkpoint, by name."""
    with reading_path(path), path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
        try:
            if is_paddle:
                content = _ArrayUnpickler(stream).load()
            else:
                with torch.serialization.safe_globals([(v, k) for k, v in _STAND_INS.items()]):
                    content = torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle may raise anything
            raise ModelError(f"{path}: {_cause(error, is_paddle)}") from error
    content = content if isinstance(content, Mapping) else {}
    named = next((own for key in _HOLDERS if isinstance(own := content.get(key), Mapping)), content)
    tensors = {str(name).removeprefix("module."): _tensor(own) for name, own in named.items()}
    if not (found := {name: own for name, own in tensors.items() if own is not None}):
        raise ModelError(f"{path}: it holds no weights by name. Give the tool's own checkpoint.")
    return found


def _tensor(value: object) -> torch.Tensor | None:
    value = value[1] if isinstance(value, tuple) and len(value) == 2 else value  # Paddle's name
    value = value.values if isinstance(value, _Array) else value
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
        return torch.from_numpy(value.astype(np.float32))
    return value.detach().float() if isinstance(value, torch.Tensor) else None


def _cause(error: Exception, is_paddle: bool) -> str:
    _, is_object, rest = str(error).partition("GLOBAL ")
    if is_object and not (is_paddle and rest.startswith("torch")):
        return (
            f"it has a Python object, {rest.split()[0][:80]}, and loading that would run code. In "
            "its own tool, save the model's state dict alone."
        )
    kind = "Paddle's .pdparams" if is_paddle else "PyTorch's checkpoints"
    return f"it is damaged, or not one of {kind}, as this config's tool saves. Check both files."
