"""Parsing coordinate systems with pyproj, and converting coordinates to metres."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from pointmill.crs import DEGREE, FOOT, METRE, SURVEY_FOOT, Crs, Unit, Units
from pointmill.errors import PointmillError

if TYPE_CHECKING:
    import pyproj

GEOCENTRIC = Unit("geocentric metre", 1.0)  # no axis points up
UNREADABLE = Crs("unreadable", unreadable=True)

_ZONE_SPACING = 1e6  # metres between the planes of two adjacent meridians
_MOST_DISTORTION = 0.05  # of lengths; training varies the scale by more
_ZONE_METHODS = "Transverse|Oblique|Conic Conformal|Krovak|Cassini|New Zealand"  # true where used
# The stored axes that become x, y and z, and their signs. Depths leave the plan as it is.
_AXIS_ORDERS = {
    "z": ([0, 1, 2], [1, 1, 1]),
    "-z": ([0, 1, 2], [1, 1, -1]),
    "y": ([0, 2, 1], [1, -1, 1]),
    "-y": ([0, 2, 1], [1, 1, -1]),
    "x": ([1, 2, 0], [1, 1, 1]),
    "-x": ([1, 2, 0], [1, -1, -1]),
}


@lru_cache(maxsize=64)  # the files of a batch share a few
def parse_system(text: str) -> "pyproj.CRS | None":
    """Parse WKT, or a code such as `EPSG:2154`, into a pyproj CRS. None if it is neither."""
    if not text.strip():
        return None
    import pyproj  # slow to import, and many files name no system

    try:
        return pyproj.CRS.from_user_input(text)
    except (pyproj.exceptions.CRSError, UnicodeError, RecursionError):
        return None


@lru_cache(maxsize=64)
def parse_crs(text: str) -> Crs:
    """Parse WKT or a code into a `Crs`, which is `UNREADABLE` if the text is not understood."""
    if (system := parse_system(text)) is None:
        return UNREADABLE if text.strip("\0 \r\n'\"") else Crs()
    horizontal, vertical = axis_units(system)
    units = Units.of(horizontal, vertical) if horizontal else None
    parts = system.name, system.to_wkt(), units, up_axis(system), _distorting(system)
    return Crs(*parts, vertical_is_implied=not vertical)


def require_crs(given: object) -> Crs:
    """Parse the CRS that a user gives, in any form that pyproj takes, or raise."""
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


def unbound(system: "pyproj.CRS") -> "pyproj.CRS":
    """A system without the shift to WGS 84 that its WKT may carry."""
    return system.source_crs or system if system.is_bound else system


def plan_system(wkt: str | None) -> "pyproj.CRS | None":
    """The horizontal part of a system, if it is tied to the earth."""
    if (system := parse_system(wkt or "")) is None:
        return None
    plan = system.to_2d()
    return plan if plan.is_projected or plan.is_geographic else None


def same_plan(first: "pyproj.CRS", second: "pyproj.CRS") -> bool:
    """Whether two systems have the same horizontal part, whichever axis each lists first."""
    first, second = (unbound(own.to_2d()) for own in (first, second))
    return _east_first(first).equals(_east_first(second), ignore_axis_order=True) or (
        first.to_epsg() is not None and first.to_epsg() == second.to_epsg()
    )


def _east_first(plan: "pyproj.CRS") -> "pyproj.CRS":
    """A projection with its axes as files store them. PROJ overlooks only a latitude's place."""
    import pyproj

    if not plan.is_projected or [axis.direction for axis in plan.axis_info] != ["north", "east"]:
        return plan
    parts = plan.to_json_dict()
    parts["coordinate_system"]["axis"].reverse()
    return pyproj.CRS(parts)


