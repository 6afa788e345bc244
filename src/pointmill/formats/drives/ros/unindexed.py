"""Reading a ROS 1 bag or an MCAP file from its start, as one that has lost its index must be.

rosbags refuses such files. Each reader here yields messages until the file ends, and raises
`CutError` if that is not where a whole file would.
"""

import bz2
import os
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any, BinaryIO

from lz4.frame import LZ4FrameDecompressor

from pointmill.formats.drives.ros.messages import SECOND, Message, Topic
from pointmill.formats.protocol import DamageError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ROS1_MAGIC, MCAP_MAGIC = b"#ROSBAG V2.0\n", b"\x89MCAP0\r\n"

_ROS1_MESSAGE, _ROS1_HEADER, _ROS1_CHUNK, _ROS1_CONNECTION = b"\2", b"\3", b"\5", b"\7"
_MCAP_SCHEMA, _MCAP_CHANNEL, _MCAP_MESSAGE, _MCAP_CHUNK, _MCAP_END = 3, 4, 5, 6, 15
_MCAP_CHUNK_TIMES_AND_SIZES = 28  # bytes
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"bz2": bz2.BZ2Decompressor,
    b"lz4": LZ4FrameDecompressor,
    b"zstd": zstd.ZstdDecompressor,
}
_NONSENSE = (EOFError, KeyError, ValueError, struct.error)


class CutError(Exception):
    """The file ends, or stops making sense, before the end of its recording."""


class _Bytes:
    """A stream that is never asked for more than it holds, whatever a damaged length says."""

    def __init__(self, stream: BinaryIO | bytes) -> None:
        self._stream = BytesIO(stream) if isinstance(stream, bytes) else stream
        self.left = self._stream.seek(0, os.SEEK_END)
        self._stream.seek(0)

    def up_to(self, size: int) -> bytes:
        self.left -= (size := min(size, self.left))
        return self._stream.read(size)

    def take(self, size: int) -> bytes:
        if size > self.left:
            raise EOFError
        return self.up_to(size)

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def sized(self) -> bytes:
        return self.take(self.number(4))


def ros1_messages(stream: BinaryIO) -> Iterator[Message]:
    """The messages of a ROS 1 bag, in the order of the file."""
    (file := _Bytes(stream)).take(len(ROS1_MAGIC))
    with suppress(*_NONSENSE):
        yield from _ros1_records(file, {})
    raise CutError  # or rosbags would have found its index


def _ros1_records(source: _Bytes, topics: dict[bytes, Topic]) -> Iterator[Message]:
    while source.left:
        header = _ros1_fields(source.sized())
        if header[b"op"] == _ROS1_CHUNK:
            # A chunk gets its length when it is closed, so one with none runs to the end.
            data = source.up_to(source.number(4) or source.left)
            yield from _ros1_records(_unpacked(data, header[b"compression"]), topics)
            continue
        data = source.sized()
        if header[b"op"] == _ROS1_HEADER and header.get(b"encryptor"):
            raise DamageError("it is encrypted")
        if header[b"op"] == _ROS1_CONNECTION:
            kind = _ros1_fields(data)[b"type"].decode()
            topics[header[b"conn"]] = Topic.of(header[b"topic"].decode(), kind, "ros1")
        elif header[b"op"] == _ROS1_MESSAGE and header[b"conn"] in topics:
            seconds, rest = struct.unpack("<II", header[b"time"])
            yield Message(topics[header[b"conn"]], seconds * SECOND + rest, data)


def _ros1_fields(data: bytes) -> dict[bytes, bytes]:
    source, fields = _Bytes(data), {}
    while source.left:
        name, _, value = source.sized().partition(b"=")
        fields[name] = value
    return fields


def mcap_messages(stream: BinaryIO) -> Iterator[Message]:
    """The messages of an MCAP file, in the order of the file."""
    (file := _Bytes(stream)).take(len(MCAP_MAGIC))
    with suppress(*_NONSENSE):
        for message in _mcap_records(file, {0: ""}, {}):
            if message is None:
                return
            yield message
    raise CutError


def _mcap_records(
    source: _Bytes, types: dict[int, str], topics: dict[int, Topic]
) -> Iterator[Message | None]:
    """The messages among some records, and None for the record that ends them all."""
    while source.left:
        kind, size = source.number(1), source.number(8)
        record = _Bytes(source.up_to(size) if kind == _MCAP_CHUNK else source.take(size))
        if kind == _MCAP_CHUNK:
            record.take(_MCAP_CHUNK_TIMES_AND_SIZES)
            compression, data = record.sized(), record.up_to(record.number(8))
            yield from _mcap_records(_unpacked(data, compression), types, topics)
        elif kind == _MCAP_SCHEMA:
            number = record.number(2)
            types[number] = record.sized().decode()
        elif kind == _MCAP_CHANNEL:
            number, spelling = record.number(2), types[record.number(2)]
            topics[number] = Topic.of(record.sized().decode(), spelling, record.sized().decode())
        elif kind == _MCAP_MESSAGE:
            channel, _, recorded, _ = struct.unpack("<HIQQ", record.take(22))
            yield Message(topics[channel], recorded, record.take(record.left))
        elif kind == _MCAP_END:
            yield None
        elif not kind:  # the zeros of space that was never written
            raise EOFError


def _unpacked(chunk: bytes, compression: bytes) -> _Bytes:
    """The records of a chunk, as far as its bytes go."""
    if compression in (b"", b"none"):
        return _Bytes(chunk)
    try:
        return _Bytes(_DECOMPRESSORS[compression]().decompress(chunk))
    except (OSError, RuntimeError, zstd.ZstdError) as error:
        raise EOFError from error
