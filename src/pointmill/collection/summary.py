"""The first phase: a file's points, sorted into the squares of one global grid.

The points take ten bytes each, and are deleted when a run ends well. A small index of the squares
is kept, with a digest of each, by which a rerun knows what has changed.
"""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pointmill.cloud import CONFIDENCE, INSTANCE, PointCloud, class_codes, finite_points
from pointmill.cloud import scalar_field as field_of
from pointmill.collection.cache import Cache, cache_key
from pointmill.collection.codes import UNSURE, WITHHELD, Codes, Role
from pointmill.collection.executor import Worker
from pointmill.formats.source import Source
from pointmill.geometry.jit import int64, kernel
from pointmill.geometry.rectangles import lone_squares
from pointmill.geometry.squares import group_by_square

SQUARE, CELLS = 32.0, 8  # metres; and the cells along a square in its map of where points are
TICKS = 2000  # per metre, in plan
UNSURE_BELOW = 0.7  # a confidence
RECORD = np.dtype([("x", "<u2"), ("y", "<u2"), ("z", "<f4"), ("code", "u1"), ("flags", "u1")])
PULSE_FIELDS = "point_source_id", "return_number", "number_of_returns"
PULSE = np.dtype(list(zip(PULSE_FIELDS, ("<u2", "u1", "u1"), strict=True)))  # 0 where unknown
# The columns of an index. A digest is a sum over points, so their order does not matter.
POINTS, TERRAIN_POINTS, DIGEST, TERRAIN_DIGEST, OCCUPIED = range(5)

_SIDE = int(SQUARE * TICKS)
_TERRAIN, _IGNORED = int(Role.TERRAIN), int(Role.IGNORED)


@dataclass(frozen=True)
class Content:
    """What the summaries of a run hold."""

    codes: Codes
    only_terrain: bool = False
    for_check: bool = False  # with each point's `PULSE`, and whether the model was unsure of it
    # Beside each point: its number in the file, or else the `instance_id` that it may have.
    numbers: bool = False
    guessed: tuple[Role, ...] = ()  # the roles that a model gives to points of unknown codes

    def key(self, file: Source) -> str:
        return cache_key(self, file.hints, file.identity())

    def fields(self, file: Source) -> list[str]:
        wanted = [CONFIDENCE] * self.for_check + [INSTANCE] * (not self.only_terrain)
        present = (name for name in wanted if name in file.fields)
        return ["classification", "withheld", *present, *self.pulse_fields(file)]

    def pulse_fields(self, file: Source) -> list[str]:
        return [name for name in PULSE_FIELDS if self.for_check and name in file.fields]


@dataclass(frozen=True)
class Summary:
    """The index of one file's squares. Its points are in the cache while `has_points`."""

    key: str
    squares: np.ndarray  # S x 2
    table: np.ndarray  # S x 5 uint64
    boxes: np.ndarray  # S x 2 x 2, around the points of each that are not ignored
    roles: np.ndarray  # the points of each role
    codes: np.ndarray  # and of each code

    @classmethod
    def load(cls, cache: Cache, key: str) -> "Summary":
        return cls(key, **cache.get(key))

    def has_points(self, cache: Cache) -> bool:
        return f"{self.key}.runs" in cache

    @cached_property
    def bounds(self) -> np.ndarray:
        """The 2 x 2 bounds of the points, but for strays in plan. They are infinite with none."""
        boxes = self.boxes[~lone_squares(self.squares, self.table[:, POINTS])]
        return np.array([boxes[:, 0].min(0, initial=np.inf), boxes[:, 1].max(0, initial=-np.inf)])

    @property
    def points(self) -> int:
        """The number of points that are not ignored."""
        return int(self.roles.sum() - self.roles[Role.IGNORED])

    @cached_property
    def area(self) -> float:
        """Roughly the square metres that have points."""
        return float(np.bitwise_count(self.table[:, OCCUPIED]).sum() * (SQUARE / CELLS) ** 2)


