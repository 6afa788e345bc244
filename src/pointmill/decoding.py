"""Decoding users' text files. Every reader of text goes through here."""

import io
import json
import re
from pathlib import Path
from typing import BinaryIO

from pointmill.errors import FormatError, reading_path

# Finds a byte of another encoding, which `open_text` has passed through.
find_undecoded = re.compile("[\udc80-\udcff]").search


def open_text(stream: BinaryIO) -> io.TextIOWrapper:
    """Open a binary stream as UTF-8 or UTF-16 text, with or without a byte order mark.

    Line ends stay as they are, and `as_text` writes the bytes of other encodings back unharmed.
    """
    encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    return as_text(stream, encoding)


def as_text(stream: BinaryIO, encoding: str) -> io.TextIOWrapper:
    """Wrap a binary stream of known encoding as text, for reading or writing."""
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """Read a whole text file, with `\\n` for every line end."""
    with reading_path(path), path.open("rb") as stream:
        content = stream.read(-1 if most_bytes is None else most_bytes + 1)
    if most_bytes is not None and len(content) > most_bytes:
        raise FormatError(
            f"{path}: it is larger than the limit of {most_bytes / 2**20:g} MiB for such a file. "
            "Check that it is the right one."
        )
    try:
        return re.sub(r"\r\n?", "\n", open_text(io.BytesIO(content)).read())
    except UnicodeError:
        raise FormatError(f"{path}: it is not text, or is cut short. Save it as UTF-8.") from None
