"""Coordinate reference systems (CRS), length units and the up axis."""

import re
from dataclasses import dataclass, field

from pointmill.errors import PointmillError


@dataclass(frozen=True)
class Unit:
    """A unit of length or angle, with its size in metres."""

    name: str
    metres: float  # for degrees, roughly, along a meridian

    @property
    def symbol(self) -> str:
        return {METRE: "m", FOOT: "ft", SURVEY_FOOT: "ftUS"}.get(self, self.name)


METRE = Unit("metre", 1.0)
FOOT = Unit("foot", 0.3048)
SURVEY_FOOT = Unit("US survey foot", 1200 / 3937)
DEGREE = Unit("degree", 111_000.0)

_SPELLINGS = {
    METRE: r"m|met(re|er)s?",
    Unit("centimetre", 0.01): r"cm|centimet(re|er)s?",
    Unit("millimetre", 0.001): r"mm|millimet(re|er)s?",
    FOOT: r"(international)?(ft|foot|feet)",
    SURVEY_FOOT: r"(us|survey|ussurvey)(ft|foot|feet)|(ft|foot|feet)us",
    DEGREE: r"deg|degrees?",
}


UP_AXES = ("x", "y", "z", "-x", "-y", "-z")


def parse_up(text: str) -> str:
    """Parse an up axis such as `Y` or `+y` into one of `UP_AXES`."""
    if (axis := str(text).strip().lower().removeprefix("+")) not in UP_AXES:
        raise PointmillError(f"Unknown up axis {text!r}. Give one of {', '.join(UP_AXES)}.")
    return axis


def unit_named(text: str) -> Unit | None:
    """The unit that a spelling such as `ft` or `US survey feet` names, if any."""
    word = re.sub(r"[\W_]", "", text.lower())
    return next((unit for unit, forms in _SPELLINGS.items() if re.fullmatch(forms, word)), None)


@dataclass(frozen=True)
class Units:
    """The horizontal and vertical units. With degrees, x is the longitude and y the latitude."""

    horizontal: Unit = METRE
    vertical: Unit = METRE

    @classmethod
    def of(cls, horizontal: Unit, vertical: Unit | None = None) -> "Units":
        """Units whose vertical one defaults to the horizontal one, or to metres beside degrees."""
        return cls(horizontal, vertical or (METRE if horizontal == DEGREE else horizontal))

    @classmethod
    def parse(cls, text: str) -> "Units":
        """Parse `ft`, or `degree,us-ft` for the horizontal and the vertical unit."""
        match [unit_named(word) for word in text.split(",")]:
            case [Unit() as both]:
                return cls.of(both)
            case [Unit() as horizontal, Unit() as vertical] if vertical != DEGREE:
                return cls(horizontal, vertical)
        raise PointmillError(
            f"Unknown units {text!r}. Give m, cm, mm, ft, us-ft or degree, or the horizontal and "
            "the vertical unit, as in m,us-ft."
        )

    def __str__(self) -> str:
        same = self.horizontal == self.vertical
        return self.horizontal.name + ("" if same else f", {self.vertical.name}")


@dataclass(frozen=True)
class Crs:
    """A coordinate reference system as a file states it. Any of its parts may be missing."""

    name: str | None = None
    wkt: str | None = None
    units: Units | None = None
    up: str | None = None  # `z` or, for depths, `-z`, if it has a vertical axis
    distorting: str | None = None  # the WKT of a projection whose lengths may be far from true
    unreadable: bool = False  # whether it has a description that could not be understood
    heights: str | None = None  # the WKT of a vertical system that is stated with no horizontal one
    has_no_code: bool = False  # whether GeoTIFF keys give only the projection's parameters
    # Whether the vertical unit is not stated, and only follows from the horizontal one.
    vertical_is_implied: bool = field(default=False, compare=False, repr=False)


def parse_length(given: object, metres_per_unit: float = 1.0) -> float | None:
    """A length in metres, or such as `3ft`, in another unit. None if it is no length."""
    match = re.fullmatch(r"\s*(\d+[.,]?\d*|\.\d+)\s*(\D*)", str(given))
    if not (match and (unit := unit_named(match[2] or "m"))):
        return None
    number, ratio = float(match[1].replace(",", ".")), unit.metres / metres_per_unit
    return number if abs(ratio - 1) < 1e-4 else number * ratio  # either foot is the file's