class SummaryWriter:
    """Takes a file's chunks in order: in metres, with the fields that `Content.fields` names."""

    def __init__(
        self, content: Content, cache: Cache, stack: ExitStack, has_road_code: bool = True
    ) -> None:
        self._content, self._cache, self._stack = content, cache, stack
        self._roles = content.codes.roles(has_road_code)
        self._draft = f"{secrets.token_hex(8)}.draft"
        self._streams = {
            ending: stack.enter_context(cache.writing(f"{self._draft}.{ending}"))
            for ending in ("points", "tags", "pulses")
        }
        self._runs = [np.empty((0, 4), np.int64)]  # the square, the start and the count
        self._tables, self._boxes = [np.empty((0, 5), np.uint64)], [np.empty((0, 2, 2))]
        self._counts, self._read, self._written = np.zeros((8, 256), np.int64), 0, 0

    def add(self, cloud: PointCloud, guesses: np.ndarray | None = None) -> None:
        """Add a chunk. `guesses` are a model's codes for its points."""
        content, codes, tags = self._content, class_codes(cloud), None
        flags = self._roles.take(codes)
        if guesses is not None:
            guessed = self._roles[guesses]
            flags = np.where(
                (flags == Role.UNKNOWN) & np.isin(guessed, content.guessed), guessed, flags
            )
        if "withheld" in cloud.fields:
            flags[field_of(cloud, "withheld") != 0] = Role.IGNORED | WITHHELD
        if content.for_check and CONFIDENCE in cloud.fields:
            confidence = field_of(cloud, CONFIDENCE)  # it is 0 where the model left a point alone
            flags[(confidence > 0) & (confidence < UNSURE_BELOW)] |= UNSURE
        if content.numbers:
            tags = np.arange(self._read, self._read + len(cloud), dtype=np.uint32)
        elif INSTANCE in cloud.fields and not content.only_terrain:
            tags = np.nan_to_num(field_of(cloud, INSTANCE)).clip(0).astype(np.uint32)
        self._read += len(cloud)
        finite = finite_points(cloud.xyz)
        xyz = np.ascontiguousarray(cloud.xyz[finite])
        _plan_in_ticks(xyz, ticks := np.empty(xyz.shape))
        groups = group_by_square(ticks, _SIDE)
        records, order = np.empty(len(ticks), RECORD), groups.order
        table, kept = np.zeros((len(groups.counts), 5), np.uint64), np.zeros_like(groups.counts)
        boxes = np.tile([[np.inf], [-np.inf]], (len(table), 1, 2))
        labels = np.ascontiguousarray(codes[finite]), flags[finite]
        marks = (
            np.zeros(len(ticks), np.uint32)
            if tags is None
            else tags[finite] * (not content.numbers)
        )
        if content.for_check:
            marks = marks ^ (pulses := _pulses(cloud)[finite]) * np.uint32(0x9E3779B1)
            self._streams["pulses"].write(pulses[order].view(np.uint8).data)
        _pack(
            ticks,
            *labels,
            marks,
            order,
            groups.counts,
            content.only_terrain,
            records,
            kept,
            table,
            boxes,
            self._counts,
        )
        self._runs.append(
            np.column_stack([groups.squares, self._written + kept.cumsum() - kept, kept])
        )
        self._tables.append(table)
        self._boxes.append(boxes / TICKS)
        self._streams["points"].write(records[: kept.sum()].view(np.uint8).data)
        if tags is not None:
            self._streams["tags"].write(tags[finite][order].view(np.uint8).data)
        self._written += int(kept.sum())

    def finish(self, key: str) -> Summary:
        """Give the summary its name, once all the chunks are in."""
        self._stack.close()
        for ending in self._streams:
            (self._cache.folder / f"{self._draft}.{ending}").replace(
                self._cache.folder / f"{key}.{ending}"
            )
        runs = np.concatenate(self._runs)
        order = np.lexsort([runs[:, 1], runs[:, 0]])
        runs, table, boxes = (
            runs[order],
            np.vstack(self._tables)[order],
            np.vstack(self._boxes)[order],
        )
        starts = np.flatnonzero(np.diff(runs[:, :2], axis=0, prepend=runs[:1, :2] - 1).any(axis=1))
        sums = np.add.reduceat(table, starts)
        sums[:, OCCUPIED] = np.bitwise_or.reduceat(table[:, OCCUPIED], starts)
        ends = np.minimum.reduceat(boxes[:, 0], starts), np.maximum.reduceat(boxes[:, 1], starts)
        index = {"squares": runs[starts, :2], "table": sums, "boxes": np.stack(ends, axis=1)}
        index |= {"roles": self._counts.sum(axis=1), "codes": self._counts.sum(axis=0)}
        self._cache.put(f"{key}.runs", {"runs": runs[runs[:, 3] > 0]})
        self._cache.put(key, index)
        return Summary(key, **index)


