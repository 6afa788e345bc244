"""LAZ compression: checking the chunk table, decoding and encoding through lazrs."""

import io
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

import laspy
import lazrs
import numpy as np

from pointmill.formats.las.container import Container
from pointmill.formats.protocol import DamageError
from pointmill.threads import allowed_cores

_UNCHUNKED, _LAYERED = 1, 3  # compressor numbers
USUAL_CHUNK = 50_000  # points
_LARGEST_CHUNK = 2_000_000  # to take whole, as the parallel decoder and splicing do
_EMPTY_CHUNK_BYTES = 100  # at most, beyond one record
_ITEMS = 32  # where a description lists the parts of a point, with the version of each
_LAYER_COUNTS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # by point format; each extra byte adds one

# The bytes of a record in point formats 6 to 10 that its class is coded from: the returns, the
# flags with the scanner channel, and the class itself.
CODED_FROM = slice(14, 17)
CHANNEL_BYTE, CHANNEL_BITS, CLASS_BYTE = 15, 0b0011_0000, 16

_Layer = laspy.DecompressionSelection
_LAYERS = {
    "return_number": _Layer.XY_RETURNS_CHANNEL,
    "number_of_returns": _Layer.XY_RETURNS_CHANNEL,
    "classification": _Layer.CLASSIFICATION,
    "withheld": _Layer.FLAGS,
    "intensity": _Layer.INTENSITY,
    "point_source_id": _Layer.POINT_SOURCE_ID,
    "gps_time": _Layer.GPS_TIME,
    "red": _Layer.RGB,
    "green": _Layer.RGB,
    "blue": _Layer.RGB,
}


@dataclass(frozen=True)
class Compression:
    """How the points of one LAZ file are stored."""

    description: bytes  # the payload of the laszip VLR
    chunks: list[tuple[int, int]]  # points and bytes of each; empty where there is no table
    chunk_capacity: int  # the most points that a chunk is declared to have room for
    end: int  # of the points and their table

    @classmethod
    def read(
        cls, stream: BinaryIO, container: Container, count: int, point_format: laspy.PointFormat
    ) -> "Compression":
        description, start, end = container.laszip, container.points_start, container.points_limit
        if description is None:
            raise DamageError("it is compressed, but lacks the record that says how")
        vlr, record_size = lazrs.LazVlr(description), point_format.size
        layered = description[0] == _LAYERED
        if vlr.item_size() != record_size or layered != (point_format.id in _LAYER_COUNTS):
            raise DamageError("its header and its compression disagree on what a point holds")
        empty = record_size + _EMPTY_CHUNK_BYTES  # the most that no points can take
        if count == 0 and end - start > empty:
            raise DamageError("it holds points that its header does not count")
        if count == 0 or description[0] == _UNCHUNKED:
            return cls(description, [], 0, end)

        table = _integer(stream, start, "<q")
        if table == -1:  # a writer that could not seek put the offset last
            table = _integer(stream, container.size - 8, "<q")
        if not start + 8 <= table <= end - 8:
            raise DamageError("it is cut short: the table that ends a LAZ file is missing")
        if _integer(stream, table + 4, "<I") > table - start:
            raise DamageError("its table of compressed chunks is damaged")
        stream.seek(start)
        declared = lazrs.read_chunk_table(stream, vlr)
        chunks, left = [], count
        for points, size in declared:
            chunks.append((min(points, left), size))
            left -= chunks[-1][0]
        if left or sum(size for _, size in chunks) > table - start - 8:
            raise DamageError(f"it does not hold the {count:,} points that its header claims")
        if any(not points and size > empty for points, size in chunks):
            raise DamageError("it holds points that its header does not count")
        return cls(description, chunks, max(declared)[0], end)

    @property
    def layered(self) -> bool:
        """Whether each field is compressed apart from the others, as in point formats 6 to 10."""
        small = bool(self.chunks) and max(self.chunks)[0] <= _LARGEST_CHUNK
        return self.description[0] == _LAYERED and small

    @property
    def is_usual(self) -> bool:
        """Whether its chunks are cut as `encode` cuts them."""
        counts = [points for points, _ in self.chunks if points]
        return self.chunk_capacity == USUAL_CHUNK and {*counts[:-1]} <= {USUAL_CHUNK}

    def is_as_new(self, point_format: laspy.PointFormat) -> bool:
        """Whether its chunks are those that `encode` would make of its points."""
        ours, theirs = describe(point_format, point_format.size), self.description
        is_alike = (ours[:4], ours[_ITEMS:]) == (theirs[:4], theirs[_ITEMS:])
        return is_alike and self.is_usual and all(points for points, _ in self.chunks[:-1])

    def check_layers(self, stream: BinaryIO, point_format: laspy.PointFormat) -> None:
        """Check the sizes that layered chunks claim, since the decoder allocates them unasked."""
        if self.description[0] != _LAYERED:
            return
        start = stream.tell()
        offset, head = start + 8, layers_start(point_format)
        for points, size in self.chunks:
            if points:
                stream.seek(offset)
                _check_chunk(stream.read(head), points, size, point_format)
            offset += size
        stream.seek(start)

    def decode(
        self,
        stream: BinaryIO,
        blocks: Iterable[np.ndarray],
        fields: Collection[str] | None,
        threads: int,
    ) -> Iterator[np.ndarray]:
        """Fill each N x size uint8 block with the next records, and yield it.

        Given `fields`, only those, the coordinates and the class are sure to be right.
        """
        layers = _Layer.all()
        if fields is not None and all(name in _LAYERS for name in fields):
            layers = _Layer.base() | _Layer.Z | _Layer.CLASSIFICATION
            for name in fields:
                layers |= _LAYERS[name]
        parallel = threads > 1 and 0 < self.chunk_capacity <= _LARGEST_CHUNK
        decoder = lazrs.ParLasZipDecompressor if parallel else lazrs.LasZipDecompressor
        decompressor = decoder(stream, self.description, layers.to_lazrs())
        for block in blocks:
            for records in _portions(block, threads):
                decompressor.decompress_many(records)
            yield block

    def decode_chunks(
        self,
        content: bytes,
        table: Sequence[tuple[int, int]],
        point_format: laspy.PointFormat,
        threads: int,
    ) -> np.ndarray:
        """The records of some layered chunks, whose points and bytes the table has."""
        ends, head = np.cumsum([(0, 0), *table], axis=0), layers_start(point_format)
        for (points, size), at in zip(table, ends[:, 1].tolist(), strict=False):
            _check_chunk(content[at : at + head], points, size, point_format)
        records = np.empty((ends[-1, 0], point_format.size), np.uint8)
        step = threads if threads < allowed_cores() else len(table)
        for first in range(0, len(table), step):
            own = [*table[first : first + step]]
            rows, span = map(slice, ends[first], ends[first + len(own)])
            out = records[rows].reshape(-1)
            lazrs.decompress_points_with_chunk_table(content[span], self.description, out, own)
        return records


