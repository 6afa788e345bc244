"""Reading the vertices of a PLY file in chunks, and writing it back with their classes."""

import shutil
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import BinaryIO

import numpy as np

from pointmill.cloud import PointCloud
from pointmill.crs import Crs
from pointmill.decoding import as_text
from pointmill.formats.original import Original
from pointmill.formats.ply.header import Element, Header
from pointmill.formats.ply.lists import split_lines, split_records
from pointmill.formats.protocol import DamageError, Reader, Update, chunk_counts, peek
from pointmill.formats.records import added, check_room, read_records, updated
from pointmill.formats.rows import Block, Dialect, Lines, as_declared
from pointmill.formats.schema import Schema
from pointmill.outputs import Output
from pointmill.storage import copy_bytes

_SPACES = Dialect()
_FORMS = {None: "ASCII PLY", "<": "little-endian PLY", ">": "big-endian PLY"}
_LIST_BYTES = 400  # what a row with lists may take in memory
_LIST_CELLS = 4  # likewise, in cells of text


def open_ply(original: Original, columns: Sequence[str] | None) -> Reader:
    with original.open() as stream:
        header = Header.read(stream)
        return (_BinaryPly if header.order else _AsciiPly)(original, header, stream)


class _Ply(Reader):
    """What the readers of binary and ASCII PLY have in common."""

    rewrites = (".ply",)

    def __init__(self, original: Original, header: Header, stream: BinaryIO) -> None:
        self._original = original
        self._header = header
        self._body = stream.tell()
        self._vertex, self._dtype = header.vertex, header.vertex.dtype
        self._schema = Schema.of(self._dtype)
        self.name, self.count = original.name, header.vertex.count
        self.fields = tuple(self._schema.fields)
        self.format = _FORMS[header.order]
        others = [e for e in header.elements if e is not header.vertex and e.count]
        lists = [p for p in header.vertex.properties if p.length is not None]
        self.other_content = [f"the {e.name} element" for e in others]
        self.other_content += [f"the list {p.name}" for p in lists]

    def crs(self) -> Crs:
        return self._schema.crs()

    def check_rewrite(self, codes: Collection[int]) -> None:
        self._schema.check_codes(self._dtype, codes, self.name)


class _BinaryPly(_Ply):
    def __init__(self, original: Original, header: Header, stream: BinaryIO) -> None:
        super().__init__(original, header, stream)
        self._order = header.order or "<"
        for element in header.elements:
            if element is header.vertex:
                self._start = stream.tell()
                check_room(original.size - self._start, element.count, self._dtype)
            self._skip(stream, element)
        room_for_more = original.size - stream.tell() >= self._dtype.itemsize
        if room_for_more and stream.read(2**16).strip(b"\0\r\n"):
            raise DamageError("it holds more than its header counts")

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        with self._original.open() as stream:
            stream.seek(self._start)
            for records, _ in self._vertices(stream):
                yield self._schema.cloud(records, fields)

    def rewrite(self, output: Output, updates: Iterator[Update], threads: int) -> None:
        first, updates = peek(updates)
        with self._original.open() as stream, output.open() as out:
            out.write(self._header.with_properties(added(first, self._schema)))
            copy_bytes(stream, out, self._body, self._start)
            for (records, lists), update in zip(self._vertices(stream), updates, strict=True):
                records = updated(records, update, self._schema, self._order)
                if lists:
                    rows = records.view(f"V{records.itemsize}").tolist()
                    out.writelines(map(bytes.__add__, rows, lists))
                else:
                    out.write(records.tobytes())
            shutil.copyfileobj(stream, out)

    def _skip(self, stream: BinaryIO, element: Element) -> None:
        least = sum(
            (p.dtype if p.length is None else p.length).itemsize for p in element.properties
        )
        if stream.tell() + least * element.count > self._original.size:
            raise DamageError(f"it is cut short inside its {element.name} element")
        if element.has_lists:
            deque(split_records(stream, element, self._order), maxlen=0)
        else:
            stream.seek(least * element.count, 1)

    def _vertices(self, stream: BinaryIO) -> Iterator[tuple[np.ndarray, list[bytes]]]:
        vertex, dtype = self._vertex, self._dtype
        if not vertex.has_lists:
            yield from ((records, []) for records in read_records(stream, dtype, vertex.count))
            return
        rows = split_records(stream, vertex, self._order)
        for count in chunk_counts(vertex.count, dtype.itemsize + _LIST_BYTES):
            chunk = list(islice(rows, count))
            yield np.frombuffer(b"".join(v for v, _ in chunk), dtype), [tail for _, tail in chunk]


class _AsciiPly(_Ply):
    def __init__(self, original: Original, header: Header, stream: BinaryIO) -> None:
        super().__init__(original, header, stream)
        least = sum(2 * len(element.properties) * element.count for element in header.elements)
        if least - 1 > original.size - self._body:  # a value takes a digit and a space at least
            raise DamageError(f"it is cut short: its header claims {self.count:,} points")

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        needed = self._schema.needed(fields)
        with self._original.open() as stream:
            for element, block in self._blocks(stream):
                if element is self._vertex:
                    values = split_lines(block, element)[0] if element.has_lists else block
                    records = _SPACES.parse(values, self._dtype, needed)
                    yield self._schema.cloud(as_declared(records, self._dtype, needed), fields)

    def rewrite(self, output: Output, updates: Iterator[Update], threads: int) -> None:
        first, updates = peek(updates)
        with self._original.open() as stream, output.open() as out:
            out.write(self._header.with_properties(added(first, self._schema)))
            for element, block in self._blocks(stream):
                vertices = element is self._vertex
                lines = self._rewrite(block, next(updates)) if vertices else block.lines
                out.write("".join(lines).encode(errors="surrogateescape"))
            deque(updates, maxlen=0)  # lets their source finish

    def _rewrite(self, block: Block, update: Update) -> list[str]:
        if not self._vertex.has_lists:
            return _SPACES.rewrite(block, update, self._schema, self._dtype)
        block, tails = split_lines(block, self._vertex)
        lines = _SPACES.rewrite(block, update, self._schema, self._dtype)
        return list(map(_SPACES.extend, lines, tails))

    def _blocks(self, stream: BinaryIO) -> Iterator[tuple[Element, Block]]:
        stream.seek(self._body)
        lines = Lines(as_text(stream, "utf-8"), len(self._header.lines))
        for element in self._header.elements:
            rows = element.count if element.properties else 0
            cells = len(element.properties) + (_LIST_CELLS if element.has_lists else 0)
            for block in lines.blocks(cells, rows):
                yield element, block
            if block.rows and element is not self._vertex:  # raises if its last row is cut
                split_lines(Block(lines.taken, block.rows[-1:], []), element)
        lines.require_end()
