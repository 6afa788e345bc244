"""The points of any box of a survey, read from the summaries of the files that reach it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from pointmill.collection.cache import Cache, read_arrays
from pointmill.collection.codes import COPY
from pointmill.collection.summary import PULSE, RECORD, SQUARE, TICKS
from pointmill.geometry.jit import kernel
from pointmill.geometry.rectangles import within
from pointmill.storage import file_stamp

_PIECE = 2_500_000  # points
_KEY = np.array([2**42 + 15, 2**21 + 17, 1])  # makes one number of a place in millimetres


@dataclass(frozen=True)
class Tile:
    """A file of a survey. Of a point that two files have, that of the lower `rank` counts."""

    rank: int
    key: str  # of its summary
    bounds: np.ndarray  # 2 x 2


@dataclass(frozen=True)
class Points:
    """Points in metres, with the flags of `codes`."""

    xyz: np.ndarray
    codes: np.ndarray
    flags: np.ndarray
    ranks: np.ndarray  # of their tiles
    tags: np.ndarray  # as `Content.numbers` says; 0 if there are none
    pulses: np.ndarray  # of `PULSE`

    def __getitem__(self, chosen: np.ndarray) -> "Points":
        return Points(*(own.compress(chosen, axis=0) for own in vars(self).values()))


def squares_of(box: np.ndarray) -> np.ndarray:
    """The first and the last square that a 2 x 2 box reaches. Its far edges are not part of it."""
    return np.array([np.floor(box[0] / SQUARE), np.ceil(box[1] / SQUARE) - 1], np.int64)


def read_points(
    cache: Cache, tiles: Sequence[Tile], box: np.ndarray, chosen: np.ndarray
) -> Iterator[Points]:
    """The points in a box whose flags the table `chosen` admits, a bounded number at a time."""
    (left, front), (right, back) = squares_of(box)
    tables = [np.empty((0, 5), np.int64)]
    for number, tile in enumerate(tiles):
        runs = _runs(path := cache.folder / f"{tile.key}.runs", file_stamp(path))
        runs = runs[slice(*np.searchsorted(runs[:, 0], [left, right + 1]))]
        runs = runs[(runs[:, 1] >= front) & (runs[:, 1] <= back)]
        tables.append(np.column_stack([runs, np.full(len(runs), number)]))
    runs = np.concatenate(tables)
    runs = runs[np.lexsort([runs[:, 1], runs[:, 0]])]
    # A piece ends between two squares, so that copies meet, unless one square is larger than that.
    before = runs[:, 3].cumsum() - runs[:, 3]
    is_first = np.diff(runs[:, :2], axis=0, prepend=runs[:1, :2] - 1).any(axis=1)
    start = np.maximum.accumulate(before * is_first)
    pieces = start // _PIECE + (before - start) // _PIECE
    for own in np.split(runs, np.flatnonzero(np.diff(pieces)) + 1):
        yield _read(cache, tiles, own[np.lexsort([own[:, 2], own[:, 4]])], box, chosen)


@lru_cache(maxsize=64)
def _runs(path: Path, stamp: str) -> np.ndarray:
    """The `stamp` is there because the same points may be read again in another order."""
    with path.open("rb") as stream:
        return read_arrays(stream)["runs"]


def _read(
    cache: Cache, tiles: Sequence[Tile], runs: np.ndarray, box: np.ndarray, chosen: np.ndarray
) -> Points:
    """Read runs that are sorted by tile."""
    total = int(runs[:, 3].sum())
    records, (tags, pulses), at = np.empty(total, RECORD), np.zeros((2, total), np.uint32), 0
    for number in np.unique(runs[:, 4]).tolist():
        own = runs[runs[:, 4] == number, 2:4]
        for ending, column in (("points", records), ("tags", tags), ("pulses", pulses)):
            _gather(cache, f"{tiles[number].key}.{ending}", own, column[at:])
        at += own[:, 1].sum()
    xyz, rows = np.empty((total, 3)), np.empty(total, np.int32)
    codes, flags = np.empty((2, total), np.uint8)
    count = _unpack(records, runs, box, chosen, xyz, codes, flags, rows)
    rows, ends = rows[:count], np.searchsorted(rows[:count], runs[:, 3].cumsum())
    ranks = np.array([tile.rank for tile in tiles], np.int32)[runs[:, 4]]
    ranks = np.repeat(ranks, np.diff(ends, prepend=0))
    tags, pulses = (own.take(rows) if own.any() else own[:count] for own in (tags, pulses))
    points = Points(xyz[:count], codes[:count], flags[:count], ranks, tags, pulses.view(PULSE))
    _mark_copies(points, [tiles[number] for number in np.unique(runs[:, 4]).tolist()])
    return points


def _gather(cache: Cache, key: str, runs: np.ndarray, rows: np.ndarray) -> None:
    """Fill the first rows from runs of a file. An empty file leaves them as they are."""
    rest, ends = rows.view(np.uint8).data, runs.sum(axis=1)
    firsts = np.flatnonzero(runs[:, 0] != np.roll(ends, 1))  # of runs that follow on no other
    joined = np.column_stack([runs[firsts, 0], np.add.reduceat(runs[:, 1], firsts)])
    try:
        with (cache.folder / key).open("rb", buffering=0) as stream:
            for start, size in (joined * rows.itemsize).tolist() if stream.seek(0, 2) else ():
                stream.seek(start)
                if stream.readinto(rest[:size]) != size:
                    raise OSError("it is cut short")
                rest = rest[size:]
    except OSError as error:
        raise cache.damaged(f"{key.partition('.')[0]}.runs", error) from None


def _mark_copies(points: Points, tiles: Sequence[Tile]) -> None:
    """Flag the points that an earlier tile has too, as tiles with a buffer do."""
    bounds = np.array([tile.bounds for tile in tiles]).reshape(-1, 2, 2)
    low, high = (
        np.maximum(bounds[:, None, 0], bounds[:, 0]),
        np.minimum(bounds[:, None, 1], bounds[:, 1]),
    )
    meets = (low <= high).all(axis=2) & ~np.eye(len(tiles), dtype=bool)
    shared = np.zeros(len(points.xyz), bool)
    for tile, others in zip(tiles, meets, strict=True):
        own = slice(*np.searchsorted(points.ranks, [tile.rank, tile.rank + 1]))
        for box in bounds[others]:
            shared[own] |= within(points.xyz[own], box, 0)
    if len(found := np.flatnonzero(shared)):
        keys = np.rint(points.xyz[found] * 1000 + 0.25).astype(np.int64) @ _KEY
        _, firsts, own_first = np.unique(keys, return_index=True, return_inverse=True)
        ranks = points.ranks[found]
        points.flags[found[ranks != ranks[firsts][own_first]]] |= COPY


@kernel
def _unpack(
    records: np.ndarray,
    runs: np.ndarray,
    box: np.ndarray,
    chosen: np.ndarray,
    xyz: np.ndarray,
    codes: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
) -> int:
    at = count = 0
    for run in range(len(runs)):
        east, north = runs[run, 0] * SQUARE * TICKS, runs[run, 1] * SQUARE * TICKS
        for _ in range(runs[run, 3]):
            record = records[at]
            x, y = (east + record.x) / TICKS, (north + record.y) / TICKS
            if chosen[record.flags] and box[0, 0] <= x < box[1, 0] and box[0, 1] <= y < box[1, 1]:
                xyz[count, 0], xyz[count, 1], xyz[count, 2] = x, y, record.z
                codes[count], flags[count], rows[count] = record.code, record.flags, at
                count += 1
            at += 1
    return count
