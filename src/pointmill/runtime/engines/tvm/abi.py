"""Calling the kernels of a library from TVM's Relay compiler, and serving what they call back."""

import ctypes
import threading
from collections.abc import Sequence
from contextlib import suppress
from ctypes import CFUNCTYPE, c_char_p, c_int, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from pathlib import Path

import numpy as np

CPU = 1  # DLPack's number for the device
KINDS = "iuf"  # by DLPack's type code

_TENSOR_HANDLE = 7  # TVM's code for the type of an argument
_ALIGNMENT = 128


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )


class _ParallelGroupEnv(ctypes.Structure):
    _fields_ = (("barrier", c_void_p), ("tasks", c_int))


_Task = CFUNCTYPE(c_int, c_int, ctypes.POINTER(_ParallelGroupEnv), c_void_p)
_last = threading.local()
_workspaces: dict[int, np.ndarray] = {}


def aligned(size: int) -> np.ndarray:
    """Zeroed bytes, at an address that vector instructions accept."""
    block = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def _note_error(message: bytes) -> None:
    _last.error = message.decode(errors="replace")


def _allocate(device: int, number: int, size: int, code: int, bits: int) -> int:
    block = aligned(max(size, 1))
    _workspaces[block.ctypes.data] = block
    return int(block.ctypes.data)


def _free(device: int, number: int, address: int) -> int:
    return 0 if _workspaces.pop(address, None) is not None else -1


def _lack_runtime() -> int:
    _last.error = "a kernel calls into TVM's own runtime, as those for a GPU or for BLAS do"
    return -1


# The library has a pointer of each name, which its loader must fill. Parallel loops get one task.
_SERVICES = {
    "__TVMAPISetLastError": CFUNCTYPE(None, c_char_p)(_note_error),
    "__TVMBackendAllocWorkspace": CFUNCTYPE(c_void_p, c_int, c_int, c_uint64, c_int, c_int)(
        _allocate
    ),
    "__TVMBackendFreeWorkspace": CFUNCTYPE(c_int, c_int, c_int, c_void_p)(_free),
    "__TVMBackendParallelLaunch": CFUNCTYPE(c_int, _Task, c_void_p, c_int)(
        lambda task, closure, _: task(0, _ParallelGroupEnv(None, 1), closure)
    ),
    "__TVMBackendParallelBarrier": CFUNCTYPE(c_int)(lambda: 0),
    "__TVMBackendGetFuncFromEnv": CFUNCTYPE(c_int)(_lack_runtime),
    "__TVMFuncCall": CFUNCTYPE(c_int)(_lack_runtime),
}


def load_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path.absolute()))
    for name, service in _SERVICES.items():
        with suppress(ValueError):  # it has only those that it uses
            c_void_p.in_dll(library, name).value = ctypes.cast(service, c_void_p).value
    return library


class Call:
    """One kernel with its arguments, the inputs and then the outputs, ready to run many times."""

    def __init__(self, library: ctypes.CDLL, name: str, arrays: Sequence[np.ndarray]) -> None:
        self._name, self._kernel = name, library[name]
        self._kept = arrays, (tensors := list(map(_describe, arrays)))
        values = (c_void_p * len(arrays))(*map(ctypes.addressof, tensors))
        codes = (c_int * len(arrays))(*[_TENSOR_HANDLE] * len(arrays))
        result, result_code = ctypes.pointer(c_int64()), ctypes.pointer(c_int())
        self._arguments = values, codes, len(arrays), result, result_code, None

    def __call__(self) -> None:
        if self._kernel(*self._arguments):
            raise RuntimeError(f"{self._name}: {getattr(_last, 'error', 'it gave no reason')}")


def _describe(array: np.ndarray) -> _DLTensor:
    """Describe an array as a `DLTensor`.

    Relay's booleans are unsigned numbers of one bit.
    """
    kind, bits = ("u", 1) if array.dtype == bool else (array.dtype.kind, 8 * array.itemsize)
    shape = (c_int64 * array.ndim)(*array.shape)
    return _DLTensor(array.ctypes.data, CPU, 0, array.ndim, KINDS.index(kind), bits, 1, shape)
