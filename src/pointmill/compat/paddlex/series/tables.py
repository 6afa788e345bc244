"""A table of readings, from a file as people save it, a DataFrame or an array."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pointmill.compat.paddlex.series.forecasts import Info
from pointmill.decoding import find_undecoded, read_text
from pointmill.errors import InputError
from pointmill.formats.numbers import AmbiguousNumberError, is_number, parse_columns
from pointmill.formats.rows import is_filler

SUFFIXES = (".csv", ".tsv", ".txt")

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 300  # lines


@dataclass(frozen=True)
class Table:
    """The cells of an input table, before they are parsed as times and numbers."""

    cells: pd.DataFrame  # its index, named "line" or "row", numbers them for messages
    time: str | None  # the column of times; None if the rows are only counted
    separator: str | None = None

    @property
    def value_columns(self) -> list[str]:
        passed_over = "", _plain(self.time)
        return [str(name) for name in self.cells.columns if _plain(name) not in passed_over]

    def select(self, names: list[str]) -> pd.DataFrame:
        """Select columns by name.

        Letter case counts only where it tells two columns apart.
        """
        columns, places = self.cells.columns, []
        for name in names:
            alike = [n for n, found in enumerate(columns) if _plain(found) == _plain(name)]
            alike = [n for n in alike if columns[n] == name] or alike
            if len(alike) != 1:
                count = f"{len(alike)} columns" if alike else "no column"
                raise InputError(
                    f"it has {count} named {name}. The model needs {', '.join(names)}, "
                    f"and it has {', '.join(map(str, columns[:20]))}.{_encoding_hint(columns)}"
                )
            places += alike
        return self.cells.iloc[:, places].set_axis(names, axis=1)

    def numbers(self, cells: pd.DataFrame) -> pd.DataFrame:
        """The values of some of its columns, with NaN for a cell that holds none."""
        text = cells.select_dtypes(exclude=["number", "bool"])
        columns = {name: [str(cell).strip() for cell in text[name]] for name in text.columns}
        try:
            parsed = parse_columns(columns, self.separator)
        except AmbiguousNumberError as error:
            raise InputError(f"{cells.index.name} {cells.index[error.row]} {error}.") from None
        values = cells.copy()
        for name, column in parsed.items():
            values[name] = np.array(column, float)
        return values.astype(float).replace([np.inf, -np.inf], np.nan)


def table_of(given: Any, info: Info) -> Table:
    if isinstance(given, Path):
        return _from_file(given, info)
    if isinstance(given, pd.DataFrame | pd.Series):
        return _from_frame(pd.DataFrame(given), info.time_col)
    if isinstance(given, np.ndarray) and given.ndim in (1, 2) and given.dtype.kind in "fiu":
        return _from_array(given, info.columns)
    raise InputError("give a table's path, a DataFrame, or an array with a row for each step.")


def _from_array(array: np.ndarray, names: list[str]) -> Table:
    frame = pd.DataFrame(array).rename(columns=str)
    if names and frame.shape[1] != len(names):
        raise InputError(f"give a column for each of {', '.join(names)}, in that order.")
    return Table(frame.set_axis(names or frame.columns, axis=1).rename_axis("row"), time=None)


def _from_frame(frame: pd.DataFrame, time: str | None) -> Table:
    """Make a table from a DataFrame, whose index stands in for a missing column of times."""
    has_index = isinstance(frame.index, pd.DatetimeIndex) or frame.index.name is not None
    if has_index and _plain(time) not in map(_plain, frame.columns):
        time = time or "time"
        frame = frame.reset_index(names=time)
    return Table(frame.reset_index(drop=True).rename_axis("row").dropna(how="all"), time)


def _from_file(path: Path, info: Info) -> Table:
    """The text under the line that names the model's columns."""
    if "\0" in (text := read_text(path))[:16]:
        raise InputError("it is a workbook, or no text at all. Save it as CSV.")
    lines = [f"{line.strip(' ')}\n" for line in text.split("\n")]
    needed = [info.time_col, *info.columns] if info.time_col else info.columns
    try:
        start, separator = _find_header(lines[:_HEADER_WITHIN], needed)
        (_, header), *records = _records(lines, start, separator)
    except csv.Error as error:
        raise InputError(f"it is not a table of text ({error}).") from None
    rows, width = {}, len(header)
    for number, cells in records:
        if is_filler(lines[number - 1]) or cells == header:
            continue
        if number == records[0][0] and _are_units(cells):
            continue
        if any(cells[width:]):
            raise InputError(
                f"line {number} has {len(cells)} cells under a header of {width}. "
                "Put a cell that holds the separator in quotes, or save with semicolons."
            )
        rows[number] = (cells + [""] * width)[:width]
    frame = pd.DataFrame(rows.values(), pd.Index(rows, name="line"), header, dtype=object)
    return Table(frame, info.time_col, separator)


def _are_units(cells: Sequence[str]) -> bool:
    """Whether a row holds only words such as `kW` or `m3/h`: neither a number nor a time."""
    return not any(is_number(cell) or re.search(r"\d\d", cell) for cell in cells)


def _records(lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, with the number of its first line. A quoted cell may take several."""
    # A quote that is left open takes in all later rows, and so the empty line added here.
    reader = csv.reader([*lines[start:], "\n"], delimiter=separator, skipinitialspace=True)
    number = start + 1
    for cells in reader:
        if cells:
            if start + reader.line_num > len(lines):
                raise InputError(f"line {number} opens a quote that is never closed. Remove it.")
            yield number, [cell.strip() for cell in cells]
        number = start + reader.line_num + 1


def _find_header(lines: list[str], needed: Sequence[str]) -> tuple[int, str]:
    """The index and the separator of the first line that names the most."""
    if all(map(is_filler, lines)):
        raise InputError("it is empty.")
    wanted = set(map(_plain, needed))

    def fit(choice: tuple[int, str]) -> tuple[int, bool, bool]:
        """How well a line names the columns.

        Spaces count last, as a title may mention the names.
        """
        line, separator = lines[choice[0]], choice[1]
        names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        return len(wanted & set(map(_plain, names))), separator != " ", separator in line

    best = max(product(range(len(lines)), _SEPARATORS), key=fit)
    if wanted and not fit(best)[0]:
        raise InputError(
            f"no line names the columns that the model needs: {', '.join(needed)}."
            + _encoding_hint(lines)
        )
    return best


def _encoding_hint(texts: Iterable[object]) -> str:
    return " Save it as UTF-8." if any(find_undecoded(str(text)) for text in texts) else ""


def _plain(name: object) -> str:
    return unicodedata.normalize("NFC", str(name)).strip().casefold()
