"""Compiling Numba kernels, and caching them safely."""

import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, config, event, serialize

from pointmill import __version__
from pointmill.cache import cache_root, private_folder
from pointmill.progress import log
from pointmill.threads import call_interruptibly

# Numba's cache of machine code, in a private folder, with damaged entries compiled again.


@cache
def kernel_folder() -> Path | None:
    """The folder for compiled kernels: the first that this user, and nobody else, can write to."""
    return next(filter(None, map(private_folder, _candidate_folders())), None)


def _candidate_folders() -> Iterator[Path]:
    if named := getattr(config, "CACHE_DIR", None):  # NUMBA_CACHE_DIR
        yield Path(named, "pointmill")
    yield Path(__file__).parent / "__pycache__/kernels"
    with suppress(RuntimeError):  # a user with no home
        yield cache_root() / "kernels"
    with suppress(OSError):
        user = os.geteuid() if os.name == "posix" else ""
        yield Path(tempfile.gettempdir(), f"pointmill-kernels{user}")


class _Locator(caching._CacheLocator):
    def __init__(self, function: Callable[..., object], file: str) -> None:
        self._line, self._py_file = function.__code__.co_firstlineno, file

    @classmethod
    def from_function(cls, function: Callable[..., object], file: str) -> "_Locator":
        return cls(function, file)

    def get_cache_path(self) -> str:
        return str(kernel_folder())

    def ensure_cache_path(self) -> None:
        if not private_folder(Path(self.get_cache_path())):  # a cleaner may have removed it
            raise PermissionError(self.get_cache_path())

    def get_source_stamp(self) -> bytes:
        return hashlib.sha256(Path(self._py_file).read_bytes()).digest()

    def get_disambiguator(self) -> str:
        return f"{self._line}-{__version__}"


class _Storage(caching.CompileResultCacheImpl):
    _locator_classes = [_Locator]  # noqa: RUF012


class _CheckedFiles(caching.IndexDataCacheFile):
    """Cache files with a checksum on each entry, since damaged machine code kills the process.

    An entry also has its key: two processes that save at once can give two entries one file.
    """

    def load(self, key: object) -> Any:
        if not private_folder(Path(self._cache_path)):
            return None
        with suppress(Exception):  # a damaged pickle can raise anything
            saved_key, checksum, content = super().load(key)
            if saved_key == key and checksum == hashlib.sha256(content).digest():
                return pickle.loads(content)
        return None

    def save(self, key: object, data: object) -> None:
        content = serialize.dumps(data)
        entry = key, hashlib.sha256(content).digest(), content
        try:
            super().save(key, entry)
        except Exception:  # the index is damaged
            self.flush()
            super().save(key, entry)


class KernelCache(caching.FunctionCache):
    """The on-disk cache of one kernel."""

    _impl_class = _Storage

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: object, compiled: object) -> None:
        with suppress(OSError):  # a full disk only costs another compilation
            super().save_overload(signature, compiled)


# The `kernel` decorator, through which every Numba function is compiled.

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
