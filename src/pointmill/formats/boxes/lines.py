"""Small text files, line by line."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

from pointmill.errors import FormatError, reading_path

is_comment = re.compile(r"#(?!N/A|[A-Z/0]+[!?])").match  # not a spreadsheet's `#REF!`


def read_text(path: Path) -> str:
    with reading_path(path):
        content = path.read_bytes()
    return content.decode(json.detect_encoding(content), "replace")


def read_lines(path: Path, *, comments: bool = False) -> list[tuple[int, str]]:
    """Those that are not empty, with their numbers."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    filled = [(number, line) for number, line in lines if line.strip(",;\t ")]
    return [(number, line) for number, line in filled if comments or not is_comment(line)]


def numbers_in(words: Sequence[str], path: Path, line: int) -> list[float]:
    values = list(map(number_of, words))
    if not math.isfinite(sum(values)):
        word = next((w for w, v in zip(words, values, strict=True) if not math.isfinite(v)), "")
        raise FormatError(f"{path}, line {line}: {word!r} is not a number. Correct that line.")
    return values


def number_of(word: str) -> float:
    """NaN for a word that is none. It may have a decimal comma."""
    try:
        return float(word.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def listed_frames(root: Path, split: str) -> list[str] | None:
    """Those in the split's file under `ImageSets`, if there is one."""
    path = root / "ImageSets" / f"{split}.txt"
    return list(dict.fromkeys(line for _, line in read_lines(path))) if path.is_file() else None
