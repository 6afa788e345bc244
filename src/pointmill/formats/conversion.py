"""Writing a cloud in a format other than its own, with every value that the format can hold."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from pointmill.cloud import FARTHEST, PointCloud, finite_points
from pointmill.crs import Units
from pointmill.formats.protocol import Reader, Update, peek
from pointmill.formats.schema import WHOLE_FIELDS, distinct
from pointmill.progress import log
from pointmill.storage import atomic_file

_MOST_DECIMALS = 9
_AXES = ("x", "y", "z")


@dataclass
class Range:
    """Of the values in a column."""

    low: float = 0.0
    high: float = 0.0
    whole: bool = True
    single: bool = True  # whether float32 holds them all
    seen: bool = False

    def add(self, values: np.ndarray) -> None:
        if values.dtype.kind == "f":
            with np.errstate(invalid="ignore", over="ignore"):
                self.whole = self.whole and bool((values % 1 == 0).all())
                self.single = self.single and np.array_equal(values.astype("f4"), values, True)
            values = values[np.isfinite(values)]
        if len(values):
            low, high = values.min().item(), values.max().item()
            self.low = min(self.low, low) if self.seen else low
            self.high = max(self.high, high) if self.seen else high
            self.seen = True

    def within(self, low: float, high: float) -> bool:
        return self.whole and low <= self.low and self.high <= high


@dataclass(frozen=True)
class Table:
    """All that a new file is made from. Its columns start with x, y and z."""

    name: str
    suffix: str
    count: int
    dtype: np.dtype  # little-endian numbers; objects for text
    ranges: dict[str, Range]  # of the numeric columns
    decimals: int | None  # as many as the coordinates have, if that is few
    wkt: str | None
    chunks: Iterator[np.ndarray]


@dataclass(frozen=True)
class Creator:
    create: Callable[[BinaryIO, Table], None]
    holds: Collection[Literal["crs", "nan", "text"]]


def convert(
    reader: Reader, creator: Creator, path: Path, updates: Iterator[Update] | None, threads: int
) -> None:
    """One pass finds the narrowest types that lose nothing, and a second writes."""
    first, updates = peek(updates) if updates else ({}, None)
    own = [name for name in reader.fields if name not in first]

    def tables(changes: Iterator[Update] | None) -> Iterator[tuple[dict[str, np.ndarray], int]]:
        for cloud in reader.chunks(own, threads):
            fields = {name: cloud.fields[name] for name in own} | {
                **(next(changes) if changes else {})
            }
            kept = PointCloud(cloud.xyz, fields)
            kept = kept if "nan" in creator.holds else kept[finite_points(cloud.xyz)]
            yield _columns(kept, "text" in creator.holds), len(cloud) - len(kept)
        for _ in changes or ():
            raise ValueError("more updates than chunks")

    count = dropped = 0
    types, ranges, decimals = dict[str, np.dtype](), dict[str, Range](), 0
    for columns, missing in tables(None):
        count, dropped = count + len(columns["x"]), dropped + missing
        for name, values in columns.items():
            types[name] = values.dtype
            if values.dtype.kind in "biuf":
                ranges.setdefault(name, Range()).add(values)
        while decimals <= _MOST_DECIMALS and not _has_decimals(columns, decimals):
            decimals += 1

    words = [name for name in types if name not in ranges and "text" not in creator.holds]
    layout = {n: _stored_type(n, t, ranges.get(n)) for n, t in types.items() if n not in words}
    dtype = np.dtype(list((layout | {name: v.dtype for name, v in first.items()}).items()))
    crs = reader.crs()
    left_out = [*reader.besides, *(f"the text field {name}" for name in words)]
    left_out += [f"{dropped:,} points without coordinates"] * bool(dropped)
    left_out += ["the CRS"] * bool(crs.name and "crs" not in creator.holds)
    if left_out:
        log.warning("%s has no room for %s of %s.", path, ", ".join(left_out), reader.name)
    if crs.units not in (None, Units()) and not (crs.wkt and "crs" in creator.holds):
        log.warning("%s cannot state its units (%s). Use it with --units.", path, crs.units)

    chunks = (_records(columns, dtype) for columns, _ in tables(updates))
    few = decimals if decimals <= _MOST_DECIMALS else None
    table = Table(str(path), path.suffix.lower(), count, dtype, ranges, few, crs.wkt, chunks)
    with atomic_file(path) as stream:
        creator.create(stream, table)


def _columns(cloud: PointCloud, any_name: bool) -> dict[str, np.ndarray]:
    """A field of several values becomes `name_0`, `name_1` and so on."""
    columns = list(zip(_AXES, cloud.xyz.T, strict=True))
    for name, values in cloud.fields.items():
        word = name if any_name else re.sub(r"[^!-~]", "_", name)
        if values.dtype.kind == "S":
            values = np.char.decode(values, errors="surrogateescape")
        if values.ndim == 1:
            columns.append((word, values))
        else:
            parts = values.reshape(len(values), int(np.prod(values.shape[1:]))).T
            columns += [(f"{word}_{index}", part) for index, part in enumerate(parts)]
    return dict(zip(distinct(name for name, _ in columns), (v for _, v in columns), strict=True))


def _has_decimals(columns: dict[str, np.ndarray], decimals: int) -> bool:
    """To within the rounding of a scale and an offset, and not merely for lack of digits."""
    for values in (columns[axis] for axis in _AXES):
        values = values[np.abs(values) < FARTHEST]
        noise = max(2 * np.spacing(np.abs(values).max(initial=0)), 1e-12)
        if 100 * noise > 10.0**-decimals or (np.abs(values.round(decimals) - values) > noise).any():
            return False
    return True


def _stored_type(name: str, dtype: np.dtype, found: Range | None) -> np.dtype:
    if found is None:
        return np.dtype(object)
    if name in _AXES:
        return np.dtype("<f4" if found.single else "<f8")
    if dtype.kind == "b" or (dtype.itemsize == 8 and (dtype.kind != "f" or name in WHOLE_FIELDS)):
        for narrow in map(np.dtype, ("u1", "<u2", "<i2", "<u4", "<i4")):
            if found.within(np.iinfo(narrow).min, np.iinfo(narrow).max):
                return narrow
    if dtype.kind == "f":
        return np.dtype("<f4" if dtype.itemsize <= 4 else "<f8")
    return dtype.newbyteorder("<")


def _records(columns: dict[str, np.ndarray], dtype: np.dtype) -> np.ndarray:
    records = np.empty(len(columns["x"]), dtype)
    for name in dtype.names or ():
        records[name] = columns[name]
    return records
