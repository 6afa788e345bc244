"""Where a network runs."""

import re
from dataclasses import dataclass
from typing import Literal

from pointmill.errors import PointmillError


@dataclass(frozen=True)
class Device:
    kind: Literal["auto", "cpu", "cuda"]
    index: int = 0

    @classmethod
    def parse(cls, text: str | None) -> "Device":
        name = (text or "auto").strip().lower()
        if name == "auto":
            return cls("auto")
        if name == "cpu":
            return cls("cpu")
        if match := re.fullmatch(r"(?:cuda|gpu)(?::(\d+))?", name):
            return cls("cuda", int(match[1] or 0))
        raise PointmillError(f"Unknown device {text!r}. Use auto, cpu, cuda or cuda:1.")

    def __str__(self) -> str:
        return f"cuda:{self.index}" if self.kind == "cuda" else self.kind
