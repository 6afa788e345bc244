"""The one way in which kernels are compiled."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])


def kernel(function: F) -> F:
    """Compile on first use, keep the machine code on disk, and run without the GIL.

    The cache notices changes to a kernel's own file only, so kernels call none in other files.
    """
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
