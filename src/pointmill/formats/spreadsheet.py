"""Tables as CSV, for a spreadsheet to open."""

import csv
import io
from collections.abc import Iterable, Sequence

from pointmill.outputs import Output

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def csv_lines(rows: Iterable[Sequence[object]]) -> bytes:
    """Rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe first."""
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [f"'{c}" if isinstance(c, str) and c.startswith(_FORMULA_STARTS) else c for c in row]
        for row in rows
    )
    return text.getvalue().encode(errors="backslashreplace")


def write_table(output: Output, rows: Iterable[Sequence[object]]) -> None:
    with output.open() as stream:
        stream.write(csv_lines(rows))
