"""Rows of a text table that are unlike the others: short ones, and totals."""

from dataclasses import replace

from pointmill.formats.rows import Block, Dialect, RowError, is_filler, summary_label

_SUMMARY_ROWS = 5  # at the foot of a table


def padded(block: Block, dialect: Dialect, short: range) -> Block:
    """Pad with empty cells, up to `short.stop`, the rows whose number of cells is in `short`."""
    if all(len(row.split(dialect.separator)) >= short.stop for row in block.rows):
        return block
    empty, lines = "" if dialect.separator else '""', []
    for line in block.lines:
        if not is_filler(line) and (width := len(dialect.cells(line))) in short:
            for _ in range(width, short.stop):
                line = dialect.extend(line, empty)
        lines.append(line)
    return replace(block, lines=lines, rows=[line for line in lines if not is_filler(line)])


def refuse_summary(block: Block, dialect: Dialect) -> None:
    """Refuse a row of totals, which would pass for a point if its label is beside x, y and z."""
    for row in range(len(block.rows))[-_SUMMARY_ROWS:]:
        if label := summary_label(dialect.cells(block.rows[row])):
            line = block.line_of(row)
            raise RowError(f"line {line} has {label!r}, so it seems to sum up the other rows")
