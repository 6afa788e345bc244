"""The header of a PLY file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from pointmill.cloud import RESULT_FIELDS
from pointmill.formats.protocol import LONGEST_HEADER, DamageError, check_claims
from pointmill.formats.schema import distinct

_ORDERS = {"ascii": None, "binary_little_endian": "<", "binary_big_endian": ">"}
_NAMES = {"i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort", "i4": "int", "u4": "uint"}
_NAMES |= {"f4": "float", "f8": "double"}
_TYPES = {name: code for code, name in _NAMES.items()}
_TYPES |= {np.dtype(code).name: code for code in (*_NAMES, "i8", "u8")}


def declare(name: str, dtype: np.dtype) -> str:
    """A property's header line. Results get `scalar_`, so that CloudCompare loads them unasked."""
    prefix = "scalar_" if name in RESULT_FIELDS else ""
    return f"property {_NAMES[dtype.str[1:]]} {prefix}{name}"


@dataclass(frozen=True)
class Property:
    name: str
    dtype: np.dtype
    length: np.dtype | None  # the type of the length that starts a list
    line: int  # its index in the header


@dataclass(frozen=True)
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)

    @property
    def has_lists(self) -> bool:
        return any(p.length is not None for p in self.properties)

    @property
    def dtype(self) -> np.dtype:
        """The record type of the properties that are not lists."""
        scalars = [p for p in self.properties if p.length is None]
        names = distinct(p.name for p in scalars)
        return np.dtype([(name, p.dtype) for name, p in zip(names, scalars, strict=True)])


@dataclass(frozen=True)
class Header:
    """A parsed PLY header, with its original lines."""

    lines: list[bytes]
    order: str | None  # None for ASCII
    elements: list[Element]
    vertex: Element

    @classmethod
    def read(cls, stream: BinaryIO) -> "Header":
        lines = [stream.readline(16)]
        if lines[0].removeprefix(b"\xef\xbb\xbf").strip().lower() != b"ply":
            raise DamageError("it does not start with `ply`, so it is not a PLY file")
        form, elements = None, list[Element]()
        while True:
            lines.append(line := stream.readline(LONGEST_HEADER))
            if stream.tell() > LONGEST_HEADER:
                raise DamageError(f"its header is longer than {LONGEST_HEADER:,} bytes")
            order, place = _ORDERS.get(form or "ascii") or "=", len(lines) - 1
            match line.decode(errors="replace").split():
                case ["end_header"] if form:
                    break
                case _ if not line.endswith(b"\n"):
                    raise DamageError("it is cut short inside its header")
                case [] | ["comment" | "obj_info", *_]:
                    pass
                case ["format", name, _] if name in _ORDERS and not form:
                    form = name
                case ["element", name, count] if form and count.isdecimal() and len(count) < 20:
                    elements.append(Element(name, int(count)))
                case ["property", "list", length, kind, name] if elements and (
                    _TYPES.get(length, "f")[0] != "f" and kind in _TYPES
                ):
                    types = np.dtype(order + _TYPES[kind]), np.dtype(order + _TYPES[length])
                    elements[-1].properties.append(Property(name, *types, place))
                case ["property", kind, *words] if elements and words and kind in _TYPES:
                    dtype = np.dtype(order + _TYPES[kind])
                    elements[-1].properties.append(Property(" ".join(words), dtype, None, place))
                case words:
                    text = " ".join(words)[:60]
                    raise DamageError(f"line {len(lines)} of its header makes no sense: {text!r}")
        for element in elements:
            check_claims(element.count, len(element.properties))
        vertex = next((e for e in elements if e.name.lower() in ("vertex", "vertices")), None)
        if vertex is None:
            raise DamageError("it has no vertex element")
        return cls(lines, _ORDERS[form], elements, vertex)

    def with_properties(self, new: Mapping[str, np.dtype]) -> bytes:
        """The header's bytes, with these vertex properties after the old ones and before lists."""
        lines, properties = self.lines, self.vertex.properties
        ending = b"\r\n" if lines[0].endswith(b"\r\n") else b"\n"
        lists = [p.line for p in properties if p.length is not None]
        end = properties[-1].line + 1
        return b"".join(
            [
                *(line for index, line in enumerate(lines[:end]) if index not in lists),
                *(declare(name, dtype).encode() + ending for name, dtype in new.items()),
                *(lines[index] for index in lists),
                *lines[end:],
            ]
        )
