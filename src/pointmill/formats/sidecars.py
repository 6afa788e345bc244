"""Sidecar files, which have a cloud's name: a `.prj` for its CRS, and a `.wdp` for waveforms."""

import filecmp
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from pointmill.crs import Crs
from pointmill.decoding import read_text
from pointmill.errors import FormatError, reading_path
from pointmill.formats.projection import UNREADABLE, parse_crs
from pointmill.outputs import Output

PROJECTION, WAVEFORMS = ".prj", ".wdp"

_LONGEST_PROJECTION = 2**20  # bytes
_CASES = str.lower, str.upper


def find_sidecar(cloud: Path, *suffixes: str) -> Path | None:
    """Find a cloud's sidecar, such as `tile.prj`, `tile.PRJ` or `tile.laz.prj` for `tile.laz`."""
    stems = cloud.stem, cloud.name, cloud.stem.removesuffix(".copc")
    names = (stem + case(suffix) for suffix in suffixes for stem in stems for case in _CASES)
    return next((path for name in names if os.path.isfile(path := cloud.with_name(name))), None)  # noqa: PTH113


def read_projection(path: Path) -> Crs:
    try:
        return parse_crs(read_text(path, _LONGEST_PROJECTION))
    except FormatError:
        return UNREADABLE


@dataclass(frozen=True)
class Sidecar:
    """A sidecar to write beside a result: a copy of a file, or some text."""

    suffix: str
    content: Path | str

    def claim(self, result: Output) -> Output | None:
        """Claim the sidecar's path as an output. None if the same content is there already."""
        path = result.path.with_suffix(self.suffix)
        with reading_path(path):
            if path.is_file() and self._equals(path):
                return None
        return result.beside(path)

    def write(self, result: Output) -> None:
        if (output := self.claim(result)) is None:
            return
        with output.open() as stream:
            if isinstance(self.content, str):
                stream.write(self.content.encode())
            else:
                with reading_path(self.content), self.content.open("rb") as original:
                    shutil.copyfileobj(original, stream)

    def _equals(self, path: Path) -> bool:
        if isinstance(self.content, Path):
            return filecmp.cmp(self.content, path, shallow=False)
        return path.stat().st_size < _LONGEST_PROJECTION and read_text(path) == self.content
