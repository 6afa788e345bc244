"""Compiling kernels in a second process, so that a first run waits for about half of them.

Numba compiles on one thread. While prediction compiles the kernels that it needs first, this
process puts the later ones into the cache.
"""

import gc
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from pointmill.formats.las.class_layer import encode_classes
from pointmill.geometry import jit
from pointmill.geometry.context import drops
from pointmill.geometry.heights import local_heights
from pointmill.geometry.tin import Tin
from pointmill.geometry.voxels import coarsen, voxelize


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """Start that process if a kernel has to be compiled in the block, and end it with the block."""

    def start() -> None:
        with suppress(OSError):
            command, nowhere = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
            helper = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere)
            stack.callback(helper.wait)
            stack.callback(helper.kill)

    with ExitStack() as stack:
        if jit.kernel_folder():
            jit.on_first_compilation.append(start)
            stack.callback(jit.on_first_compilation.remove, start)
        yield


def _run_kernels() -> None:
    xyz = np.eye(3, dtype=np.float32)
    drops(np.zeros((40, 40)), 1)
    local_heights(xyz, (1.0,), np.zeros(3, bool))
    Tin(xyz.astype(np.float64)).heights(xyz.astype(np.float64))
    coarsen(voxelize(xyz, 1.0))
    encode_classes(np.eye(3, dtype=np.uint8))


if __name__ == "__main__":
    gc.disable()
    _run_kernels()
