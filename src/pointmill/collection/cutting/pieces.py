"""Splitting one file's points into pieces by tile, which wait in the cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from pointmill.collection.cache import Cache
from pointmill.collection.executor import Worker
from pointmill.collection.region import Region, bounds_of
from pointmill.formats.las import laz
from pointmill.formats.las.layout import Layout, Tally, codes_of
from pointmill.formats.las.records import Recasting, RecordReader, Wanted
from pointmill.geometry.rectangles import within

# A piece is a chunk of LAZ, plain records, or plain records that another file may have too.
CODED, PLAIN, SHARED = range(3)
TILE, KIND, POINTS, START, SIZE = range(5)  # the columns of a table of pieces

_MOST_WAITING = 96 * 2**20  # bytes
_LOOSE = 10  # steps of the scale, by which a header may round its bounds


class Packer:
    """Writes each tile's records as pieces. If it `compresses`, most become whole chunks."""

    def __init__(self, out: BinaryIO, layout: Layout, compresses: bool, threads: int) -> None:
        self._out, self._layout, self._compresses, self._threads = out, layout, compresses, threads
        self._waiting: dict[int, list[np.ndarray]] = defaultdict(list)
        self._counts: dict[int, int] = defaultdict(int)
        self._chunks: list[tuple[int, np.ndarray]] = []
        self._rows: list[tuple[int, ...]] = []

    def add(self, tile: int, records: np.ndarray) -> None:
        if not self._compresses:
            return self.write(tile, PLAIN, len(records), records.data)
        self._waiting[tile].append(records)
        self._counts[tile] += len(records)
        if self._counts[tile] >= laz.USUAL_CHUNK:
            lacking = laz.USUAL_CHUNK - (self._counts[tile] - len(records))
            first, *chunks, rest = np.split(
                records, range(lacking, len(records) + 1, laz.USUAL_CHUNK)
            )
            first = np.concatenate([*self._waiting[tile][:-1], first])
            self._chunks += [(tile, own) for own in (first, *chunks)]
            self._waiting[tile], self._counts[tile] = [rest.copy()], len(rest)
            if len(self._chunks) >= 4 * self._threads:
                self._encode(len(self._chunks) // self._threads * self._threads)
        return None

    def make_room(self) -> None:
        """Write what waits for its chunk to fill, if that has become too much."""
        if sum(self._counts.values()) * self._layout.size > _MOST_WAITING:
            self._write_waiting()

    def write(self, tile: int, kind: int, points: int, content: memoryview) -> None:
        if points:
            self._rows.append((tile, kind, points, self._out.tell(), self._out.write(content)))

    def finish(self, *, is_last: bool) -> np.ndarray:
        """Return the table. If no more points can come, each tile's last chunk may be short."""
        if is_last:
            self._chunks += [
                (t, np.concatenate(self._waiting.pop(t))) for t, n in self._counts.items() if n
            ]
        self._encode(len(self._chunks))
        self._write_waiting()
        return np.array(self._rows, np.int64).reshape(-1, 5)

    def _encode(self, count: int) -> None:
        due, self._chunks = self._chunks[:count], self._chunks[count:]
        coded = laz.encode_chunks(self._layout.point_format, [own for _, own in due], self._threads)
        for (tile, records), chunk in zip(due, coded, strict=True):
            self.write(tile, CODED, len(records), chunk)

    def _write_waiting(self) -> None:
        for tile, parts in self._waiting.items():
            self.write(tile, PLAIN, sum(map(len, parts)), np.concatenate(parts).data)
        self._waiting.clear()
        self._counts.clear()


@dataclass(frozen=True)
class Split:
    """The index of one file's pieces. It stays when they are deleted."""

    key: str
    names: np.ndarray  # of its tiles
    pieces: np.ndarray
    tallies: np.ndarray  # a row for each tile, without the shared points
    codes: np.ndarray  # its points in any tile, by their old codes
    astray: np.ndarray  # the number in the area, but in no tile
    beyond: np.ndarray  # whether it has points outside its stated bounds

    @classmethod
    def load(cls, cache: Cache, key: str) -> "Split":
        return cls(key, **cache.get(key))


def pieces_key(key: str) -> str:
    return f"{key}.pieces"


@dataclass(frozen=True)
class Splitting:
    """The work on one file."""

    reader: RecordReader
    recasting: Recasting
    region: Region
    wanted: Wanted | None
    bounds: np.ndarray | None  # that its header states, if any other file relies on them
    others: Sequence[np.ndarray]  # the bounds of the files that may have some of its points
    compresses: bool
    cache: Cache
    key: str

    def __call__(self, worker: Worker) -> Split:
        old, layout, numbers = self.recasting.old, self.recasting.new, dict[str, int]()
        tallies, codes, astray = defaultdict[int, Tally](Tally), np.zeros(256, np.int64), 0
        with self.cache.writing(pieces_key(self.key), sync=True) as out, laz.writing():
            packer, start, beyond = Packer(out, layout, self.compresses, worker.threads), 0, False
            for records in self.reader.records(worker.threads, self.wanted):
                xy = self.recasting.place(records)
                groups, is_shared = list(self.region.groups(xy)), None
                if self.bounds is not None and len(xy):
                    span = bounds_of(xy)
                    is_shared = self._shared(xy, *span)
                    beyond |= not within(span, self.bounds, _LOOSE * layout.scales[0]).all()
                astray += self.region.count_astray(xy, sum(len(own) for _, own in groups))
                for name, members in groups:
                    tile = numbers.setdefault(name, len(numbers))
                    for kind, rows, chunk in self._parts(records, start, members, is_shared):
                        codes += np.bincount(codes_of(rows, old.format_id), minlength=256)
                        rows = self.recasting.fields(rows)
                        if kind != SHARED:
                            tallies[tile].add(rows, layout.format_id)
                        if kind == PLAIN:
                            packer.add(tile, rows)
                        else:
                            packer.write(tile, kind, len(rows), memoryview(chunk) or rows.data)
                packer.make_room()
                worker.advance(len(records))
                start += len(records)
            if not (numbers or self.region.cuts):
                numbers[""] = 0  # an empty file has an empty copy
            index = {
                "names": np.array([*numbers], "U200" if not numbers else str),
                "pieces": packer.finish(is_last=self.region.grid is None),
                "tallies": np.array([tallies[tile].row for tile in numbers.values()], np.int64),
                "codes": codes,
                "astray": np.array(astray),
                "beyond": np.array(beyond),
            }
        self.cache.put(self.key, index)
        return Split(self.key, **index)

    def _parts(
        self, records: np.ndarray, start: int, members: np.ndarray, is_shared: np.ndarray | None
    ) -> Iterator[tuple[int, np.ndarray, bytes]]:
        """A tile's records by their kind. A chunk that it has whole is not compressed again."""
        if is_shared is not None and (own := is_shared.take(members)).any():
            yield SHARED, records.take(members[own], axis=0), b""
            members = members[~own]
        size, reader = laz.USUAL_CHUNK, self.reader
        can_copy = self.compresses and reader.has_usual_chunks and not reader.is_indexed
        if len(members) >= size and can_copy and self.recasting.keeps_chunks:
            edges = np.arange(-start % size, len(records) + 1, size)
            places = np.searchsorted(members, edges)
            is_left = np.ones(len(members), bool)
            whole = np.flatnonzero(np.diff(places) == size)
            for n, chunk in zip(
                whole, reader.usual_chunks((start + edges[whole]).tolist()), strict=True
            ):
                rows, is_left[places[n] : places[n + 1]] = records[edges[n] : edges[n + 1]], False
                yield CODED, rows, rows[0, :12].tobytes() + chunk[12:]
            members = members[is_left]
        yield PLAIN, records if len(members) == len(records) else records.take(members, axis=0), b""

    def _shared(self, xy: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray | None:
        found = None
        for box in (own for own in self.others if ((own[0] <= high) & (own[1] >= low)).all()):
            found = within(xy, box, 0) if found is None else found | within(xy, box, 0)
        return found
