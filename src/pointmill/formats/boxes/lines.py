"""Reading the lines and numbers of small text files, such as labels and split lists."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from pointmill.decoding import read_text
from pointmill.errors import FormatError
from pointmill.formats.numbers import AmbiguousNumberError, is_number, parse_columns, parse_number
from pointmill.formats.quoting import QuoteError, line_count, whole_rows

is_comment = re.compile(r"#(?!N/A|[A-Z/0]+[!?])").match  # not a spreadsheet's `#REF!`
_is_empty = re.compile(r'[\s,;|"\x1a]*').fullmatch


def read_lines(path: Path, *, comments: bool = False) -> list[tuple[int, str]]:
    """The lines that are not empty, with their numbers. A quoted line break ends none."""
    lines, number = [], 1
    try:
        for row in whole_rows(io.StringIO(read_text(path))):
            line = row.strip(" \n")  # a tab at either end stands beside an empty cell
            if not _is_empty(line) and (comments or not is_comment(line.lstrip())):
                lines.append((number, line))
            number += line_count(row)
    except QuoteError as error:
        raise FormatError(f"{path}: {error}.") from None
    return lines


def numbers_in(words: Sequence[str], path: Path, line: int) -> list[float]:
    """Parse the space-separated words of one line as finite numbers."""
    values = [parse_number(word, thousands=False) for word in words]
    finite = [value for value in values if value is not None and math.isfinite(value)]
    if len(finite) == len(words):  # as programs write them, which is far quicker to read
        return finite
    names = [f"value {place}" for place in range(1, len(words) + 1)]
    return table_numbers({line: words}, names, path, None, names)[0]


def table_numbers(
    rows: Mapping[int, Sequence[str]],
    names: Sequence[str],
    path: Path,
    separator: str | None,
    lengths: Sequence[str],
) -> list[list[float]]:
    """Parse rows of cells, keyed by line number, as finite numbers. None may be missing."""
    columns = {name: [cells[at] for cells in rows.values()] for at, name in enumerate(names)}
    try:
        values = parse_columns(columns, separator, lengths)
    except AmbiguousNumberError as error:
        raise FormatError(f"{path}, line {list(rows)[error.row]}: it {error}.") from None
    table = []
    for (line, cells), row in zip(rows.items(), zip(*values.values(), strict=True), strict=True):
        for cell, value in zip(cells, row, strict=True):
            if value is None or not math.isfinite(value):
                hint = (
                    ", with one decimal mark in all numbers"
                    if value is None and is_number(cell)
                    else ""
                )
                raise FormatError(
                    f"{path}, line {line}: {cell[:40]!r} is not a number. Correct that line{hint}."
                )
        table.append(list(row))
    return table


def listed_frames(root: Path, split: str) -> list[str] | None:
    """The frame names in the split's file under `ImageSets`, if there is one."""
    path = root / "ImageSets" / f"{split}.txt"
    if not path.is_file():
        return None
    return list(dict.fromkeys(line.strip() for _, line in read_lines(path)))
