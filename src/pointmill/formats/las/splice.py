"""Changing the classes of a layered LAZ file without compressing its other fields again.

The class layer is coded from the class, the returns and the scanner channel alone, and no other
layer depends on it. So lazrs compresses records that hold only those, and their class layer takes
the place of the old one. The rest of the chunk is copied.
"""

import io
import struct
from collections.abc import Iterable
from itertools import accumulate
from typing import BinaryIO

import laspy
import lazrs
import numpy as np

from pointmill.formats.las.laz import Compression, layer_sizes, layers_start

CODED_FROM = slice(14, 17)  # bytes of a record: returns; flags with the channel; class

CHANNEL_BYTE, CHANNEL_BITS = 15, 0b0011_0000
CLASS_BYTE = 16
_CLASS_LAYER = 2
_BARE = laspy.PointFormat(6)


def splice_classes(
    source: BinaryIO,
    out: BinaryIO,
    compression: Compression,
    point_format: laspy.PointFormat,
    blocks: Iterable[np.ndarray],
    threads: int,
) -> None:
    """Copy the compressed points, at which both streams stand, with new classes.

    Each block has the `CODED_FROM` bytes of the points of a whole number of chunks.
    """
    start, table = out.tell(), []
    out.write(source.read(8))  # the place of the offset to the chunk table
    counts, lengths = zip(*compression.chunks, strict=True)
    chunks = zip(counts, lengths, accumulate(lengths, initial=source.tell()), strict=False)
    for block in blocks:
        originals, pieces = [], []
        while len(block):
            points, size, offset = next(chunks)
            if points:
                source.seek(offset)
                originals.append(bytearray(source.read(size)))
                pieces.append(block[:points])
                block = block[points:]
        donors = _compress(pieces, threads)
        for chunk, piece, donor in zip(originals, pieces, donors, strict=True):
            table.append((len(piece), out.write(_transplant(chunk, point_format, donor))))
    table_start = out.tell()
    lazrs.write_chunk_table(out, table, lazrs.LazVlr(compression.description))
    out.seek(start)
    out.write(struct.pack("<q", table_start))


def _compress(pieces: list[np.ndarray], threads: int) -> list[bytes]:
    """One compressed chunk of bare records for each piece."""
    vlr = lazrs.LazVlr.new_for_compression(_BARE.id, 0, True)
    stream = io.BytesIO()
    bare = [np.zeros((len(piece), _BARE.size), np.uint8) for piece in pieces]
    for records, piece in zip(bare, pieces, strict=True):
        records[:, CODED_FROM] = piece
        records[:, CHANNEL_BYTE] &= CHANNEL_BITS
    compressor = lazrs.ParLasZipCompressor(stream, vlr)
    compressor.reserve_offset_to_chunk_table()
    for first in range(0, len(bare), threads):
        compressor.compress_chunks([records.ravel() for records in bare[first : first + threads]])
    compressor.done()
    stream.seek(0)
    table = lazrs.read_chunk_table(stream, vlr)
    stream.seek(8)
    return [stream.read(size) for _, size in table[: len(pieces)]]


def _transplant(chunk: bytearray, point_format: laspy.PointFormat, donor: bytes) -> bytearray:
    """Replace the chunk's class layer with the donor's."""
    layer = donor[_class_layer(donor, _BARE)]
    chunk[_class_layer(chunk, point_format)] = layer
    struct.pack_into("<I", chunk, point_format.size + 4 + 4 * _CLASS_LAYER, len(layer))
    chunk[CLASS_BYTE] = donor[CLASS_BYTE]  # of the first point, which is stored raw
    return chunk


def _class_layer(chunk: bytes | bytearray, point_format: laspy.PointFormat) -> slice:
    _, *sizes = layer_sizes(chunk, point_format)
    start = layers_start(point_format) + sum(sizes[:_CLASS_LAYER])
    return slice(start, start + sizes[_CLASS_LAYER])
