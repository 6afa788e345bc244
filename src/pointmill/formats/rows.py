"""Points as lines of text, in delimited files and in the ASCII forms of PLY and PCD."""

import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, filterfalse, islice
from typing import BinaryIO, TextIO

import numpy as np

from pointmill.formats.protocol import LONGEST_LINE, DamageError, Update, chunk_points
from pointmill.formats.schema import Schema
from pointmill.progress import counted

# An empty row or a comment. A spreadsheet's `#N/A` is neither.
is_filler = re.compile(r'[\s,;|"\x1a]*$|\s*(?:#\s|//)').match

_is_total = re.compile(r"(?:(?:grand |sub)?totals?|sum):?", re.IGNORECASE).fullmatch
_is_average = re.compile(r"(?:average|mean):?", re.IGNORECASE).fullmatch
_is_missing = re.compile(r"(?:#?n/?a|null|none|-?nan\(ind\)|-?1\.#(?:qnan|ind)0*)?", re.I).fullmatch
_SWAP_MARKS = str.maketrans(",.", ".,")
_CELL_BYTES = 40  # in memory, as text and as a number
_SKIPPED = "U1"  # takes any cell; unlike `usecols`, it still checks the width of each row


def as_text(stream: BinaryIO, encoding: str) -> io.TextIOWrapper:
    """Bytes of some other encoding, as in a title, pass through unharmed."""
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")


def summary_label(cells: Sequence[str]) -> str | None:
    """What marks a spreadsheet's row of totals. Past the first cell, `average` may be a grade."""
    return next(chain(filter(_is_total, cells), filter(_is_average, cells[:1])), None)


class RowError(DamageError):
    """A line that does not fit the table."""


class WordError(RowError):
    def __init__(self, line: int, cell: str, column: str) -> None:
        super().__init__(f"line {line} has {cell[:40]!r} for {column}, not a number")
        self.column = column


@dataclass(frozen=True)
class Block:
    first: int  # the number of its first line in the file
    lines: list[str]  # with their ends
    rows: list[str]  # those of them that hold a point

    def numbered_rows(self) -> Iterator[tuple[int, str]]:
        return ((n, line) for n, line in enumerate(self.lines, self.first) if not is_filler(line))


class Lines:
    """A stream, opened with `newline=""`, that knows its line number and refuses endless lines."""

    def __init__(self, stream: TextIO, taken: int = 0) -> None:
        self._lines, self.taken = iter(partial(stream.readline, LONGEST_LINE + 1), ""), taken
        self.encoding = stream.encoding

    def take(self, count: int) -> Block:
        lines = []
        try:
            for line in islice(self._lines, count):
                if len(line) > LONGEST_LINE:
                    raise DamageError(f"it has a line of over {LONGEST_LINE:,} characters")
                lines.append(line)
        except UnicodeError as error:
            raise DamageError(f"its text cannot be decoded ({error})") from error
        self.taken += len(lines)
        return Block(self.taken - len(lines) + 1, lines, list(filterfalse(is_filler, lines)))

    def blocks(self, columns: int, rows: int | None = None) -> Iterator[Block]:
        """Exactly so many rows, or else all that are left. There is at least one block."""
        size, left = chunk_points(columns * _CELL_BYTES), rows
        while True:
            wanted = size if left is None else min(size, left)
            yield (block := self.take(wanted))
            if left is not None:
                left -= len(block.rows)
            if left and len(block.lines) < wanted:
                raise DamageError(f"it is cut short: {left:,} of its {rows:,} rows are missing")
            if left == 0 or len(block.lines) < wanted:
                return

    def require_end(self) -> None:
        if any(block.rows for block in self.blocks(1)):
            raise DamageError("it holds more rows than its header counts")


