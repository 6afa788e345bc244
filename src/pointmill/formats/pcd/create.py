"""Writing new PCD files, binary and unorganised."""

from typing import BinaryIO

import numpy as np

from pointmill.formats.conversion import Table
from pointmill.formats.pcd.file import SHIFTS
from pointmill.formats.pcd.header import declare

_CHANNELS = ("red", "green", "blue")


def create_pcd(stream: BinaryIO, table: Table) -> None:
    """Write a PCD file. Colours of eight bits are packed into `rgb`, where PCL looks for them."""
    types = {name: table.dtype[name] for name in table.dtype.names or ()}
    packed = all(types.get(c) == np.dtype("u1") for c in _CHANNELS)
    packed &= not types.keys() & {"rgb", "alpha"}
    plain = [name for name in types if not (packed and name in _CHANNELS)]
    types = {name: types[name] for name in plain} | ({"rgb": np.dtype("<u4")} if packed else {})
    lines = ["VERSION 0.7", *(" ".join([key, *words]) for key, words in declare(types).items())]
    lines += [f"WIDTH {table.count}", "HEIGHT 1", "VIEWPOINT 0 0 0 1 0 0 0"]
    lines += [f"POINTS {table.count}", "DATA binary", ""]
    stream.write("\n".join(lines).encode(errors="surrogateescape"))
    for chunk in table.chunks:
        records = np.empty(len(chunk), list(types.items()))
        records[plain] = chunk[plain]
        if packed:
            records["rgb"] = sum(chunk[c].astype("<u4") << SHIFTS[c] for c in _CHANNELS)
        stream.write(records.tobytes())
