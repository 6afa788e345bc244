"""A cloud's CRS and sidecar files: where they come from, and how they reach a result."""

import filecmp
import math
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from pointmill.crs import DEGREE, Crs, Unit, Units
from pointmill.decoding import read_text
from pointmill.errors import FormatError, reading_path
from pointmill.formats.projection import (
    UNREADABLE,
    as_wkt1,
    local_wkt,
    parse_crs,
    with_vertical_unit,
)
from pointmill.formats.protocol import Reader
from pointmill.outputs import Output

# Sidecar files, which have a cloud's name: a `.prj` for its CRS, and a `.wdp` for waveforms.

PROJECTION, WAVEFORMS = ".prj", ".wdp"

_LONGEST_PROJECTION = 2**20  # bytes
_CASES = str.lower, str.upper


def find_sidecar(cloud: Path, *suffixes: str) -> Path | None:
    """Find a cloud's sidecar, such as `tile.laz.prj`, `tile.prj` or `tile.PRJ` for `tile.laz`."""
    stems = cloud.name, cloud.stem, cloud.stem.removesuffix(".copc")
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
    shares_stem: bool = False  # with another cloud, which `tile.prj` would describe too

    def claim(self, result: Output) -> Output | None:
        """Claim the sidecar's path as an output. None if the same content is there already."""
        usual, own = result.path.with_suffix(self.suffix), Path(f"{result.path}{self.suffix}")
        with reading_path(usual):
            present = next(filter(Path.is_file, (own, usual)), None)
            if present and self._equals(present):
                return None
        return result.beside(own if self.shares_stem or present == own else usual)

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


# Where a cloud's CRS comes from, and how it gets into a result.


@dataclass(frozen=True)
class Georeference:
    """A cloud's CRS, and its origin: the file itself, a `.prj` or the user."""

    crs: Crs
    file: Path | None = None  # the `.prj` that it comes from
    given: bool = False  # by the user
    amended: bool = False  # whether the cloud's own height unit has replaced the system's

    @classmethod
    def of(cls, reader: Reader, given: Crs | None) -> "Georeference":
        """Resolve the CRS: the file's own comes first, then that of a `.prj`, then the user's."""
        best = cls(reader.crs())
        if not (best.is_named or reader.in_memory):
            file = find_sidecar(Path(reader.name).absolute(), PROJECTION, ".wkt")
            from_prj = read_projection(file) if file else Crs()
            if from_prj.units or (from_prj.unreadable and not best.crs.units):
                best = best._completed_by(cls(from_prj, file), reader.name)
        if given and not best.is_named:
            best = best._completed_by(cls(given, given=True), reader.name)
        return best

    @property
    def is_named(self) -> bool:
        return bool(self.crs.name and self.crs.units and not self.crs.unreadable)

    @property
    def wkt(self) -> str | None:
        """The WKT for a new file. With no system to name, it still states non-metric units."""
        units = self.crs.units or Units()
        if self.crs.wkt or units.horizontal == DEGREE or self._is_plain:
            return self.crs.wkt
        return local_wkt(units, self.crs.up)

    def sidecar(self, *, rewritten: bool, holds_crs: bool) -> Sidecar | None:
        """The `.prj` for a result that would otherwise be misread, or lose what its input had."""
        if self.file and (rewritten or not (holds_crs or self.amended)):
            return Sidecar(PROJECTION, self.file)
        needed = self.given or self.amended or not (rewritten or self._is_plain)
        return (
            Sidecar(PROJECTION, as_wkt1(self.wkt))
            if needed and self.wkt and not holds_crs
            else None
        )

    @property
    def _is_plain(self) -> bool:
        """Whether the coordinates are read correctly even with no CRS."""
        return self.crs.units in (None, Units()) and self.crs.up != "-z" and not self.crs.distorting

    def _completed_by(self, other: "Georeference", name: str) -> "Georeference":
        """The other system, except that a height unit which the file states still holds."""
        stated, crs = self.crs.units, other.crs
        if not (stated and crs.units):
            return other
        if not _is_same_unit(stated.horizontal, crs.units.horizontal):
            raise FormatError(
                f"{name}: it says that its unit is the {stated.horizontal.name}, and "
                f"{other.file or '--crs'} says the {crs.units.horizontal.name}. "
                "Correct one of them."
            )
        if self.crs.vertical_is_implied:
            return other
        units = Units(crs.units.horizontal, stated.vertical)
        same, crs = (
            _is_same_unit(stated.vertical, crs.units.vertical),
            replace(crs, vertical_is_implied=False),
        )
        if same:
            return replace(other, crs=crs)
        wkt = crs.wkt and with_vertical_unit(crs.wkt, stated.vertical, crs.up)
        return replace(other, crs=replace(crs, units=units, wkt=wkt), amended=True)


def _is_same_unit(a: Unit, b: Unit) -> bool:
    """The two kinds of foot count as one."""
    return math.isclose(a.metres, b.metres, rel_tol=1e-4)
