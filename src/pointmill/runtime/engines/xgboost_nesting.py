"""The depth of an XGBoost file. Treelite's parsers recurse, so a deep one kills the process."""

import re

import numpy as np

from pointmill.runtime.limits import DEEPEST, TOO_DEEP

_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_WIDTHS = dict(zip(b"ZTFiUCIlLdD", (0, 0, 0, 1, 1, 1, 2, 4, 8, 4, 8), strict=True))  # by marker
_OBJECT, _ARRAY = b"{["


def check_nesting(content: bytes) -> None:
    """Refuse, with a ValueError, JSON or UBJSON that is nested too deeply."""
    if content.startswith(b"{L"):
        try:
            _skip_value(content, 0, 1)
        except LookupError:
            raise ValueError("it is cut short or damaged") from None
        return
    steps = _STRING.sub(b"", content).translate(_STEPS, _ALL_BUT_BRACKETS)
    if np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0) > DEEPEST:
        raise ValueError(TOO_DEEP)


def _skip_value(content: bytes, start: int, depth: int) -> int:
    """The end of the UBJSON value at `start`."""
    marker, at = content[start], start + 1
    if marker in b"SH":
        return sum(_count(content, at))
    if marker not in (_OBJECT, _ARRAY):
        return at + _WIDTHS[marker]
    if depth > DEEPEST:
        raise ValueError(TOO_DEEP)
    if marker == _ARRAY and content.startswith(b"$", at):  # numbers of one type: $, type, #, count
        count, first = _count(content, at + 3)
        return first + count * max(_WIDTHS[content[at + 1]], 1)
    left = -1  # it ends with a bracket instead
    if content.startswith(b"#", at):
        left, at = _count(content, at + 1)
    while left:
        if left < 0 and content[at] in b"]}":
            return at + 1
        if marker == _OBJECT:
            at = sum(_count(content, at))  # the key
        at, left = _skip_value(content, at, depth + 1), left - 1
    return at


def _count(content: bytes, start: int) -> tuple[int, int]:
    """A length, and where it ends."""
    end = start + 1 + _WIDTHS[content[start]]
    return int.from_bytes(content[start + 1 : end], "big"), end