@dataclass(frozen=True)
class Dialect:
    separator: str | None = None  # None for any run of spaces and tabs
    decimal: str = "."

    def __str__(self) -> str:
        gap = {None: "spaces", "\t": "tabs"}.get(self.separator, repr(self.separator))
        marks = ", with decimal commas" if self.decimal == "," else ""
        return f"separated by {gap}{marks}"

    def cells(self, line: str) -> list[str]:
        if '"' not in line:
            return [cell.strip() for cell in line.split(self.separator)]
        cells = re.findall(f"(?:^\\s*?|{self._gap})({self._cell})", line.strip("\r\n"))
        cells = [cell.strip() for cell in cells]
        return [c[1:-1].replace('""', '"') if c[:1] == c[-1:] == '"' else c for c in cells]

    def number(self, cell: str) -> float | None:
        """NaN for a cell that is empty or says so, and None for one that is no number."""
        if _is_missing(cell):
            return np.nan
        with suppress(ValueError):
            if "_" not in cell:
                return float(self._with_points(cell).replace("\N{MINUS SIGN}", "-"))
        return None

    def parse(self, block: Block, dtype: np.dtype, needed: Collection[str]) -> np.ndarray:
        """Records of the needed columns, whose numbers are float64. Every row must fit `dtype`."""
        names = dtype.names or ()
        kinds = [_parsed_kind(dtype[name]) if name in needed else _SKIPPED for name in names]
        layout = np.dtype([(n, k, dtype[n].shape) for n, k in zip(names, kinds, strict=True)])
        if block.rows and "O" not in kinds:
            with suppress(ValueError):  # the slow way then finds the cell at fault
                records = np.loadtxt(
                    block.rows if self.decimal == "." else map(self._with_points, block.rows),
                    layout,
                    delimiter=self.separator and self._with_points(self.separator),
                    comments=None,
                    quotechar='"',
                    ndmin=1,
                )
                if len(records) == len(block.rows):
                    return records
        return self._parse_by_cell(block, layout)

    def rewrite(self, block: Block, update: Update, schema: Schema, dtype: np.dtype) -> list[str]:
        """The block's lines with the update's cells replaced, or added at the end."""
        rows, columns = block.rows, column_names(dtype)
        for name, values in update.items():
            cells = self._spell(values)
            if name in schema.fields:
                rows = self._replace(rows, columns.index(schema.fields[name]), cells)
            else:
                rows = list(map(self.extend, rows, cells))
        if len(rows) == len(block.lines):
            return rows
        changed = iter(rows)
        return [line if is_filler(line) else next(changed) for line in block.lines]

    def extend(self, line: str, cell: str) -> str:
        body = line.rstrip("\r\n")
        if self.separator is None:
            return f"{body.rstrip()} {cell}{line[len(body) :]}"
        return f"{body}{self.separator}{cell}{line[len(body) :]}"

    @cached_property
    def _gap(self) -> str:
        return r"\s++" if self.separator is None else re.escape(self.separator)

    @cached_property
    def _cell(self) -> str:
        quoted = r'"(?:[^"]|"")*+"'
        if self.separator is None:
            return rf"(?:{quoted}\S*+|\S++)"
        return rf"(?: *{quoted})?[^{self._gap}\r\n]*+"

    def _with_points(self, text: str) -> str:
        """The marks are swapped, so that a point among decimal commas stays an error."""
        return text if self.decimal == "." else text.translate(_SWAP_MARKS)

    def _spell(self, values: np.ndarray) -> list[str]:
        if values.dtype.kind != "f":
            return list(map(str, values.tolist()))
        form = '"{:.4f}"' if self.separator == self.decimal else "{:.4f}"
        return [self._with_points(form.format(value)) for value in values.tolist()]

    def _replace(self, rows: Sequence[str], column: int, cells: Sequence[str]) -> list[str]:
        lead = r"\s*+" if self.separator is None else ""
        find = re.compile(f"{lead}(?:{self._cell}{self._gap}){{{column}}}({self._cell})").match
        changed = []
        for row, cell in zip(rows, cells, strict=True):
            if (found := find(row)) is None:
                raise RowError(f"the quotes in the row {row.strip()[:60]!r} do not pair up")
            changed.append(f"{row[: found.start(1)]}{cell}{row[found.end(1) :]}")
        return changed

    def _parse_by_cell(self, block: Block, layout: np.dtype) -> np.ndarray:
        columns, table = column_names(layout), []
        for number, row in block.numbered_rows():
            table.append(cells := self.cells(row))
            if len(cells) != len(columns):
                found = counted(len(cells), "value")
                raise RowError(f"line {number} has {found}, not {len(columns)}")
        records = np.zeros(len(table), layout)
        for column, name in enumerate(columns):
            kind, cells = layout[name].base.kind, [row[column] for row in table]
            if kind == "U":
                continue
            values: Sequence[object] = cells if kind == "O" else list(map(self.number, cells))
            if None in values:
                at = values.index(None)
                line, _ = next(islice(block.numbered_rows(), at, None))
                raise WordError(line, cells[at], name)
            place = (..., column - columns.index(name)) if layout[name].shape else ...
            records[name][place] = values
        return records


def _parsed_kind(dtype: np.dtype) -> str:
    return "O" if dtype.kind == "O" else "f8"


def column_names(dtype: np.dtype) -> list[str]:
    """One for each cell of a row: a field of several values repeats its name."""
    return [name for name in dtype.names or () for _ in range(int(np.prod(dtype[name].shape)))]


def as_declared(records: np.ndarray, dtype: np.dtype, names: Collection[str]) -> np.ndarray:
    """Parsed columns in their declared types. Floats keep the digits that the text has."""
    whole = {name for name in names if dtype[name].base.kind in "iu"}
    result = np.empty(
        len(records), [(n, (dtype if n in whole else records.dtype)[n]) for n in names]
    )
    for name in names:
        with np.errstate(invalid="ignore"):
            result[name] = records[name]
        if name in whole and (wrong := result[name] != records[name]).any():
            value, kind = records[name][wrong].flat[0], dtype[name].base.name
            raise DamageError(f"its field {name} holds {value:g}, which is no {kind}")
    return result