def _check_chunk(head: bytes, points: int, size: int, point_format: laspy.PointFormat) -> None:
    count, *sizes = layer_sizes(head, point_format)
    if len(head) + sum(sizes) > size:
        raise DamageError("one of its compressed chunks is damaged")
    if count != points:
        raise DamageError("its header and its chunks disagree on the number of points")


def layers_start(point_format: laspy.PointFormat) -> int:
    """The offset of a chunk's layers, after one raw point, a count and each layer's size."""
    return (
        point_format.size + 4 + 4 * (_LAYER_COUNTS[point_format.id] + point_format.num_extra_bytes)
    )


def layer_sizes(chunk: bytes | bytearray, point_format: laspy.PointFormat) -> list[int]:
    """The number of points in a layered chunk, then the bytes in each layer."""
    words = (layers_start(point_format) - point_format.size) // 4
    return list(struct.unpack_from(f"<{words}I", chunk, point_format.size))


def describe(point_format: laspy.PointFormat, record_size: int) -> bytes:
    """The laszip VLR payload for compressing such points, with extra bytes up to that size."""
    extra = record_size - point_format.num_standard_bytes
    vlr = lazrs.LazVlr.new_for_compression(point_format.id, extra)
    return bytes(vlr.record_data())


def encode(out: BinaryIO, description: bytes, blocks: Iterable[np.ndarray], threads: int) -> None:
    encoder = lazrs.ParLasZipCompressor if threads > 1 else lazrs.LasZipCompressor
    compressor = encoder(out, lazrs.LazVlr(description))
    compressor.reserve_offset_to_chunk_table()
    for block in blocks:
        for records in _portions(block, threads):
            compressor.compress_many(records)
    compressor.done()


def encode_chunks(
    point_format: laspy.PointFormat, chunks: Sequence[np.ndarray], threads: int
) -> Iterator[memoryview]:
    """Compress each block of records as one chunk, which any file of their format can take."""
    step = threads if threads < allowed_cores() else max(len(chunks), 1)
    for start in range(0, len(chunks), step):
        own, out = chunks[start : start + step], io.BytesIO()
        extra = own[0].shape[1] - point_format.num_standard_bytes
        vlr = lazrs.LazVlr.new_for_compression(point_format.id, extra, True)
        compressor = lazrs.ParLasZipCompressor(out, vlr)
        compressor.reserve_offset_to_chunk_table()
        compressor.compress_chunks([records.reshape(-1) for records in own])
        compressor.done()
        out.seek(0)
        at, table, content = 8, lazrs.read_chunk_table(out, vlr), out.getbuffer()
        for _, size in table[: len(own)]:
            yield content[at : (at := at + size)]


def write_chunks(out: BinaryIO, description: bytes, chunks: Iterable[tuple[int, bytes]]) -> None:
    """Write chunks that are compressed already, each with its number of points, and their table."""
    start = out.tell()
    out.write(bytes(8))
    table, table_start = [(points, out.write(chunk)) for points, chunk in chunks], out.tell()
    lazrs.write_chunk_table(out, table, lazrs.LazVlr(description))
    out.seek(start)
    out.write(struct.pack("<q", table_start))


@contextmanager
def writing() -> Iterator[None]:
    """Turn a failed write, which lazrs reports without the system's reason, into an `OSError`."""
    try:
        yield
    except lazrs.LazrsError as error:
        raise OSError(f"the disk may be full; the compressor said: {error}") from error


def _portions(block: np.ndarray, threads: int) -> Iterator[np.ndarray]:
    """Cut a block to `threads` LAZ chunks at a time, to limit lazrs's process-wide pool."""
    step = threads * USUAL_CHUNK if threads < allowed_cores() else max(len(block), 1)
    for start in range(0, len(block), step):
        yield block[start : start + step].reshape(-1)


def _integer(stream: BinaryIO, offset: int, layout: str) -> int:
    stream.seek(offset)
    data = stream.read(struct.calcsize(layout))
    if len(data) < struct.calcsize(layout):
        raise DamageError("it is cut short before its first point")
    return int(struct.unpack(layout, data)[0])