@contextmanager
def summarising(content: Content, file: Source, cache: Cache) -> Iterator[SummaryWriter]:
    """Yield a writer, whose drafts are removed unless it is finished."""
    with ExitStack() as stack:
        yield SummaryWriter(content, cache, stack, file.reader.has_road_code)


def summarise(content: Content, file: Source, cache: Cache, worker: Worker) -> Summary:
    """Read a file for its summary alone."""
    with summarising(content, file, cache) as writer:
        key = content.key(file)
        for chunk in file.chunks(content.fields(file), worker.threads):
            writer.add(chunk)
            worker.advance(len(chunk))
        return writer.finish(key)


def _pulses(cloud: PointCloud) -> np.ndarray:
    """Each point's `PULSE`, as one number."""
    pulses = np.zeros(len(cloud), PULSE)
    with np.errstate(invalid="ignore"):
        for name in cloud.fields.keys() & PULSE_FIELDS:
            pulses[name] = field_of(cloud, name)
    return pulses.view(np.uint32)


@kernel
def _plan_in_ticks(xyz: np.ndarray, ticks: np.ndarray) -> None:
    for i in range(len(ticks)):
        ticks[i, 0], ticks[i, 1] = np.rint(xyz[i, 0] * TICKS), np.rint(xyz[i, 1] * TICKS)
        ticks[i, 2] = xyz[i, 2]


@kernel
def _pack(
    ticks: np.ndarray,
    codes: np.ndarray,
    flags: np.ndarray,
    marks: np.ndarray,
    order: np.ndarray,
    counts: np.ndarray,
    only_terrain: bool,
    records: np.ndarray,
    kept: np.ndarray,
    table: np.ndarray,
    boxes: np.ndarray,
    tally: np.ndarray,
) -> None:
    """Store the points of each square in turn, and fill its rows of the index."""
    at = stored = 0
    for square in range(len(counts)):
        for _ in range(counts[square]):
            i, at = order[at], at + 1
            x, y, role = int64(ticks[i, 0]) % _SIDE, int64(ticks[i, 1]) % _SIDE, flags[i] & 7
            tally[role, codes[i]] += 1
            place = ((int64(np.rint(ticks[i, 2] * TICKS)) * _SIDE + x) * _SIDE + y) * 0x2545F491
            digest = np.uint64((place ^ place >> 29) * 0x5851F42D4C957F2D)
            mark = np.uint64(2 * (int64(marks[i]) << 16 | int64(codes[i]) << 8 | flags[i]) + 1)
            table[square, DIGEST] += digest * mark
            if role != _IGNORED:
                table[square, POINTS] += np.uint64(1)
                cell = x * CELLS // _SIDE * CELLS + y * CELLS // _SIDE
                table[square, OCCUPIED] |= np.uint64(1) << np.uint64(cell)
                for axis in range(2):
                    boxes[square, 0, axis] = min(boxes[square, 0, axis], ticks[i, axis])
                    boxes[square, 1, axis] = max(boxes[square, 1, axis], ticks[i, axis])
            if role == _TERRAIN:
                table[square, TERRAIN_POINTS] += np.uint64(1)
                table[square, TERRAIN_DIGEST] += digest
            if role == _TERRAIN or not only_terrain:
                record, stored = records[stored], stored + 1
                record.x, record.y, record.z = x, y, ticks[i, 2]
                record.code, record.flags = codes[i], flags[i]
                kept[square] += 1
