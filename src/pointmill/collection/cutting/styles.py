"""The options that say how points are written: the format, the version of LAS and the codes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pointmill.errors import PointmillError
from pointmill.formats.las.layout import VERSIONS
from pointmill.formats.table import RESULT_FORMATS

CodeMap = str | Mapping[int, int] | None


@dataclass(frozen=True)
class Style:
    format: str | None = None  # one of `RESULT_FORMATS`; or else LAZ, or LAS for files that were
    minor: int | None = None  # of the version
    codes: bytes | None = None  # the new one for each of the 256

    @classmethod
    def of(cls, format: str | None, las_version: str | float | None, map_codes: CodeMap) -> "Style":
        style = cls(parse_format(format), parse_version(las_version), parse_code_map(map_codes))
        if style.minor and style.format not in (None, "las", "laz", *["copc"] * (style.minor == 4)):
            raise PointmillError(
                f"--format {style.format} is not LAS {las_version}. Leave out one of the two."
            )
        return style

    @property
    def changes_points(self) -> bool:
        return bool(self.minor or self.codes)

    def mapped(self, counts: np.ndarray) -> np.ndarray:
        """Counts by code, under the new codes."""
        if not self.codes:
            return counts
        return np.bincount(np.frombuffer(self.codes, np.uint8), counts, 256).astype(np.int64)


def parse_format(given: str | None) -> str | None:
    if given is not None and (given := given.lower().lstrip(".")) not in RESULT_FORMATS:
        raise PointmillError(f"Unknown format {given!r}. Use {', '.join(RESULT_FORMATS)}.")
    return given


def parse_version(given: str | float | None) -> int | None:
    version = str(given).strip().replace(",", ".")
    if given is not None and version not in VERSIONS:
        raise PointmillError(f"Cannot write LAS {given}. Give {', '.join(VERSIONS)}.")
    return VERSIONS.get(version)


def parse_code_map(given: CodeMap) -> bytes | None:
    """All pairs apply at once, so `2=6,6=2` swaps two codes."""
    if given is None:
        return None
    text = given if isinstance(given, str) else ",".join(f"{a}={b}" for a, b in given.items())
    table, named = bytearray(range(256)), dict[int, int]()
    for pair in re.split(r"[,;\s]+", re.sub(r"\s*[=:]\s*", "=", text).strip(" ,;")):
        match = re.fullmatch(r"(\d{1,3})=(\d{1,3})", pair)
        old, new = map(int, match.groups()) if match else (256, 256)
        if max(old, new) > 255 or named.setdefault(old, new) != new:
            raise PointmillError(
                f"Cannot map the codes {text!r}. Give OLD=NEW once for each, from 0 to 255, as in "
                "5=3,14=13."
            )
        table[old] = new
    return bytes(table)
