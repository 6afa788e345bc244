"""The time of each row, however it is spelt, and the step from one row to the next."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from pointmill.errors import ConfigError, InputError

Step = Any  # a pandas offset, or a whole number for rows that are only counted

_YEAR_LAST = r"^(\d{1,2})([./-])\s?(\d{1,2})\2\s?(\d{4}|\d{2})(?!\d),?(.*)$"
_OLD_UNITS = {"H": "h", "T": "min", "S": "s", "L": "ms", "d": "D", "w": "W"}
_OLD_UNITS |= {"M": "ME", "Q": "QE", "Y": "YE", "A": "YE", "AS": "YS"}
_MONTHS = {"M": 1, "Q": 3, "Y": 12}
_FIRST_YEAR = 1969  # that two digits can stand for


def parse_frequency(freq: str | int | None, owner: str) -> Step:
    """Models carry the spellings of older pandas, such as `1H`."""
    if freq is None or str(freq).isdecimal():
        return freq and int(freq)
    try:
        return to_offset(re.sub(r"(?<![A-Za-z-])[A-Za-z]+", _new_unit, str(freq)))
    except ValueError:
        raise ConfigError(f"{owner}: info_params.freq, {freq!r}, is not one such as 1h.") from None


def parse_times(cells: pd.Series, step: Step, date_format: str | None) -> pd.Index:
    """`cells` has the number of each row as its index."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return _all_read(pd.DatetimeIndex(cells), cells)
    text = cells.map(str).str.strip()
    counted = step is None and text.str.fullmatch(r"-?\d+").all() and not date_format
    if isinstance(step, int) or counted:
        values = pd.to_numeric(text, errors="coerce")
        return _all_read(pd.Index(values.where(values % 1 == 0)), cells).astype(int)
    if date_format:
        return _all_read(_dates(text, date_format), cells)
    parts = text.str.extract(_YEAR_LAST).dropna()
    if parts.empty:
        return _all_read(_dates(text), cells)
    day_first, month_first = (
        _dates(_year_first(text, parts, *order)) for order in [(2, 0), (0, 2)]
    )
    if (parts[1] == ".").all() or day_first.equals(month_first):
        return _all_read(day_first, cells)
    faults = [(times.isna().sum(), _gap_count(times, step)) for times in (day_first, month_first)]
    if faults[0] == faults[1] and not faults[0][0]:
        raise InputError(
            f"in {text[parts.index[0]]!r}, the day or the month may come first. Say which with "
            "--date-format, as in '%d/%m/%Y %H:%M'."
        )
    return _all_read(day_first if faults[0] < faults[1] else month_first, cells)


def step_for(times: pd.Index, step: Step) -> Step:
    """The model's or else the usual one, for weeks and months that start where the data's do."""
    if not isinstance(times, pd.DatetimeIndex):
        return step if isinstance(step, int) else 1
    if step is None:
        inferred = pd.DatetimeIndex(times[-12:], freq="infer").freq
        usual = times.to_series().diff().mode()
        return to_offset(inferred or (usual[0] if len(usual) else "D"))
    if step.is_on_offset(times[-1]) or (unit := step.rule_code[0]) not in "WMQY":
        return step
    if unit == "W":
        return pd.DateOffset(weeks=step.n)
    months = step.n * _MONTHS[unit]
    return pd.offsets.MonthEnd(months) if times.is_month_end.all() else pd.DateOffset(months=months)


def gaps(times: pd.Index, step: Step) -> np.ndarray:
    """The positions of the rows that the next does not follow by one step."""
    return np.flatnonzero(times[:-1] + step != times[1:])


def following(last: Any, step: Step, count: int) -> pd.Index:
    return pd.Index([last + step * ahead for ahead in range(1, count + 1)])


def _new_unit(match: re.Match[str]) -> str:
    return _OLD_UNITS.get(match[0], match[0])


def _gap_count(times: pd.Index, step: Step) -> int:
    times = times.dropna().unique().sort_values()
    return len(gaps(times, step_for(times, step))) if len(times) else 0


def _year_first(text: pd.Series, parts: pd.DataFrame, month: int, day: int) -> pd.Series:
    """Parsers swap day and month row by row, wherever the order asked for is impossible."""
    year = parts[3].astype(int)
    year = year.where(year > 99, (year - _FIRST_YEAR) % 100 + _FIRST_YEAR).astype(str)
    spelt = year + "-" + parts[month].str.zfill(2) + "-" + parts[day].str.zfill(2) + parts[4]
    return spelt.where(parts[month].astype(int) <= 12, "").reindex(text.index).fillna(text)


def _dates(text: pd.Series, date_format: str | None = None) -> pd.DatetimeIndex:
    """Times with offsets from UTC all take that of the latest."""

    def parse(cells: pd.Series, how: str, utc: bool = True) -> pd.Series:
        try:
            with warnings.catch_warnings(action="ignore"):
                return pd.to_datetime(cells, format=how, errors="coerce", utc=utc)
        except (ValueError, re.error) as error:
            raise InputError(f"its times cannot be read ({error}).") from None

    times = parse(text, date_format or "ISO8601").dt.as_unit("us")
    if not date_format and (rest := times.isna() & text.str.contains(r"\d{4}|[A-Za-z]{3}")).any():
        times[rest] = parse(text[rest], "mixed").dt.as_unit("us")
    if times.isna().all():
        return pd.DatetimeIndex(times)
    zone = parse(text[[times.idxmax()]], date_format or "mixed", utc=False).dt.tz
    return pd.DatetimeIndex(times.dt.tz_convert(zone))


def _all_read(times: pd.Index, cells: pd.Series) -> pd.Index:
    if times.hasnans:
        row = np.flatnonzero(times.isna())[0]
        raise InputError(
            f"{cells.index.name} {cells.index[row]} has {cells.iloc[row]!r} for {cells.name}, "
            "which is not a time. Remove that row, or give the spelling with --date-format."
        )
    return times.rename(cells.name)
