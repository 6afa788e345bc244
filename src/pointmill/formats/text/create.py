"""Writing new text files, with a header and every digit that the numbers need."""

import csv
from typing import BinaryIO

import numpy as np

from pointmill.cloud import FARTHEST
from pointmill.decoding import as_text
from pointmill.formats.conversion import Table

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_ROWS_AT_ONCE = 20_000  # as Python objects, which are large


def create_text(stream: BinaryIO, table: Table) -> None:
    out, names = as_text(stream, "utf-8"), table.dtype.names or ()
    writer = csv.writer(out, delimiter=_SEPARATORS.get(table.suffix, " "), lineterminator="\n")
    writer.writerow(map(_escape_formula, names))
    floats = (name for name in table.ranges if table.dtype[name].kind == "f")
    whole = {name for name in floats if table.ranges[name].within(-(2**53), 2**53)}
    for records in table.chunks:
        for start in range(0, len(records), _ROWS_AT_ONCE):
            rows = records[start : start + _ROWS_AT_ONCE]
            columns = [_cells(rows[name], table.decimals) for name in names[:3]]
            columns += [_cells(rows[n].astype("i8") if n in whole else rows[n]) for n in names[3:]]
            writer.writerows(zip(*columns, strict=True))
    out.detach()


def _cells(values: np.ndarray, decimals: int | None = None) -> list[object]:
    if values.dtype.kind == "O":
        return [_escape_formula(str(value)) for value in values]
    if decimals is not None:  # drops the noise of a LAS file's scale and offset
        with np.errstate(over="ignore"):
            values = np.where(
                np.abs(values) < FARTHEST, values.astype("f8").round(decimals), values
            )
    return list(values.tolist())


def _escape_formula(text: str) -> str:
    """Escape what a spreadsheet would run as a formula. Empty is `NA`, to show among spaces."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text or "NA"