def plan_transform(source: str, target: str) -> Callable[[np.ndarray], np.ndarray]:
    """A function that takes N x 2 places from one system to another, with x or longitude first.

    A place that the target cannot hold becomes infinite. Raises if the two cannot be related.
    """
    import pyproj

    try:
        start, end = (pyproj.CRS(text).to_2d() for text in (source, target))
        transformer = pyproj.Transformer.from_crs(start, end, always_xy=True)
    except pyproj.exceptions.ProjError:
        first, second = (parse_crs(text).name for text in (source, target))
        raise PointmillError(f"There is no known way from {first} to {second}.") from None
    return lambda xy: np.column_stack(transformer.transform(xy[:, 0], xy[:, 1]))


def as_wkt1(wkt: str) -> str:
    """Convert to WKT 1, which LAS 1.4 prescribes. A system that it cannot express is unchanged."""
    import pyproj

    try:
        older = pyproj.CRS(wkt).to_wkt("WKT1_GDAL") or wkt
    except pyproj.exceptions.CRSError:
        return wkt
    before, after = parse_crs(wkt), parse_crs(older)
    return older if (before.units, before.up) == (after.units, after.up) else wkt


@lru_cache(maxsize=16)
def as_registered(wkt: str) -> str:
    """EPSG's own text for a system that rightly names its code. GDAL may doubt any other."""
    system = parse_system(wkt)
    name = system.to_json_dict().get("id", {}) if system else {}
    official = parse_system(f"EPSG:{name['code']}") if name.get("authority") == "EPSG" else None
    return official.to_wkt() if official and official.equals(system) else wkt


def in_unit(system: "pyproj.CRS", unit: Unit, axes: slice = slice(None)) -> "pyproj.CRS":
    """A projected or vertical system with those axes in another unit, and so with no code."""
    import pyproj

    sizes = [axis.unit_conversion_factor for axis in system.axis_info[axes]]
    if all(math.isclose(size, unit.metres, rel_tol=1e-7) for size in sizes):
        return system
    whole = system.to_json_dict()
    parts = whole.get("source_crs", whole)  # a shift to WGS 84 stays around it
    parts.pop("id", None)
    parts["coordinate_system"].pop("id", None)
    for axis in parts["coordinate_system"]["axis"][axes]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name, "conversion_factor": unit.metres}
    if axes == slice(None):
        parts["name"] = re.sub(r" \((m|ft|ftUS)\)$", "", parts["name"]) + f" ({unit.symbol})"
    return pyproj.CRS(whole)


def axis_units(system: "pyproj.CRS | None") -> tuple[Unit | None, Unit | None]:
    """The horizontal and the vertical unit, each if the system has such an axis."""
    if system is None:
        return None, None
    if system.is_geocentric:
        return GEOCENTRIC, None
    units: dict[bool, Unit] = {}
    for axis in system.axis_info:
        vertical = axis.direction in ("up", "down")
        angular = system.is_geographic and not vertical
        units[vertical] = DEGREE if angular else linear(axis.unit_name, axis.unit_conversion_factor)
    return units.get(False), units.get(True)


def up_axis(system: "pyproj.CRS | None") -> str | None:
    directions = [axis.direction for axis in system.axis_info] if system else []
    return "-z" if "down" in directions else "z" if "up" in directions else None


def _distorting(system: "pyproj.CRS") -> str | None:
    """The horizontal WKT of a projection made for a continent or the world, or else None."""
    plan = unbound(system.sub_crs_list[0] if system.sub_crs_list else system)
    if not (plan.is_projected and plan.coordinate_operation):
        return None
    return (
        None if re.search(_ZONE_METHODS, plan.coordinate_operation.method_name) else plan.to_wkt()
    )


def linear(name: str, metres: float) -> Unit:
    """The unit of this length: the metre or a foot if it matches, or else a new one."""
    usual = (u for u in (METRE, FOOT, SURVEY_FOOT) if math.isclose(u.metres, metres, rel_tol=1e-7))
    return next(usual, Unit(name, metres))


