"""A table of readings, from a file as people save it, a DataFrame or an array."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pointmill.errors import InputError, reading_path
from pointmill.formats.rows import is_filler
from pointmill.predict.series.spec import Info

SUFFIXES = (".csv", ".tsv", ".txt")

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 300  # lines


@dataclass(frozen=True)
class Table:
    cells: pd.DataFrame  # its index, named "line" or "row", numbers them for messages
    time: str | None  # the column of times; None if the rows are only counted
    separator: str | None = None

    @property
    def value_columns(self) -> list[str]:
        passed_over = "", _plain(self.time)
        return [str(name) for name in self.cells.columns if _plain(name) not in passed_over]

    def select(self, names: list[str]) -> pd.DataFrame:
        """Letter case counts only where it tells two columns apart."""
        columns, places = self.cells.columns, []
        for name in names:
            alike = [n for n, found in enumerate(columns) if _plain(found) == _plain(name)]
            alike = [n for n in alike if columns[n] == name] or alike
            if len(alike) != 1:
                count = f"{len(alike)} columns" if alike else "no column"
                raise InputError(
                    f"it has {count} named {name}. The model needs {', '.join(names)}, "
                    f"and it has {', '.join(map(str, columns[:20]))}."
                )
            places += alike
        return self.cells.iloc[:, places].set_axis(names, axis=1)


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
    """Its index stands in for a missing column of times."""
    has_index = isinstance(frame.index, pd.DatetimeIndex) or frame.index.name is not None
    if has_index and _plain(time) not in map(_plain, frame.columns):
        time = time or "time"
        frame = frame.reset_index(names=time)
    return Table(frame.reset_index(drop=True).rename_axis("row").dropna(how="all"), time)


def _from_file(path: Path, info: Info) -> Table:
    """The text under the line that names the model's columns."""
    with reading_path(path):
        text = path.read_text("utf-8-sig", "replace")
    if "\0" in text[:16]:
        raise InputError("it is a workbook, or not in UTF-8. Save it as CSV, in UTF-8.")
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
        if any(cells[width:]):
            raise InputError(
                f"line {number} has {len(cells)} cells under a header of {width}. "
                "Put a cell that holds the separator in quotes, or save with semicolons."
            )
        rows[number] = (cells + [""] * width)[:width]
    frame = pd.DataFrame(rows.values(), pd.Index(rows, name="line"), header, dtype=object)
    return Table(frame, info.time_col, separator)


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
        """Spaces count last, as a title may mention the names."""
        line, separator = lines[choice[0]], choice[1]
        names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        return len(wanted & set(map(_plain, names))), separator != " ", separator in line

    best = max(product(range(len(lines)), _SEPARATORS), key=fit)
    if wanted and not fit(best)[0]:
        raise InputError(f"no line names the columns that the model needs: {', '.join(needed)}.")
    return best


def _plain(name: object) -> str:
    return str(name).strip().casefold()
