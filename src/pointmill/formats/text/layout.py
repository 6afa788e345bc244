"""Finding the table in a text file: its separator, its decimal mark, its header and first row."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pointmill.formats.protocol import check_claims
from pointmill.formats.rows import Dialect, is_filler
from pointmill.formats.schema import distinct, find_axes, is_known, plain

SAMPLE_LINES = 300

_SEPARATORS = (";", "\t", ",", "|", None)
_DIALECTS = [Dialect(separator, mark) for separator in _SEPARATORS for mark in ".,"]
_XYZ, _RGB = ["x", "y", "z"], ["red", "green", "blue"]
_PTS = {4: ["intensity"], 6: _RGB, 7: ["intensity", *_RGB]}  # by the number of columns
_NAME_THEM = "Name every column with --columns, as in --columns id,x,y,z,intensity."

is_count = re.compile(r"\s*(\d{1,15})[\s,;]*$").match


class LayoutError(Exception):
    """The message has the cause and the remedy."""


class NoTableError(LayoutError):
    """Text of some other kind."""


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    dtype: np.dtype  # float64 or object for each column
    hidden: list[str]  # columns with no name and no values, as a separator at the end leaves
    start: int  # the number of lines above the first row
    header: int | None  # the index of the line with the names
    counted: int | None  # the number of points, if a line above the rows gives it
    guessed: bool  # whether columns after z had to go without names

    @classmethod
    def find(cls, lines: Sequence[str], columns: Sequence[str] | None, pts: bool) -> "Layout":
        """From the first lines of a file, and the names that the user gave."""
        header, names, spaced = _find_header(lines)
        below = 0 if header is None else header + 1
        dialect = _best_dialect(lines[below:], len(names)) or spaced
        if dialect is None:
            raise NoTableError(
                f"its first {SAMPLE_LINES} lines have no header with x, y and z, and no row of "
                "three plain numbers. Give one point in each row, without thousands separators."
            )
        start = _first_row(lines, below, dialect, named=header is not None)
        body = [line for line in lines[start:] if not (is_filler(line) or is_count(line))]
        rows = [dialect.cells(line) for line in body]
        width = _usual_width(rows) or len(columns or names)
        check_claims(0, width)
        rows = [row for row in rows if len(row) == width]
        cells = [[row[column] for row in rows] for column in range(width)]
        numbers = [list(map(dialect.number, column)) for column in cells]

        if header is None:
            header, names = _other_header(lines[:start], dialect, width)
        guessed = not (columns or names)
        if columns:
            names = _fit(list(columns), cells, "--columns names")
        elif names:
            names = _fit(names, cells, f"line {header + 1} names")  # type: ignore[operator]
        else:
            names = _guess_names(numbers, pts)
        unnamed = [not name and not any(column) for name, column in zip(names, cells, strict=True)]
        guessed &= sum(not name for name in names) > sum(unnamed)
        names = distinct(names)
        if (axes := find_axes(names)) is None:
            raise LayoutError(f"its columns ({', '.join(names[:12])}) lack x, y or z. {_NAME_THEM}")
        kinds = [_kind(name, found, axes) for name, found in zip(names, numbers, strict=True)]
        counts = [int(found[1]) for line in lines[:start] if (found := is_count(line))]
        return cls(
            dialect,
            np.dtype(list(zip(names, kinds, strict=True))),
            [name for name, hide in zip(names, unnamed, strict=True) if hide],
            start,
            header,
            counts[-1] if counts else None,
            guessed,
        )


def header_cells(line: str, dialect: Dialect) -> list[str]:
    """CloudCompare starts its header with `//`, and NumPy with `#`."""
    line = re.sub(r"^ *(?://|#) *", "", line)
    return dialect.cells(line if dialect.separator else re.sub(r" +(?=[(\[])", "", line))


def _find_header(lines: Sequence[str]) -> tuple[int | None, list[str], Dialect | None]:
    """The last line to name x, y and z before any row follows; a title may name them too."""
    found: tuple[int | None, list[str], Dialect | None] = None, [], None
    for index, line in enumerate(lines):
        for dialect in map(Dialect, _SEPARATORS):
            names = header_cells(line, dialect)
            if find_axes(names) and not _numbers_in(names, dialect):
                found = index, names, dialect
                break
        row = not is_filler(line) and any(_is_row(d.cells(line), d, 0.75) for d in _DIALECTS)
        if row and found[0] is not None:
            break
    return found


def _numbers_in(cells: Sequence[str], dialect: Dialect) -> int:
    return sum(bool(cell) and dialect.number(cell) is not None for cell in cells)


def _is_row(cells: Sequence[str], dialect: Dialect, share: float = 0) -> bool:
    return _numbers_in(cells, dialect) >= max(3, share * sum(map(bool, cells)))


def _usual_width(rows: Sequence[Sequence[str]]) -> int:
    widths = Counter(map(len, reversed(rows))).most_common(1)
    return widths[0][0] if widths else 0


def _best_dialect(lines: Sequence[str], named: int) -> Dialect | None:
    """The one that finds the most rows of one width, fits the header, and leaves the least text."""

    def merit(dialect: Dialect) -> tuple[int, bool, int]:
        rows = [dialect.cells(line) for line in lines if not is_filler(line)]
        rows = [row for row in rows if _is_row(row, dialect)]
        width = _usual_width(rows)
        numbers = [_numbers_in(row, dialect) for row in rows if len(row) == width]
        return len(numbers), width == named, sum(numbers) - width * len(numbers)

    best = max(_DIALECTS, key=merit)
    return best if merit(best)[0] else None


def _first_row(lines: Sequence[str], start: int, dialect: Dialect, named: bool) -> int:
    """A line that might be a faulty row counts as one, so that it is reported and not lost."""
    for index, line in enumerate(lines[start:], start):
        if is_filler(line) or is_count(line):
            continue
        cells = dialect.cells(line)
        if named and (re.search(r"\d", line) or _is_row(cells, dialect)):
            return index  # else it has the units, or more words about the columns
        rest = [dialect.cells(later) for later in lines[index + 1 : index + 6] if later.strip()]
        alike = _numbers_in(cells, dialect) >= 2 and len(cells) == _usual_width(rest)
        numeric = _numbers_in(cells, dialect) == sum(map(bool, cells)) >= 2
        if not named and (alike or numeric or (not rest and _is_row(cells, dialect))):
            return index
    return len(lines)


def _other_header(
    above: Sequence[str], dialect: Dialect, width: int
) -> tuple[int | None, list[str]]:
    """A line of as many words as there are columns, whatever they say."""
    for index in reversed(range(len(above))):
        if above[index].strip() and not is_count(above[index]):
            names = header_cells(above[index], dialect)
            comment = dialect.separator is None and above[index].lstrip().startswith("#")
            fits = len(names) == width and sum(map(bool, names)) >= 3 and not comment
            return (index, names) if fits else (None, [])
    return None, []


def _fit(names: list[str], cells: Sequence[Sequence[str]], owner: str) -> list[str]:
    """A separator at the end of either the header or the rows makes no difference."""
    width = len(cells)
    if any(names[width:]) or any(map(any, cells[len(names) :])):
        raise LayoutError(
            f"{owner} {len(names)} columns, but its rows have {width}. If commas both separate "
            f"values and stand inside them, save it with semicolons. Otherwise: {_NAME_THEM}"
        )
    return (names + [""] * width)[:width]


def _guess_names(numbers: Sequence[Sequence[float | None]], pts: bool) -> list[str]:
    def whole(column: Sequence[float | None]) -> bool:
        return all(value is not None and value % 1 == 0 for value in column)

    def colour(column: Sequence[float | None]) -> bool:
        return whole(column) and min(column) >= 0 and 31 < max(column) < 256  # type: ignore[type-var, operator]

    width = len(numbers)
    if width < 3 or any(all(value is None for value in column) for column in numbers[:3]):
        raise LayoutError(f"it has no header, and does not start with three numbers. {_NAME_THEM}")
    if width > 3 and not pts and whole(numbers[0]) and not all(map(whole, numbers[1:4])):
        rising = np.diff(np.array(numbers[0]))
        if (rising > 0).all() and not (whole(numbers[1]) and whole(numbers[2])):
            raise LayoutError(
                f"it has no header, and its first column may be x or a point number. {_NAME_THEM}"
            )
    if (pts and width in _PTS) or (width == 6 and all(map(colour, numbers[3:]))):
        return _XYZ + _PTS[width]
    return _XYZ + [""] * (width - 3)


def _kind(name: str, numbers: Sequence[float | None], axes: Sequence[str]) -> str:
    """A column is text if it has some, unless it is one that we rely on and mostly numbers."""
    words = sum(value is None for value in numbers)
    some = any(value is not None and not math.isnan(value) for value in numbers)
    relied_on = name in axes or (is_known(name) and (some or plain(name) == "intensity"))
    return "O" if words and not relied_on else "f8"
