"""Elements with list properties, whose rows differ in length and so are read one by one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from pointmill.formats.ply.header import Element
from pointmill.formats.protocol import LONGEST_LINE, DamageError
from pointmill.formats.rows import Block, is_filler


def split_records(stream: BinaryIO, element: Element, order: str) -> Iterator[tuple[bytes, bytes]]:
    """For each row, the bytes of its single values and those of its lists."""
    sizes = [
        (p.dtype.itemsize, p.length.itemsize if p.length is not None else 0)
        for p in element.properties
    ]
    cut = DamageError(f"it is cut short inside its {element.name} element")
    for _ in range(element.count):
        values = lists = b""
        for size, length_size in sizes:
            data = stream.read(wanted := length_size or size)
            if length_size:
                more = size * int.from_bytes(data, "little" if order == "<" else "big")
                if more > LONGEST_LINE:
                    raise DamageError(f"it claims a list of more than {LONGEST_LINE:,} bytes")
                data, wanted = data + stream.read(more), wanted + more
                lists += data
            else:
                values += data
            if len(data) < wanted:
                raise cut
        yield values, lists


def split_lines(block: Block, element: Element) -> tuple[Block, list[str]]:
    """The block with only the single values, and the lists of each of its lines."""
    lines, tails = [], []
    for number, line in enumerate(block.lines, block.first):
        if is_filler(line):
            lines.append(line)
            tails.append("")
            continue
        cells, values, lists, at = line.split(), [], [], 0
        for entry in element.properties:
            first = cells[at] if at < len(cells) else ""
            if entry.length is None:
                values.append(first)
                at += 1
            else:
                length = 1 + int(first) if first.isdecimal() and len(first) < 9 else len(cells) + 1
                lists += cells[at : at + length]
                at += length
        if at != len(cells):
            raise DamageError(f"line {number} does not fit the properties of a {element.name}")
        lines.append(" ".join(values) + "\n")
        tails.append(" ".join(lists))
    return replace(block, lines=lines, rows=[line for line in lines if not is_filler(line)]), tails
