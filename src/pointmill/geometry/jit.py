"""The one way in which kernels are compiled."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
from numba.core import event

from pointmill.progress import log

F = TypeVar("F", bound=Callable[..., object])


class _FirstCompilation(event.Listener):
    """Explains the wait. Numba sends no event for a kernel that it finds on disk."""

    told = False

    def on_start(self, started: event.Event) -> None:
        if not self.told and started.data["dispatcher"].py_func.__module__.startswith("pointmill"):
            self.told = True
            log.info("Compiling kernels for this machine. Later runs skip this.")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _FirstCompilation())


def kernel(function: F) -> F:
    """Compile on first use, keep the machine code on disk, and run without the GIL.

    The cache notices changes to a kernel's own file only, so kernels call none in other files.
    """
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