def distorts_at(wkt: str, x: float, y: float) -> bool:
    """Whether lengths there are too far from true, as Web Mercator's are away from the equator."""
    import pyproj

    system, step = parse_system(wkt), 100.0
    assert system is not None
    longitudes, latitudes = to_degrees(wkt, np.array([x, x + step, x]), np.array([y, y, y + step]))
    starts = np.repeat(longitudes[0], 2), np.repeat(latitudes[0], 2)
    true = pyproj.Geod(ellps="WGS84").inv(*starts, longitudes[1:], latitudes[1:])[2]
    scales = true / (step * system.axis_info[0].unit_conversion_factor)
    return bool(np.isfinite(scales).all() and np.abs(scales - 1).max() > _MOST_DISTORTION)


def to_degrees(wkt: str, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Longitudes and latitudes on the projection's own datum, so that no grid is ever needed."""
    return _inverse(wkt).transform(x, y)


@lru_cache(maxsize=16)
def _inverse(wkt: str) -> "pyproj.Transformer":
    import pyproj

    system = pyproj.CRS(wkt)
    return pyproj.Transformer.from_crs(system, system.geodetic_crs, always_xy=True)


@dataclass(frozen=True)
class ToMetres:
    """Converts stored coordinates to true metres, with z up.

    Degrees and the coordinates of a distorting `projection` go through a transverse Mercator on a
    whole meridian, which is true to 0.004%. Adjacent files then share one plane, while those of
    other meridians are moved far off.
    """

    units: Units
    up: str = "z"
    meridian: int = 0
    projection: str | None = None  # as WKT

    def __call__(self, xyz: np.ndarray) -> np.ndarray:
        horizontal, vertical = self.units.horizontal, self.units.vertical
        if horizontal == vertical == METRE and self.up == "z" and not self.projection:
            return xyz
        axes, signs = _AXIS_ORDERS[self.up]
        metres = xyz.take(axes, axis=1)
        if horizontal == DEGREE or self.projection:
            plan = metres[:, 0], metres[:, 1]
            degrees = to_degrees(self.projection, *plan) if self.projection else plan
            metres[:, 0], metres[:, 1] = self._plane(*degrees)
            horizontal = METRE
        with np.errstate(over="ignore"):
            metres *= np.multiply(signs, [horizontal.metres, horizontal.metres, vertical.metres])
        return metres

    def inverse(self, metres: np.ndarray) -> np.ndarray:
        """The stored coordinates of points in metres, in the order of `upright`."""
        horizontal, vertical = self.units.horizontal, self.units.vertical
        projected = horizontal == DEGREE or self.projection
        plan = 1.0 if projected else horizontal.metres
        stored = metres / np.multiply(_AXIS_ORDERS[self.up][1], [plan, plan, vertical.metres])
        if projected:
            place = self._plane(stored[:, 0], stored[:, 1], inverse=True)
            if self.projection:
                place = _inverse(self.projection).transform(*place, direction="INVERSE")
            stored[:, 0], stored[:, 1] = place
        return np.asarray(stored)

    def from_upright(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored coordinates that are in the order of `upright`."""
        return self(stored.take(np.argsort(_AXIS_ORDERS[self.up][0]), axis=1))

    @property
    def _plane(self) -> "pyproj.Proj":
        from pyproj import Proj

        east = self.meridian * _ZONE_SPACING
        return Proj(proj="tmerc", lon_0=self.meridian, x_0=east, ellps="WGS84")

    def bounds(self, stored: np.ndarray) -> np.ndarray:
        """Convert a 2 x 3 array of least and greatest coordinates."""
        corners = self(np.stack(np.meshgrid(*stored.T), axis=-1).reshape(-1, 3))
        return np.array([corners.min(axis=0), corners.max(axis=0)])


def plan_of(xyz: np.ndarray, up: str) -> np.ndarray:
    """The two horizontal coordinates of stored points, given their up axis."""
    return xyz[..., _AXIS_ORDERS[up][0][:2]]


def upright(xyz: np.ndarray, up: str) -> np.ndarray:
    """Stored points with the two horizontal coordinates first. Values and signs stay."""
    return xyz if up.endswith("z") else xyz.take(_AXIS_ORDERS[up][0], axis=1)
