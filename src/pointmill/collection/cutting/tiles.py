"""Putting tiles together from their pieces."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pointmill.collection.cache import Cache
from pointmill.collection.cutting.pieces import (
    CODED,
    KIND,
    PLAIN,
    POINTS,
    SHARED,
    TILE,
    Packer,
    pieces_key,
)
from pointmill.collection.executor import Worker
from pointmill.errors import explaining_os_errors
from pointmill.formats import open_cloud
from pointmill.formats.las import laz
from pointmill.formats.las.layout import Layout, Tally
from pointmill.formats.las.records import fingerprints
from pointmill.outputs import Output
from pointmill.spill import SCRATCH_REMEDY


@dataclass(frozen=True)
class Tile:
    """An output, with the key and the table of its pieces in each file that has any."""

    output: Output
    layout: Layout
    parts: Sequence[tuple[str, np.ndarray]]
    tally: np.ndarray  # without the shared points

    @property
    def points(self) -> int:
        return sum(int(table[:, POINTS].sum()) for _, table in self.parts)


def write_tiles(
    tiles: Sequence[Tile], compressed: bool, cache: Cache, worker: Worker
) -> list[np.ndarray]:
    """Write tiles of one point format, and return their tallies.

    Their last chunks are compressed together, which keeps every core busy on small tiles.
    """
    tallies, folder = [Tally(tile.tally) for tile in tiles], Path(tempfile.gettempdir())
    with tempfile.TemporaryFile() as rest:
        with explaining_os_errors(folder, "hold scratch data", SCRATCH_REMEDY):
            packer = Packer(rest, tiles[0].layout, True, worker.threads)
            for number, tile in enumerate(tiles if compressed else ()):
                for records in _plain_records(tile, tallies[number], cache):
                    packer.add(number, records)
                    worker.advance(0)
            table = packer.finish(is_last=True)
        for number, (tile, tally) in enumerate(zip(tiles, tallies, strict=True)):
            if compressed:
                _write_laz(tile, tally, cache, _read(rest, table[table[:, TILE] == number]))
            elif tile.output.suffix == ".las":
                _write_las(tile, tile.output, tally, cache)
            else:
                _write_other(tile, tally, cache, worker.threads)
            worker.advance(tile.points)
    return [tally.row for tally in tallies]


def _write_laz(tile: Tile, tally: Tally, cache: Cache, last: Iterator[tuple[int, bytes]]) -> None:
    def chunks() -> Iterator[tuple[int, bytes]]:
        for key, table in tile.parts:
            yield from _pieces(cache, key, table[table[:, KIND] == CODED])
        yield from last

    layout = tile.layout
    with tile.output.open() as out, laz.writing(), layout.writing(out, tally, compressed=True):
        laz.write_chunks(out, laz.describe(layout.point_format, layout.size), chunks())


def _write_las(tile: Tile, output: Output, tally: Tally, cache: Cache) -> None:
    with output.open() as out, tile.layout.writing(out, tally, compressed=False):
        out.writelines(records.data for records in _plain_records(tile, tally, cache))


def _write_other(tile: Tile, tally: Tally, cache: Cache, threads: int) -> None:
    with tempfile.TemporaryDirectory(prefix="pointmill-") as folder:
        plain = replace(Output.unrecorded(Path(folder, "plain.las")), draft_of=tile.output.path)
        _write_las(tile, plain, tally, cache)
        open_cloud(plain.path).copy_to(tile.output, threads)


def _plain_records(tile: Tile, tally: Tally, cache: Cache) -> Iterator[np.ndarray]:
    """Those that are not compressed yet, without the points that an earlier file has too."""
    seen, layout = np.empty(0, np.uint64), tile.layout
    for number, (key, table) in enumerate(tile.parts, 1):
        marks, plain = [seen], table[table[:, KIND] != CODED]
        for kind, (_, content) in zip(plain[:, KIND], _pieces(cache, key, plain), strict=True):
            records = np.frombuffer(content, np.uint8).reshape(-1, layout.size)
            if kind == SHARED and len(tile.parts) > 1:
                own = fingerprints(records, layout)
                marks += [own] * (number < len(tile.parts))
                if len(seen):
                    records = records[seen.take(np.searchsorted(seen, own), mode="clip") != own]
            if kind != PLAIN:
                tally.add(records, layout.format_id)
            yield records
        if len(marks) > 1:
            seen = np.concatenate(marks)
            del marks
            seen.sort()


def _pieces(cache: Cache, key: str, table: np.ndarray) -> Iterator[tuple[int, bytes]]:
    try:
        with (cache.folder / pieces_key(key)).open("rb") as stream:
            yield from _read(stream, table)
    except OSError as error:
        raise cache.damaged(pieces_key(key), error) from None


def _read(stream: BinaryIO, table: np.ndarray) -> Iterator[tuple[int, bytes]]:
    for points, start, size in table[:, POINTS:].tolist():
        stream.seek(start)
        if len(content := stream.read(size)) < size:
            raise OSError("it is cut short")
        yield points, content
