"""Reading a PCD file in chunks, and writing it back with its classes, grid and viewpoint."""

from collections.abc import Collection, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from pointmill import extras
from pointmill.cloud import PointCloud
from pointmill.crs import Crs
from pointmill.decoding import as_text
from pointmill.formats.original import Original
from pointmill.formats.pcd import compression
from pointmill.formats.pcd.header import Header
from pointmill.formats.protocol import DamageError, Reader, Update, chunk_points, peek
from pointmill.formats.records import added, check_room, count_values, read_records, updated
from pointmill.formats.rows import Block, Dialect, Lines, as_declared
from pointmill.formats.schema import Schema
from pointmill.outputs import Output

SHIFTS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}  # within a packed colour

_PACKED = {"rgb": list(SHIFTS)[:3], "rgba": list(SHIFTS)}
_SPACES = Dialect()


class PcdFile(Reader):
    """Reads PCD, and rewrites it in the same encoding."""

    rewrites = (".pcd",)

    def __init__(self, original: Original, columns: Sequence[str] | None) -> None:
        self._original, self.name = original, original.name
        with original.open() as stream:
            self._header = header = Header.read(stream)
            self._body, self._dtype = stream.tell(), header.dtype
            self._schema = Schema.of(header.dtype, header.padding)
            self._check_body(stream)
        self.count, self.format = header.count, f"PCD, {header.encoding}"
        stored = self._schema.fields
        packed = [n for n in _PACKED if n in stored and header.dtype[stored[n]].itemsize == 4]
        self._colour = packed[0] if packed and not stored.keys() & SHIFTS else ""
        self.fields = tuple(f for n in stored for f in (_PACKED[n] if n == self._colour else [n]))

    def crs(self) -> Crs:
        return self._schema.crs()

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        channels = [name for name in _PACKED.get(self._colour, []) if name in fields]
        stored = [*fields, self._colour] if channels else fields
        needed = self._schema.needed(stored)
        with self._original.open() as stream:
            for records in self._records(stream, needed):
                cloud = self._schema.cloud(records, stored)
                yield self._unpack_colour(cloud, channels) if channels else cloud

    def check_rewrite(self, codes: Collection[int]) -> None:
        self._schema.check_codes(self._dtype, codes, self.name)

    def rewrite(self, output: Output, updates: Iterator[Update], threads: int) -> None:
        (first, updates), schema = peek(updates), self._schema
        with self._original.open() as stream, output.open() as out:
            out.write(self._header.with_fields(added(first, schema)))
            if self._header.encoding == "ascii":
                for block, update in zip(self._blocks(stream), updates, strict=True):
                    text = "".join(_SPACES.rewrite(block, update, schema, self._dtype))
                    out.write(text.encode(errors="surrogateescape"))
                return
            pairs = zip(self._records(stream, ()), updates, strict=True)
            chunks = (updated(records, update, schema) for records, update in pairs)
            if self._header.encoding == "binary":
                out.writelines(records.tobytes() for records in chunks)
            elif (whole := np.concatenate(list(chunks))).nbytes < compression.LARGEST_BLOCK * 0.9:
                out.write(compression.pack(whole))
            else:
                raise self._original.refusal("the result is too large to compress. Write PLY.")

    def _check_body(self, stream: BinaryIO) -> None:
        count, dtype, room = self._header.count, self._dtype, self._original.size - self._body
        if self._header.encoding == "ascii":
            if 2 * count_values(dtype) * count - 1 > room:
                raise DamageError(f"it is cut short: its header claims {count:,} points")
        elif self._header.encoding == "binary":
            check_room(room, count, dtype)
            stream.seek(count * dtype.itemsize, 1)
            if len(stream.read(2**16).rstrip(b"\0\r\n")) >= dtype.itemsize // 2:  # PCL pads with 0
                raise DamageError("it holds more points than its header counts")
        elif count:
            extras.require("formats", f"{self.name}: a compressed PCD file", ["lzf"])
            compression.check_sizes(stream, count * dtype.itemsize, room)

    def _records(self, stream: BinaryIO, needed: Collection[str]) -> Iterator[np.ndarray]:
        count, dtype = self._header.count, self._dtype
        stream.seek(self._body)
        if self._header.encoding == "ascii":
            for block in self._blocks(stream):
                yield as_declared(_SPACES.parse(block, dtype, needed), dtype, needed)
        elif self._header.encoding == "binary" or not count:
            yield from read_records(stream, dtype, count)
        else:
            records = compression.unpack(stream, dtype, count, self._original.size - self._body)
            step = chunk_points(dtype.itemsize)
            yield from (records[start : start + step] for start in range(0, count, step))

    def _blocks(self, stream: BinaryIO) -> Iterator[Block]:
        stream.seek(self._body)
        lines = Lines(as_text(stream, "utf-8"), len(self._header.lines))
        yield from lines.blocks(count_values(self._dtype), self._header.count)
        lines.require_end()

    def _unpack_colour(self, cloud: PointCloud, channels: list[str]) -> PointCloud:
        """Unpack colour channels from the bits of one value, which PCL often declares a float."""
        fields, name = dict(cloud.fields), self._colour
        with np.errstate(over="ignore", invalid="ignore"):
            bits = fields.pop(name).astype(self._dtype[self._schema.fields[name]]).view("<u4")
        colours = {channel: (bits >> SHIFTS[channel]).astype(np.uint8) for channel in channels}
        return PointCloud(cloud.xyz, fields | colours)
