"""Unpacking a `model.tar.gz`, within its folder and within a stated size."""

import tarfile
import zlib
from pathlib import Path, PurePosixPath

from pointmill.errors import ModelError
from pointmill.storage import SCRATCH_REMEDY, require_space

MOST_BYTES, MOST_MEMBERS = 4 * 2**30, 10_000

_SUFFIXES = (".tar", ".tar.gz", ".tgz")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def unpack(archive: Path, folder: Path) -> None:
    """Each member is judged by its header, before any of it is read."""
    total = 0
    try:
        with tarfile.open(archive) as members:
            # `extract` takes no `filter` before Python 3.11.4, and Debian 12 has 3.11.2.
            members.extraction_filter = getattr(tarfile, "data_filter", None)
            for count, member in enumerate(members, 1):
                total += member.size
                if cause := _objection(member, total, count):
                    raise ModelError(
                        f"{archive}: {cause}. If you trust it, unpack it and give the folder."
                    )
                require_space(folder, member.size, f"Unpacking {archive}", SCRATCH_REMEDY)
                members.extract(member, folder, set_attrs=False)
    except (tarfile.TarError, zlib.error, EOFError, OSError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise ModelError(f"{archive}: cannot be unpacked ({cause}). Copy it again.") from error


def _objection(member: tarfile.TarInfo, total: int, count: int) -> str | None:
    name = PurePosixPath(member.name)
    if name.is_absolute() or ".." in name.parts:
        return f"its member {member.name!r} lies outside the archive's folder"
    if not (member.isfile() or member.isdir()):
        return f"its member {member.name!r} is a link or a device"
    if total > MOST_BYTES:
        return f"it unpacks to more than the limit of {MOST_BYTES / 2**30:g} GiB"
    return f"it has more than {MOST_MEMBERS:,} members" if count > MOST_MEMBERS else None
