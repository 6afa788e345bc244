"""The rows that a forecast rests on: the latest ones, in order, with none missing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pointmill.errors import InputError
from pointmill.predict.series.spec import SeriesSpec
from pointmill.predict.series.tables import numbers, plain_name, read_table
from pointmill.predict.series.times import Step, gaps, parse_times, step_for
from pointmill.progress import log


@dataclass(frozen=True)
class History:
    past: pd.DataFrame  # by time, with the model's names for its columns
    ahead: pd.DataFrame  # later rows, which have only the columns that are known in advance
    targets: list[str]
    step: Step


def read_history(
    given: Any, name: str, spec: SeriesSpec, step: Step, date_format: str | None
) -> History:
    """From a file, a DataFrame, or an array with a row for each step."""
    try:
        return _latest(_table(given, spec), name, spec, step, date_format)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _table(given: Any, spec: SeriesSpec) -> pd.DataFrame:
    info = spec.info_params
    if isinstance(given, Path):
        return read_table(given, [*filter(None, [info.time_col]), *info.columns])
    if isinstance(given, np.ndarray) and given.ndim in (1, 2) and given.dtype.kind in "fiu":
        frame = pd.DataFrame(given).rename(columns=str)
        if info.columns and frame.shape[1] != len(info.columns):
            raise InputError(f"give a column for each of {', '.join(info.columns)}, in that order.")
        frame = frame.set_axis(info.columns or frame.columns, axis=1).rename_axis("row")
        frame.attrs["untimed"] = True
        return frame
    if not isinstance(given, pd.DataFrame | pd.Series):
        raise InputError("give a table's path, a DataFrame, or an array with a row for each step.")
    frame = pd.DataFrame(given)
    timed = isinstance(frame.index, pd.DatetimeIndex) or frame.index.name is not None
    if timed and plain_name(info.time_col) not in map(plain_name, frame.columns):
        frame = frame.reset_index(names=info.time_col or "time")
        frame.attrs["time"] = info.time_col or "time"
    return frame.reset_index(drop=True).rename_axis("row").dropna(how="all")


def _latest(
    table: pd.DataFrame, name: str, spec: SeriesSpec, step: Step, date_format: str | None
) -> History:
    info, length = spec.info_params, spec.size.history
    time = None if table.attrs.get("untimed") else table.attrs.get("time", info.time_col)
    others = [str(c) for c in table.columns if c != "" and plain_name(c) != plain_name(time)]
    targets = info.target_cols or others
    cells = _columns(table, list(dict.fromkeys([*filter(None, [time]), *targets, *info.columns])))
    if len(cells) < length:
        raise _too_short(len(cells), length)
    times = parse_times(cells.pop(time), step, date_format) if time else pd.RangeIndex(len(cells))
    values = numbers(cells, table.attrs.get("separator"))
    order = _order(times, values)
    times, cells, values = times[order], cells.iloc[order], values.iloc[order]

    filled = ~(cells[targets].isna() | cells[targets].eq("")).all(axis=1)
    if (end := int(filled.cumsum().argmax()) + 1) < length:
        raise _too_short(end, length)
    step, start = step_for(times[:end], step), end - length
    stop = min(end + spec.size.out_chunk_len, len(times)) if info.known_cov_cols else end
    _check_steps(times[:stop], start, step, name)
    for rows, columns in [
        (slice(start, end), values.columns),
        (slice(end, stop), info.known_cov_cols),
    ]:
        _require_numbers(cells[columns].iloc[rows], values[columns].iloc[rows], times[rows])
    values = values.set_axis(times)
    return History(
        values.iloc[start:end], values[info.known_cov_cols].iloc[end:stop], targets, step
    )


def _columns(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Letter case counts only where it tells two columns apart."""
    places = []
    for name in names:
        alike = [
            n for n, found in enumerate(table.columns) if plain_name(found) == plain_name(name)
        ]
        alike = [n for n in alike if table.columns[n] == name] or alike
        if len(alike) != 1:
            raise InputError(
                f"it has {len(alike) or 'no'} column{'s' * bool(alike)} named {name}. The model "
                f"needs {', '.join(names)}, and it has {', '.join(map(str, table.columns[:20]))}."
            )
        places += alike
    return table.iloc[:, places].set_axis(names, axis=1)


def _order(times: pd.Index, values: pd.DataFrame) -> np.ndarray:
    """The positions of the rows by time, without those that repeat another."""
    order = np.argsort(times, kind="stable")
    order = order[
        ~values.set_axis(times).iloc[order].reset_index(allow_duplicates=True).duplicated()
    ]
    if (clashes := np.flatnonzero(times[order].duplicated())).size:
        first, second = order[clashes[0] - 1 : clashes[0] + 1]
        raise InputError(
            f"{values.index.name}s {values.index[first]} and {values.index[second]} give different "
            f"values for {times[first]}. Keep one series in a table, with one row for each time."
        )
    return np.asarray(order)


def _check_steps(times: pd.Index, start: int, step: Step, name: str) -> None:
    if not (found := gaps(times, step)).size:
        return
    before, after = times[found[-1]], times[found[-1] + 1]
    kind = "a gap" if after > before + step else "too short a step"
    fault = f"{kind} between {before} and {after}, where {before + step} should come next"
    if found[-1] >= start:
        raise InputError(f"it has {fault}. The model needs its latest rows evenly spaced.")
    log.warning("%s has %s. The forecast rests on later rows alone.", name, fault)


def _require_numbers(cells: pd.DataFrame, values: pd.DataFrame, times: pd.Index) -> None:
    for row, column in np.argwhere(values.isna().to_numpy())[:1]:
        cell = cells.iloc[row, column]
        found = f"{cell!r}, not a number," if isinstance(cell, str) and cell else "no value"
        raise InputError(
            f"{cells.index.name} {cells.index[row]} has {found} for {cells.columns[column]} at "
            f"{times[row]}. The model needs every value of its latest rows."
        )


def _too_short(rows: int, length: int) -> InputError:
    return InputError(
        f"its history is too short: it has {rows} rows, and the model needs {length}."
    )
