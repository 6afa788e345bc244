"""The kind of machine that timings are taken on."""

import os
import platform
import re
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")
_INT8_FLAGS = {  # the best first
    "amx_int8": "AMX",
    "avx512_vnni": "AVX-512 VNNI",
    "avx_vnni": "AVX-VNNI",
    "avx512bw": "AVX-512 without VNNI",
    "avx2": "AVX2 without VNNI",
    "i8mm": "Arm's I8MM",
    "asimddp": "Arm's dot product",
}


def integer_instructions() -> str:
    """The name of the best instructions that this processor has for int8."""
    flags = _first_core().split()
    names = (name for flag, name in _INT8_FLAGS.items() if flag in flags)
    return next(names, "unknown instructions")


def machine_kind() -> list[object]:
    """What identifies this kind of machine in the timing cache.

    The host's name changes with every container, so it counts only where nothing else tells.
    """
    kind = re.findall(r"^(?:model|flags|Features|CPU part).*", _first_core(), re.MULTILINE)
    gpus = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    models = [path.read_text().partition("\n")[0] for path in gpus]
    return [platform.system(), platform.machine(), os.cpu_count(), kind or platform.node(), models]


def _first_core() -> str:
    return _CPU_INFO.read_text().partition("\n\n")[0] if _CPU_INFO.exists() else ""
