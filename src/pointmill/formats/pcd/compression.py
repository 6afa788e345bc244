"""PCD's `binary_compressed`: two sizes, then one LZF block with each field's values together."""

import struct
from typing import BinaryIO

import numpy as np

from pointmill.formats.protocol import DamageError

LARGEST_BLOCK = 2**31 - 1  # that the LZF library takes

_SIZES = struct.Struct("<II")
_BEST_RATIO = 88  # three bytes of LZF stand for 264 at most


def check_sizes(stream: BinaryIO, size: int, room: int) -> int:
    """The length of the block that follows, if it is there and can hold `size` bytes."""
    if room < _SIZES.size:
        raise DamageError("it is cut short before its first point")
    packed, unpacked = _SIZES.unpack(stream.read(_SIZES.size))
    if packed > room - _SIZES.size:
        raise DamageError("it is cut short inside its compressed points")
    if unpacked != size or size > min(packed * _BEST_RATIO, LARGEST_BLOCK):
        raise DamageError("its header and its compressed points disagree on their size")
    return int(packed)


def unpack(stream: BinaryIO, dtype: np.dtype, count: int, room: int) -> np.ndarray:
    import lzf

    size = count * dtype.itemsize
    block = stream.read(check_sizes(stream, size, room))
    try:
        data = lzf.decompress(block, size)
    except ValueError:
        data = None
    if data is None or len(data) != size:
        raise DamageError("its compressed points are damaged")
    records, start = np.empty(count, dtype), 0
    for name in dtype.names or ():
        records[name] = np.frombuffer(data, dtype[name], count, start)
        start += count * dtype[name].itemsize
    return records


def pack(records: np.ndarray) -> bytes:
    import lzf

    data = b"".join(records[name].tobytes() for name in records.dtype.names or ())
    room = min(len(data) + len(data) // 16 + 64, LARGEST_BLOCK)  # random bytes grow a little
    block = lzf.compress(data, room) if data else b""
    return _SIZES.pack(len(block), len(data)) + bytes(block)
