"""Reading a text table in blocks, and writing it back with only the class cells changed."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pointmill.cloud import PointCloud
from pointmill.crs import Crs
from pointmill.errors import FormatError
from pointmill.formats.original import Original
from pointmill.formats.protocol import DamageError, Reader, Update, peek
from pointmill.formats.records import added, count_values
from pointmill.formats.rows import Block, Lines, RowError, as_text
from pointmill.formats.schema import Schema
from pointmill.formats.text.layout import (
    SAMPLE_LINES,
    Layout,
    LayoutError,
    NoTableError,
    header_cells,
    is_count,
)
from pointmill.progress import log
from pointmill.storage import atomic_file


def holds_table(path: Path) -> bool:
    """False for a readme or the like. A table with a fault is still a table."""
    try:
        TextFile(Original(path), None)
    except FormatError as error:
        return not isinstance(error.__cause__, NoTableError) or path.stat().st_size == 0
    return True


class TextFile(Reader):
    def __init__(self, original: Original, columns: Sequence[str] | None) -> None:
        self._original, self.name, self._pts = original, original.name, original.suffix == ".pts"
        with original.open() as stream:
            self._encoding = json.detect_encoding(stream.read(4))
        with self._lines() as lines:
            try:
                self._layout = Layout.find(lines.take(SAMPLE_LINES).lines, columns, self._pts)
            except LayoutError as error:
                raise original.refusal(str(error)) from error
            self._schema = Schema.of(self._layout.dtype, self._layout.hidden)
        self._renamed, self._warned = bool(columns), False
        self.fields = tuple(self._schema.fields)
        self.rewrites = () if self._pts else (original.suffix,)
        dialect = self._layout.dialect
        gap = {None: "spaces", "\t": "tabs"}.get(dialect.separator, repr(dialect.separator))
        self.format = f"text separated by {gap}" + ", with decimal commas" * (
            dialect.decimal == ","
        )
        if self._layout.guessed:
            self.assumption = (
                "no header, so the first three columns are taken as x, y and z, and the others go "
                "unused. Name them with --columns."
            )

    def crs(self) -> Crs:
        return self._schema.crs()

    def chunks(self, fields: Collection[str], threads: int) -> Iterator[PointCloud]:
        layout, needed = self._layout, self._schema.needed(fields)
        counted, found = layout.counted, 0
        with self._lines() as lines:
            lines.take(layout.start)
            for block in lines.blocks(count_values(layout.dtype)):
                if self._pts and (more := [int(n[1]) for n in map(is_count, block.rows) if n]):
                    counted, block = (counted or 0) + sum(more), _without_counts(block)
                found += len(block.rows)
                yield self._schema.cloud(layout.dialect.parse(block, layout.dtype, needed), fields)
        self._check_count(counted, found)

    def rewrite(self, path: Path, updates: Iterator[Update], threads: int) -> None:
        layout, (first, updates) = self._layout, peek(updates)
        with self._lines() as lines, atomic_file(path) as stream:
            out = as_text(stream, self._encoding)
            head = lines.take(layout.start).lines
            blocks = lines.blocks(count_values(layout.dtype))
            for block, update in zip(blocks, updates, strict=True):
                if update is first:
                    out.writelines(self._head(head, block, list(added(first, self._schema))))
                out.write(
                    "".join(layout.dialect.rewrite(block, update, self._schema, layout.dtype))
                )
            out.detach()

    def _head(self, head: list[str], block: Block, new: list[str]) -> list[str]:
        """The lines above the rows. A missing header is added, to say where the class is."""
        layout, dialect, index = self._layout, self._layout.dialect, self._layout.header
        names = ["" if name in layout.hidden else name for name in layout.dtype.names or ()]
        if index is not None and not self._renamed:
            named = len(header_cells(head[index], dialect))
            if named == len(names):
                for name in new:
                    head[index] = dialect.extend(head[index], name)
                return head
        model = next(iter(head + block.lines), "")
        ending = model[len(model.rstrip("\r\n")) :] or "\n"
        gap = dialect.separator or " "
        line = gap.join(f'"{name}"' if gap in name else name for name in names + new) + ending
        return [*head, line] if index is None else [*head[:index], line, *head[index + 1 :]]

    def _check_count(self, counted: int | None, found: int) -> None:
        if counted is not None and found < counted:
            raise self._original.refusal(
                f"it is cut short, with {found:,} of the {counted:,} points that its count line "
                "gives. Copy or export the file again, or correct that line."
            )
        if counted is not None and found > counted and not self._warned:
            log.warning("%s counts %d points but has %d; all are read.", self.name, counted, found)
            self._warned = True

    @contextmanager
    def _lines(self) -> Iterator[Lines]:
        with self._original.open() as stream:
            try:
                yield Lines(as_text(stream, self._encoding))
            except RowError as error:
                raise self._original.refusal(
                    f"{error}. Correct that line: a row has one value for each column, and numbers "
                    "have one kind of decimal mark and no thousands separators."
                ) from error
            except DamageError as error:
                raise self._original.refusal(f"{error}. Save it as plain text.") from error


def _without_counts(block: Block) -> Block:
    """Each scan of a PTS file starts with the number of its points."""
    lines = ["\n" if is_count(line) else line for line in block.lines]
    return replace(block, lines=lines, rows=[row for row in block.rows if not is_count(row)])
