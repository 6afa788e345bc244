"""The numbers in a table's cells, with either decimal mark."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from pointmill.errors import InputError

_BETWEEN_THOUSANDS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"


def numbers(cells: pd.DataFrame, separator: str | None) -> pd.DataFrame:
    """NaN for a cell that holds none. The mark that more cells fit holds for the whole table."""
    values = cells.copy()
    text = cells.select_dtypes(exclude=["number", "bool"])
    if not text.empty:
        text = text.map(lambda cell: str(cell).strip().replace("\N{MINUS SIGN}", "-"))
        by_mark = {mark: text.map(_reader(mark)).astype(float) for mark in ".,"}
        fits = {mark: reading.count().sum() for mark, reading in by_mark.items()}
        if fits["."] == fits[","]:
            values[text.columns] = by_mark[_usual_mark(text, by_mark, separator)]
        else:
            values[text.columns] = by_mark[max(fits, key=fits.__getitem__)]
    return values.astype(float).replace([np.inf, -np.inf], np.nan)


def _usual_mark(text: pd.DataFrame, by_mark: dict[str, pd.DataFrame], separator: str | None) -> str:
    """For cells such as 1.250, which fit both: the mark that goes with the separator.

    The other mark leaves the matter in doubt, and so does a column such as 980, 1.250, unless the
    table is plain CSV.
    """
    usual, other = ",." if separator == ";" else ".,"
    agreed = by_mark["."] == by_mark[","]
    two_ways = by_mark["."].notna() & by_mark[","].notna() & ~agreed
    for name in text.columns:
        beside_whole_numbers = agreed[name].any() and separator not in (",", None)
        for cell in text[name][two_ways[name]]:
            if other in cell or beside_whole_numbers:
                mark = "comma" if "," in cell else "point"
                raise InputError(
                    f"the {mark} in {cell!r}, under {name}, may mark decimals or thousands. Save "
                    "it with commas between cells, decimal points, and nothing between thousands."
                )
    return usual


def _reader(mark: str) -> Callable[[str], float]:
    """It takes the other mark only between groups of three digits."""
    between = _BETWEEN_THOUSANDS + ("," if mark == "." else ".")
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:[{between}]\d{{3}})+)"
    number = re.compile(rf"[-+]?(?=[{mark}]?\d){whole}(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?")
    plain = str.maketrans(mark, ".", between)
    return lambda cell: float(cell.translate(plain)) if number.fullmatch(cell) else np.nan
