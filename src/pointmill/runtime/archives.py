"""Unpacking a `model.tar.gz`, within its folder and within a stated size."""

import lzma
import re
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from pointmill.errors import ModelError
from pointmill.spill import SCRATCH_REMEDY
from pointmill.storage import require_space

MOST_BYTES, MOST_MEMBERS, DEEPEST = 4 * 2**30, 10_000, 32
MEMBER_HEADER_BYTES, ALL_HEADER_BYTES = 64 * 2**10, 16 * 2**20

_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_PAX_TYPES = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
_PAX_RECORD = re.compile(rb"(\d{1,9}) [^=]+=")
_LONG_NUMBER = re.compile(rb"(?<!\d)\d{256}")
_PADDING_BYTES = 16 * 2**20
_DAMAGE = (tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError, IndexError)


class _RefusalError(Exception):
    """The rule that an archive breaks."""


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def unpack(archive: Path, folder: Path) -> None:
    """Unpack a model's archive into a folder.

    Each member is judged by its header, before any of it is read.
    """
    total = 0
    try:
        with _Archive.open(archive) as members:
            # `extract` takes no `filter` before Python 3.11.4, and Debian 12 has 3.11.2.
            members.extraction_filter = getattr(tarfile, "data_filter", None)
            for count, member in enumerate(members, 1):
                total += max(member.size, members.offset - member.offset_data - tarfile.BLOCKSIZE)
                if cause := _objection(member, total, count):
                    raise _RefusalError(cause)
                require_space(folder, member.size, f"Unpacking {archive}", SCRATCH_REMEDY)
                members.extract(member, folder, set_attrs=False)
                member.pax_headers = {}
            assert members.fileobj
            members.fileobj.read(_PADDING_BYTES)  # gzip compares its checksum only at the end
    except _RefusalError as refusal:
        raise ModelError(
            f"{archive}: {refusal}. If you trust it, unpack it and give the folder."
        ) from None
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(":")
        raise ModelError(f"{archive}: cannot be unpacked ({cause}). Copy it again.") from error


def _objection(member: tarfile.TarInfo, total: int, count: int) -> str | None:
    name, shown = PurePosixPath(member.name), repr(member.name[:200])
    if name.is_absolute() or ".." in name.parts:
        return f"its member {shown} lies outside the archive's folder"
    if len(name.parts) > DEEPEST:
        return f"its member {shown} lies deeper than the limit of {DEEPEST} folders"
    if not (member.isfile() or member.isdir()):
        return f"its member {shown} is a link or a device"
    pieces: Any = member.sparse or [(0, member.size)]
    fit = all(0 <= start <= start + size <= member.size for start, size in pieces)
    if not fit or sum(size for _, size in pieces) > member.size:
        return f"its member {shown} does not have the size that it states"
    if total > MOST_BYTES:
        return f"it unpacks to more than the limit of {MOST_BYTES / 2**30:g} GiB"
    return f"it has more than {MOST_MEMBERS:,} members" if count > MOST_MEMBERS else None


class _HeaderReader:
    """Stands in for the stream while tarfile reads a member's long names, pax records and map."""

    def __init__(self, stream: Any, used: int) -> None:
        self._stream, self.used = stream, used
        self.tell, self.seek = stream.tell, stream.seek
        self.at_pax_records = False

    def read(self, size: int) -> bytes:
        self.used += size
        if size < 0 or self.used > MEMBER_HEADER_BYTES:
            limit = MEMBER_HEADER_BYTES // 2**10
            raise _RefusalError(f"a member's headers are longer than the limit of {limit} KiB")
        content: bytes = self._stream.read(size)
        if self.at_pax_records:
            self.at_pax_records = False
            _check_pax_records(content)
        return content


def _check_pax_records(content: bytes) -> None:
    """Refuse ill-formed pax records.

    Before Python 3.11.10, tarfile takes quadratic time and memory on ill-formed ones.
    """
    start = 0
    while record := _PAX_RECORD.match(content, start):
        start += int(record[1])
        if start <= record.end():
            break
    if record or content[start:].strip(b"\0") or _LONG_NUMBER.search(content):
        raise ValueError("a pax header is damaged")


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: Any) -> tarfile.TarInfo:
        """tarfile's hook for subclasses. It is called again for each header in a chain."""
        stream, parse = archive.fileobj, super()._proc_member  # type: ignore[misc]
        if isinstance(stream, _HeaderReader):
            stream.at_pax_records = self.type in _PAX_TYPES
            return parse(archive)
        inherited = sum(len(key) + len(value) for key, value in archive.pax_headers.items())
        archive.fileobj = reader = _HeaderReader(stream, inherited)
        try:
            member = self._proc_member(archive)
        finally:
            archive.fileobj = stream
        archive.header_bytes += reader.used
        if archive.header_bytes > ALL_HEADER_BYTES:
            limit = ALL_HEADER_BYTES // 2**20
            raise _RefusalError(f"its headers are longer than the limit of {limit} MiB")
        return member


class _Archive(tarfile.TarFile):
    tarinfo = _Member
    header_bytes = 0
