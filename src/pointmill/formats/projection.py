"""From a coordinate system's description to its units, and from those units to metres."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pointmill.crs import DEGREE, FOOT, METRE, SURVEY_FOOT, Crs, Unit, Units
from pointmill.errors import PointmillError

if TYPE_CHECKING:
    import pyproj

GEOCENTRIC = Unit("geocentric metre", 1.0)  # no axis points up

_ZONE_SPACING = 1e6  # metres between the planes of two adjacent meridians


def parse_system(text: str) -> "pyproj.CRS | None":
    """From WKT or a code such as `EPSG:2154`."""
    if not text.strip():
        return None
    import pyproj  # slow to import, and many files name no system

    try:
        return pyproj.CRS.from_user_input(text)
    except (pyproj.exceptions.CRSError, UnicodeError):
        return None


def parse_crs(text: str) -> Crs:
    if (system := parse_system(text)) is None:
        return Crs()
    horizontal, vertical = axis_units(system)
    return Crs(system.name, system.to_wkt(), Units.of(horizontal, vertical) if horizontal else None)


def require_crs(given: object) -> Crs:
    """The system that a user names, in any form that pyproj takes."""
    import pyproj

    try:
        crs = parse_crs(pyproj.CRS.from_user_input(given).to_wkt())
    except (pyproj.exceptions.CRSError, UnicodeError, RecursionError):
        crs = Crs()
    if crs.units is None:
        raise PointmillError(
            f"Unknown CRS {given!r}. Give a code such as EPSG:2154 or EPSG:2263+6360, or WKT."
        )
    return crs


def as_wkt1(wkt: str) -> str:
    """The older form, which LAS 1.4 prescribes. A system that it cannot express stays as it is."""
    import pyproj

    try:
        return pyproj.CRS(wkt).to_wkt("WKT1_GDAL") or wkt
    except pyproj.exceptions.CRSError:
        return wkt


def axis_units(system: "pyproj.CRS | None") -> tuple[Unit | None, Unit | None]:
    """The horizontal and the vertical unit, each if the system has such an axis."""
    if system is None:
        return None, None
    if system.is_geocentric:
        return GEOCENTRIC, None
    found: dict[bool, Unit] = {}
    for axis in system.axis_info:
        vertical = axis.direction == "up"
        angular = system.is_geographic and not vertical
        found[vertical] = DEGREE if angular else linear(axis.unit_name, axis.unit_conversion_factor)
    return found.get(False), found.get(True)


def linear(name: str, metres: float) -> Unit:
    usual = (u for u in (METRE, FOOT, SURVEY_FOOT) if math.isclose(u.metres, metres, rel_tol=1e-7))
    return next(usual, Unit(name, metres))


@dataclass(frozen=True)
class ToMetres:
    """Degrees go through a transverse Mercator on a whole meridian, which is true to 0.004%.

    Adjacent files then share one plane, while those of other meridians are moved far off.
    """

    units: Units
    meridian: int = 0

    def __call__(self, xyz: np.ndarray) -> np.ndarray:
        horizontal, vertical = self.units.horizontal, self.units.vertical
        if horizontal == vertical == METRE:
            return xyz
        with np.errstate(over="ignore"):
            metres = xyz * [horizontal.metres, horizontal.metres, vertical.metres]
        if horizontal == DEGREE:
            from pyproj import Proj

            east = self.meridian * _ZONE_SPACING
            plane = Proj(proj="tmerc", lon_0=self.meridian, x_0=east, ellps="WGS84")
            metres[:, 0], metres[:, 1] = plane(xyz[:, 0], xyz[:, 1])
        return metres

    def bounds(self, stored: np.ndarray) -> np.ndarray:
        (left, front, low), (right, back, high) = stored
        corners = self(np.array([[x, y, 0] for x in (left, right) for y in (front, back)]))
        heights = np.array([[low], [high]]) * self.units.vertical.metres
        return np.hstack([[corners[:, :2].min(axis=0), corners[:, :2].max(axis=0)], heights])
