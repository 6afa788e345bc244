"""Where a network runs."""

import re
from dataclasses import dataclass
from typing import Literal

from pointmill.errors import PointmillError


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
