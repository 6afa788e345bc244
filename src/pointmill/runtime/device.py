"""Where a network runs."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pointmill.errors import PointmillError

_NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")


@dataclass(frozen=True)
class Device:
    """A kind of processor and its number, as in `cuda:1`."""

    kind: Literal["auto", "cpu", "cuda", "opencl"]
    index: int = 0

    @classmethod
    def parse(cls, text: str | None) -> "Device":
        name = str(text or "auto").strip().lower()
        if name == "auto":
            return cls("auto")
        if name in ("cpu", "cpu:0"):
            return cls("cpu")
        if match := re.fullmatch(r"(cuda|gpu|opencl)(?::(\d+))?", name):
            return cls("opencl" if match[1] == "opencl" else "cuda", int(match[2] or 0))
        raise PointmillError(f"Unknown device {text!r}. Use auto, cpu, cuda or cuda:1.")

    def __str__(self) -> str:
        return self.kind if self.kind in ("auto", "cpu") else f"{self.kind}:{self.index}"


def nvidia_gpus() -> list[str]:
    """The models of the GPUs that NVIDIA's driver for Linux lists, unless the user hid them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    lines = (path.read_text().partition("\n")[0] for path in _NVIDIA_GPUS.glob("*/information"))
    return sorted(line.partition(":")[2].strip() for line in lines)
