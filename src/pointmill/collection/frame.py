"""The coordinate system that a product is written in."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from pointmill.crs import DEGREE, Units
from pointmill.errors import FormatError
from pointmill.formats.projection import parse_crs, parse_system, plan_system
from pointmill.formats.source import Source
from pointmill.formats.vertical import height_datum, heights_of, systems_agree


@dataclass(frozen=True)
class Frame:
    """The CRS and units of a batch. The work is in metres, and products are in these units."""

    units: Units = field(default_factory=Units)
    wkt: str | None = None

    @classmethod
    def of(cls, file: Source) -> "Frame":
        file.require_known_units()
        if file.units.horizontal == DEGREE or file.to_metres.projection or file.up != "z":
            raise FormatError(
                f"{file.name}: its coordinates are not true lengths with z up. Give a local "
                "CRS, such as its UTM zone, with --to-crs."
            )
        return cls(file.units, file.georeference.wkt_in(file.units))

    @classmethod
    def usual(cls, frames: Iterable["Frame"]) -> "Frame":
        """The frame that most of them fit: of those that name a CRS, and then a height datum."""
        votes = Counter(frames)
        if len(votes) < 2:
            return next(iter(votes), cls())
        rivals = [frame for frame in votes if plan_system(frame.wkt)] or list(votes)

        def support(frame: Frame) -> tuple[int, bool, int]:
            fitting = sum(votes[other] for other in rivals if other.fits(frame))
            return fitting, frame._has_datum, votes[frame]

        best = max(rivals, key=support)  # one with no datum would let two datums in beside it
        return max((f for f in rivals if f._has_datum and f.fits(best)), key=support, default=best)

    @property
    def metres_per_unit(self) -> float:
        return self.units.horizontal.metres

    @property
    def metres_per_height_unit(self) -> float:
        return self.units.vertical.metres

    def system(self, *, heights: bool) -> str | None:
        """The WKT to write. A raster whose values are no elevations goes without the `heights`."""
        system = parse_system(self.wkt or "")
        return (system if heights else system.to_2d()).to_wkt() if system else None

    def fits(self, other: "Frame") -> bool:
        """Whether the two can share a product. A file that names no CRS needs only the units."""
        return self.units == other.units and systems_agree(self.wkt, other.wkt)

    @property
    def _has_datum(self) -> bool:
        return height_datum(heights_of(self.wkt)) is not None

    def __str__(self) -> str:
        is_named = plan_system(self.wkt) or self._has_datum
        name = parse_crs(self.wkt).name if self.wkt and is_named else "no named CRS"
        return f"{name} ({self.units})"
