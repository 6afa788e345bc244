"""Finding the table in a text file: its separator, its decimal mark, its header and first row."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pointmill.formats.protocol import check_claims
from pointmill.formats.rows import Dialect, is_filler
from pointmill.formats.schema import distinct, find_axes
from pointmill.formats.text.columns import (
    NAME_THEM,
    LayoutError,
    fit_names,
    guess_names,
    kind_of,
    may_be_thousands,
)

SAMPLE_LINES = 300

_SEPARATORS = (";", "\t", ",", "|", None)
_DIALECTS = [Dialect(separator, mark) for separator in _SEPARATORS for mark in ".,"]
_UNNAMED = (
    "no header, so the first three columns are taken as x, y and z, and the others go unused. "
    "Name them with --columns."
)
_DECIMAL_COMMAS = "its commas are taken as decimal marks. If they mark thousands, remove them."

_starts_with_figures = re.compile(
    r'(?:[^\s,;|]*+[\s,;|]++){0,2}(?:"?[-+\N{MINUS SIGN}.]*\d[\d.eE+-]*+"?(?:[\s,;|]++|$)){3}'
).match
is_count = re.compile(r"\s*(\d{1,15})[\s,;]*$").match


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    dtype: np.dtype  # float64 or object for each column
    hidden: list[str]  # columns with no name and no values, as a separator at the end leaves
    start: int  # the number of lines above the first row
    header: int | None  # the index of the line that heads the columns
    own_names: bool  # whether the names are those of that line
    units: dict[str, str]  # the cells of a row between the header and the points, by column
    counted: int | None  # the number of points, if a line above the rows gives it
    assumptions: list[str]

    @classmethod
    def find(cls, lines: Sequence[str], columns: Sequence[str] | None, pts: bool) -> "Layout":
        """From the first lines of a file, and the names that the user gave."""
        if lines and lines[0].lower().startswith("ncols"):
            raise LayoutError("it is an Esri grid, not a list of points. Export it as XYZ.")
        header, names, spaced = _find_header(lines)
        below = 0 if header is None else header + 1
        dialect = _best_dialect(lines[below:], len(names)) or spaced
        if dialect is None:
            raise LayoutError(
                f"its first {SAMPLE_LINES} lines have no header with x, y and z, and no row of "
                "three plain numbers. Give one point in each row, without thousands separators."
            )
        start = _first_row(lines, below, dialect, named=header is not None)
        index = None if names else _numbered_header(lines[start:], dialect)
        if index is not None:
            header, start = start, start + 1
        cells = _columns(lines[start:], dialect, len(columns or names))
        if header is None:
            header, names = _other_header(lines[:start], dialect, len(cells))

        own_names, guessed = bool(names and not columns), not (columns or names)
        if columns:
            names = fit_names(list(columns), cells, "--columns names")
        elif names:
            names = fit_names(names, cells, f"line {header + 1} names")  # type: ignore[operator]
        else:
            names = (index or []) + guess_names(cells[len(index or []) :], dialect, pts)
        unnamed = [not name and not any(column) for name, column in zip(names, cells, strict=True)]
        assumptions = [_UNNAMED] * (guessed and sum(not name for name in names) > sum(unnamed))
        assumptions += [_DECIMAL_COMMAS] * (dialect.decimal == "," and may_be_thousands(cells))
        names = distinct(names)
        if (axes := find_axes(names)) is None:
            raise LayoutError(f"its columns ({', '.join(names[:12])}) lack x, y or z. {NAME_THEM}")
        kinds = [kind_of(n, column, dialect, axes) for n, column in zip(names, cells, strict=True)]
        between = [] if header is None else lines[header + 1 : start]
        remarks = next((header_cells(line, dialect) for line in between if line.strip()), [])
        counts = [int(found[1]) for line in lines[:start] if (found := is_count(line))]
        return cls(
            dialect,
            np.dtype(list(zip(names, kinds, strict=True))),
            [name for name, hide in zip(names, unnamed, strict=True) if hide],
            start,
            header,
            own_names,
            dict(zip(names, remarks, strict=False)),
            counts[-1] if counts else None,
            assumptions,
        )


def looks_like_points(lines: Sequence[str]) -> bool:
    """A header with x, y and z, or three figures, however faulty, early in most lines."""
    figures = [bool(_starts_with_figures(line)) for line in lines if not is_filler(line)]
    return 2 * sum(figures) > len(figures) or _find_header(lines)[0] is not None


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
        leading = _numbers_in(cells[:3], dialect) == 3
        if not named and (alike or numeric or leading or (not rest and _is_row(cells, dialect))):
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


def _numbered_header(lines: Sequence[str], dialect: Dialect) -> list[str] | None:
    """If the first line is the `0,1,2` of pandas, the names of the columns before those."""
    first, *rest = [dialect.cells(line) for line in lines[:20]] or [[]]
    index = ["index"] * (first[:1] == [""])
    numbered = len(first) > 2 and first[len(index) :] == list(
        map(str, range(len(first[len(index) :])))
    )
    fractions = any(dialect.decimal in cell for row in rest for cell in row)
    return index if numbered and (index or fractions) else None


def _columns(lines: Sequence[str], dialect: Dialect, named: int) -> list[list[str]]:
    """The cells of the rows that have the usual width."""
    rows = [dialect.cells(line) for line in lines if not (is_filler(line) or is_count(line))]
    width = _usual_width(rows) or named
    check_claims(0, width)
    return [[row[column] for row in rows if len(row) == width] for column in range(width)]
