"""Keeping engines off the network, and their side effects out of the user's program."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# The libraries read these once, when they are imported. The first three keep them off the network.
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NO_GCE_CHECK": "true",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GLOG_minloglevel": "3",
}
_THREADS = "OMP_NUM_THREADS"
STDOUT, STDERR = 1, 2


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the warnings and undo the logging that libraries set up as they load.

    Paddle limits all others to one thread, and TVM hooks uncaught errors to end child processes.
    """
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    root, had_limit = logging.getLogger(), _THREADS in os.environ
    handlers, level, hook = root.handlers[:], root.level, sys.excepthook
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
        sys.excepthook = hook
        if not had_limit:
            os.environ.pop(_THREADS, None)


@contextmanager
def muted(descriptor: int) -> Iterator[None]:
    """Mute native code that prints what no setting turns off. It mutes every thread."""
    original, nowhere = os.dup(descriptor), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, descriptor)
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)
        os.close(nowhere)
