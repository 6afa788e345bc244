"""Writing new PLY files, binary and little-endian."""

from typing import BinaryIO

import numpy as np

from pointmill.errors import FormatError
from pointmill.formats.conversion import Table
from pointmill.formats.ply.header import declare

_EXACT_IN_DOUBLE = 2**53


def create_ply(stream: BinaryIO, table: Table) -> None:
    types = {name: table.dtype[name] for name in table.dtype.names or ()}
    for name, dtype in types.items():
        if dtype.kind in "iu" and dtype.itemsize == 8:
            if not table.ranges[name].within(-_EXACT_IN_DOUBLE, _EXACT_IN_DOUBLE):
                raise FormatError(f"{table.name}: PLY cannot hold the field {name}. Write PCD.")
            types[name] = np.dtype("<f8")
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {table.count}"]
    lines += [*(declare(name, dtype) for name, dtype in types.items()), "end_header", ""]
    stream.write("\n".join(lines).encode(errors="surrogateescape"))
    stream.writelines(records.astype(list(types.items())).tobytes() for records in table.chunks)
