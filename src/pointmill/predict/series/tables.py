"""A table of readings as people save it, as a frame of its cells."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pointmill.errors import InputError, reading_path
from pointmill.formats.rows import is_filler

SUFFIXES = (".csv", ".tsv", ".txt")

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 300  # lines
_GROUPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"  # between thousands


def plain_name(name: object) -> str:
    return str(name).strip().casefold()


def read_table(path: Path, needed: Sequence[str]) -> pd.DataFrame:
    """The text under the line that names the needed columns. Its index is the line numbers."""
    with reading_path(path):
        content = path.read_bytes()
    if content.startswith(b"PK\x03\x04"):
        raise InputError("it is a workbook. Save the sheet as CSV.")
    lines = re.split(r"\r\n?|\n", content.decode(json.detect_encoding(content), "replace"))
    start, separator = _find_header(lines[:_HEADER_WITHIN], needed)
    header, rows = _cells(lines[start], separator), {}
    for number, line in enumerate(lines[start + 1 :], start + 2):
        if is_filler(line) or (cells := _cells(line, separator)) == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"line {number} has {len(cells)} cells under a header of {len(header)}. "
                "Put a cell that holds the separator in quotes, or save with semicolons."
            )
        rows[number] = (cells + [""] * len(header))[: len(header)]
    frame = pd.DataFrame(rows.values(), pd.Index(rows, name="line"), header, dtype=object)
    frame.attrs["separator"] = separator
    return frame


def numbers(cells: pd.DataFrame, separator: str | None) -> pd.DataFrame:
    """NaN for a cell that holds none. One decimal mark holds for the whole table."""
    is_text = [not pd.api.types.is_numeric_dtype(dtype) for dtype in cells.dtypes]
    values = cells.copy()
    if any(is_text):
        text = cells.loc[:, is_text].map(
            lambda cell: str(cell).strip().replace("\N{MINUS SIGN}", "-")
        )
        points, commas = (text.map(_reader(mark)).astype(float) for mark in ".,")
        fit_points, fit_commas = points.count().sum(), commas.count().sum()
        doubtful = text[points.notna() & text.map(lambda cell: "," in cell)].stack().dropna()
        if fit_points == fit_commas and len(doubtful) and separator != ";":
            raise InputError(
                f"the comma in {doubtful.iloc[0]!r} may mark decimals or thousands. "
                "Save the numbers with decimal points, and nothing between thousands."
            )
        by_commas = fit_commas > fit_points or (fit_commas == fit_points and len(doubtful))
        values[text.columns] = commas if by_commas else points
    return values.astype(float).replace([np.inf, -np.inf], np.nan)


def _reader(mark: str) -> Callable[[str], float]:
    groups = _GROUPS + ".,".replace(mark, "")
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+)"
    is_number = re.compile(
        rf"[-+]?(?=[{mark}]?\d){whole}(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?"
    ).fullmatch
    plain = str.maketrans(mark, ".", groups)
    return lambda cell: float(cell.translate(plain)) if is_number(cell) else np.nan


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error as error:
        raise InputError(f"it is not a table of text ({error}).") from None
    return [cell.strip() for cell in cells]


def _find_header(lines: list[str], needed: Sequence[str]) -> tuple[int, str]:
    """The first line that names the most. Spaces count last, as a title may mention the names."""
    wanted, found = set(map(plain_name, needed)), []
    for index, line in enumerate(lines):
        for rank, separator in enumerate(_SEPARATORS):
            names = list(map(plain_name, _cells(line, separator)))
            found.append(
                (len(wanted & set(names)), separator != " ", separator in line, -index, -rank)
            )
    named, *_, index, rank = max(found)
    if named or not wanted:
        return -index, _SEPARATORS[-rank]
    if all(map(is_filler, lines)):
        raise InputError("it is empty.")
    raise InputError(f"no line names the columns that the model needs: {', '.join(needed)}.")
