"""The `kernel` decorator, through which every Numba function is compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from pointmill.geometry.kernel_cache import KernelCache, kernel_folder
from pointmill.progress import log
from pointmill.threads import call_interruptibly

F = TypeVar("F", bound=Callable[..., object])


class _FirstCompilation(event.Listener):
    """Logs why the first run is slow. Numba sends no event for a kernel that it finds on disk."""

    logged = False

    def on_start(self, started: event.Event) -> None:
        if not self.logged and started.data["dispatcher"].py_func.__module__.startswith(
            "pointmill"
        ):
            self.logged = True
            remedy = "To do it only once, set POINTMILL_CACHE to a folder of your own."
            later = "Later runs skip this." if kernel_folder() else remedy
            log.info("Compiling kernels for this machine. %s", later)

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _FirstCompilation())


def kernel(function: F) -> F:
    """Compile on first use, keep the machine code on disk, and run without the GIL.

    The cache notices changes to a kernel's own file only, so kernels call none in other files.
    """
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy")(function)
    if dispatcher is function:  # NUMBA_DISABLE_JIT is set
        return function
    if kernel_folder():
        dispatcher._cache = KernelCache(function)
    # A compiler cannot be stopped, and its callbacks swallow KeyboardInterrupt.
    dispatcher._compile_for_args = partial(call_interruptibly, dispatcher._compile_for_args)
    return cast(F, dispatcher)
