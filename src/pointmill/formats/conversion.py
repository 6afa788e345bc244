"""Writing a cloud in a format other than its own, with every value that the format can hold."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import BinaryIO, Literal

import numpy as np

from pointmill.cloud import ELEVATION, FARTHEST, NEW_Z, PointCloud, finite_points
from pointmill.formats.protocol import Reader, Update, peek
from pointmill.formats.schema import WHOLE_FIELDS, unique_names
from pointmill.outputs import Output
from pointmill.progress import log

_MOST_DECIMALS = 9
_TALLEST = 1e5  # a height, in any unit
_AXES = ("x", "y", "z")

Columns = dict[str, np.ndarray]


@dataclass
class Range:
    """The running range of a column's values, and whether they are whole or fit float32."""

    low: float = 0.0
    high: float = 0.0
    whole: bool = True
    single: bool = True  # whether float32 holds them all
    seen: bool = False

    def add(self, values: np.ndarray) -> None:
        if values.dtype.kind == "f":
            with np.errstate(invalid="ignore", over="ignore"):
                self.whole = self.whole and bool((values % 1 == 0).all())
                narrow = values.astype(np.float32)
                self.single = self.single and np.array_equal(narrow, values, equal_nan=True)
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
    """The columns and metadata that a new file is written from. The first are x, y and z."""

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
    """A format's writer of new files, and the optional content that the format can hold."""

    create: Callable[[BinaryIO, Table], None]
    holds: Collection[Literal["crs", "nan", "text"]]


@dataclass
class _ColumnStats:
    """The column statistics that the first pass collects."""

    count: int = 0
    dropped: int = 0  # points with no position
    types: dict[str, np.dtype] = field(default_factory=dict)
    ranges: dict[str, Range] = field(default_factory=dict)  # of the numeric columns
    decimals: int = 0  # of the coordinates; it stops once past the most

    def add(self, columns: Columns, dropped: int) -> None:
        self.count += len(columns["x"])
        self.dropped += dropped
        for name, values in columns.items():
            self.types[name] = values.dtype
            if values.dtype.kind in "biuf":
                self.ranges.setdefault(name, Range()).add(values)
        while self.decimals <= _MOST_DECIMALS and not _has_decimals(columns, self.decimals):
            self.decimals += 1


def convert(
    reader: Reader,
    creator: Creator,
    output: Output,
    updates: Iterator[Update] | None,
    threads: int,
    wkt: str | None,
) -> None:
    """Write a cloud in another format, with the updates applied.

    One pass finds the narrowest types that lose nothing, and a second writes.
    """
    first, updates = peek(updates) if updates else ({}, None)
    unchanged = [name for name in reader.fields if name not in first]

    def one_pass(changes: Iterator[Update] | None) -> Iterator[tuple[Columns, int]]:
        """The columns of each chunk, and the number of its points that are left out."""
        clouds = reader.chunks(unchanged, threads)
        for cloud, update in zip(clouds, changes or repeat({}), strict=changes is not None):
            xyz, fields = cloud.xyz, {**{n: cloud.fields[n] for n in unchanged}, **update}
            if NEW_Z in first:
                fields[ELEVATION] = xyz[:, 2]
                xyz = np.column_stack([xyz[:, :2], fields.pop(NEW_Z, xyz[:, 2])])
            kept = PointCloud(xyz, fields)
            if "nan" not in creator.holds:
                kept = kept[finite_points(cloud.xyz)]
            yield _columns(kept, "text" in creator.holds), len(cloud) - len(kept)

    stats = _ColumnStats()
    for columns, dropped in one_pass(None):
        stats.add(columns, dropped)
    if NEW_Z in first:
        stats.ranges[NEW_Z] = Range(-_TALLEST, _TALLEST, whole=False, seen=True)
        stats.decimals = max(stats.decimals, 3)
    types = {
        name: _stored_type(name, dtype, stats.ranges.get(name))
        for name, dtype in stats.types.items()
        if name in stats.ranges or "text" in creator.holds
    }
    types |= {name: values.dtype for name, values in first.items()}
    dtype = np.dtype(list(types.items()))
    _warn_of_losses(reader, creator, output, stats)

    table = Table(
        name=str(output),
        suffix=output.suffix,
        count=stats.count,
        dtype=dtype,
        ranges=stats.ranges,
        decimals=stats.decimals if stats.decimals <= _MOST_DECIMALS else None,
        wkt=wkt,
        chunks=(_records(columns, dtype) for columns, _ in one_pass(updates)),
    )
    with output.open() as stream:
        creator.create(stream, table)


def _warn_of_losses(reader: Reader, creator: Creator, output: Output, stats: _ColumnStats) -> None:
    lost = []
    if "text" not in creator.holds:
        lost += [f"the text field {name}" for name in stats.types if name not in stats.ranges]
    if stats.dropped:
        lost.append(f"{stats.dropped:,} points without coordinates")
    if lost:
        log.warning("%s has no room for %s of %s.", output, ", ".join(lost), reader.name)


def _columns(cloud: PointCloud, any_name: bool) -> Columns:
    """Flatten a cloud to columns. A field of several values becomes `name_0`, `name_1`, ..."""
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
    return dict(
        zip(unique_names(name for name, _ in columns), (v for _, v in columns), strict=True)
    )


def _has_decimals(columns: Columns, decimals: int) -> bool:
    """Whether rounding changes no coordinate, and float64 has the digits to show that."""
    for values in (columns[axis] for axis in _AXES):
        values = values[np.abs(values) < FARTHEST]
        noise = max(2 * np.spacing(np.abs(values).max(initial=0)), 1e-12)
        if 100 * noise > 10.0**-decimals or (np.abs(values.round(decimals) - values) > noise).any():
            return False
    return True


def _stored_type(name: str, dtype: np.dtype, value_range: Range | None) -> np.dtype:
    """The type that a column is written in."""
    if value_range is None:
        return np.dtype(object)
    if name in _AXES:
        return np.dtype("<f4" if value_range.single else "<f8")
    if dtype.kind == "b" or (dtype.itemsize == 8 and (dtype.kind != "f" or name in WHOLE_FIELDS)):
        for narrow in map(np.dtype, ("u1", "<u2", "<i2", "<u4", "<i4")):
            if value_range.within(np.iinfo(narrow).min, np.iinfo(narrow).max):
                return narrow
    if dtype.kind == "f":
        return np.dtype("<f4" if dtype.itemsize <= 4 else "<f8")
    return dtype.newbyteorder("<")


def _records(columns: Columns, dtype: np.dtype) -> np.ndarray:
    records = np.empty(len(columns["x"]), dtype)
    for name in dtype.names or ():
        records[name] = columns[name]
    return records
