"""The header of a PCD file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from pointmill.formats.protocol import LONGEST_HEADER, DamageError, check_claims
from pointmill.formats.schema import distinct

_ENCODINGS = ("ascii", "binary", "binary_compressed")
_TYPES = {f"{kind}{size}" for kind in "IU" for size in "1248"} | {"F4", "F8"}
_KEYS = {"VERSION", "FIELDS", "SIZE", "TYPE", "COUNT", "WIDTH", "HEIGHT", "VIEWPOINT", "POINTS"}
_PADDING = "_"


def declare(types: Mapping[str, np.dtype]) -> dict[str, list[str]]:
    """The words that these fields add to each line of a header."""
    return {
        "FIELDS": list(types),
        "SIZE": [str(dtype.itemsize) for dtype in types.values()],
        "TYPE": [dtype.kind.upper() for dtype in types.values()],
        "COUNT": ["1"] * len(types),
    }


@dataclass(frozen=True)
class Header:
    """A parsed PCD header, with its original lines."""

    lines: list[bytes]
    encoding: str
    count: int
    dtype: np.dtype
    padding: list[str]  # fields that only fill a gap

    @classmethod
    def read(cls, stream: BinaryIO) -> "Header":
        lines, entries = [], dict[str, list[str]]()
        while "DATA" not in entries:
            lines.append(line := stream.readline(LONGEST_HEADER))
            if stream.tell() > LONGEST_HEADER:
                raise DamageError(f"its header is longer than {LONGEST_HEADER:,} bytes")
            key, *words = line.decode("utf-8-sig", "replace").split() or ["#"]
            if not key.startswith("#") and key.upper() not in {*_KEYS, "DATA"}:
                raise DamageError(f"line {len(lines)} is not part of a PCD header: {key[:40]!r}")
            if not line.endswith(b"\n"):
                raise DamageError("it is cut short inside its header")
            entries[key.upper()] = words
        encoding = " ".join(entries["DATA"]).lower()
        if encoding not in _ENCODINGS:
            raise DamageError(f"its DATA is {encoding[:40]!r}, not one of {', '.join(_ENCODINGS)}")

        stored, kinds = entries.get("FIELDS", []), entries.get("TYPE", [])
        sizes = _numbers(entries, "SIZE")
        counts = _numbers(entries, "COUNT") or [1] * len(stored)
        if not len(stored) == len(kinds) == len(sizes) == len(counts) or 0 in counts:
            raise DamageError("its FIELDS, SIZE, TYPE and COUNT do not agree")
        types = [f"{kind.upper()}{size}" for kind, size in zip(kinds, sizes, strict=True)]
        if unknown := set(types) - _TYPES:
            raise DamageError(f"it has a field of the unknown type {unknown.pop()[:40]}")
        check_claims(count := _count(entries), sum(counts))
        names = distinct(stored)
        padding = [name for name, given in zip(names, stored, strict=True) if given == _PADDING]
        fields = [
            (name, "<" + kind.lower(), (values,) if values > 1 else ())
            for name, kind, values in zip(names, types, counts, strict=True)
            if not (name in padding and encoding == "binary_compressed")
        ]
        return cls(lines, encoding, count, np.dtype(fields), padding)

    def with_fields(self, new: Mapping[str, np.dtype]) -> bytes:
        """The header's bytes, with these fields appended."""
        additions, lines = declare(new), []
        for line in self.lines:
            key, *_ = line.decode("utf-8-sig", "replace").upper().split() or [""]
            if new and key in additions:
                ending = line[len(line.rstrip(b"\r\n")) :]
                line = b" ".join([line.rstrip(), *map(str.encode, additions[key])]) + ending
            lines.append(line)
        return b"".join(lines)


def _numbers(entries: Mapping[str, list[str]], key: str) -> list[int]:
    words = entries.get(key, [])
    if not all(word.isdecimal() and len(word) < 20 for word in words):
        raise DamageError(f"its {key} is not made of whole numbers")
    return list(map(int, words))


def _count(entries: Mapping[str, list[str]]) -> int:
    """The number of points. Old files have POINTS alone, or WIDTH alone."""
    points, width, height = (_numbers(entries, key) for key in ("POINTS", "WIDTH", "HEIGHT"))
    grid = [math.prod(width + height)] if width else []
    counts = {*points, *grid}
    if len(counts) != 1 or max(map(len, (points, width, height))) > 1:
        raise DamageError("its POINTS, WIDTH and HEIGHT do not agree")
    return counts.pop()
