"""The coordinate system of a LAS file, from its WKT and its GeoTIFF keys (OGC 19-008r4)."""

import struct
from dataclasses import replace
from functools import cache

from pointmill.crs import DEGREE, Crs, Unit, Units
from pointmill.formats.projection import (
    GEOCENTRIC,
    as_wkt1,
    axis_units,
    linear,
    parse_crs,
    parse_system,
    up_axis,
)

WKT, GEO_KEYS = (b"LASF_Projection", 2112), (b"LASF_Projection", 34735)
GEO_DOUBLES = (b"LASF_Projection", 34736)
# In order of preference: the standard's, WKT 2, and those that libLAS and PDAL write.
WKT_RECORDS = WKT, (b"LASF_Projection", 4224), (b"liblas", 2112), (b"PDAL", 4225)

_MODEL, _GEODETIC_CRS, _PROJECTED_CRS, _LINEAR_UNIT = 1024, 2048, 3072, 3076
_LINEAR_UNIT_SIZE, _VERTICAL_CRS, _VERTICAL_UNIT = 3077, 4096, 4099
_USER_DEFINED = 32767
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3
_KEY = struct.Struct("<4H")  # id, where the value is (0 for here), count, value


def read_crs(texts: list[bytes], directory: bytes, doubles: bytes, wkt_rules: bool) -> Crs:
    """The CRS that a file's WKT records and GeoTIFF keys state.

    Keys for units overrule the system that other keys name; files in feet often rely on that. They
    also overrule WKT, unless the header says that the WKT rules. `texts` has the payload of each of
    the `WKT_RECORDS`.
    """
    entries = list(_KEY.iter_unpack(directory[_KEY.size : len(directory) // _KEY.size * _KEY.size]))
    keys = {key: value for key, place, _, value in entries if place == 0}
    projected = keys.get(_MODEL) == _PROJECTED or bool(keys.get(_PROJECTED_CRS))
    code = keys.get(_PROJECTED_CRS if projected else _GEODETIC_CRS)
    described = [parse_crs(text.split(b"\0")[0].decode(errors="replace")) for text in texts]
    written = next((crs for crs in described if crs.wkt), None)
    named = written or parse_crs(f"EPSG:{code}" if code else "")
    horizontal, vertical = axis_units(parse_system(named.wkt or ""))

    if not (written and wkt_rules and horizontal):
        model = {_GEOGRAPHIC: DEGREE, _GEOCENTRIC: GEOCENTRIC}.get(keys.get(_MODEL, 0))
        if projected or (model is None and horizontal != DEGREE):
            horizontal = (
                _unit(keys.get(_LINEAR_UNIT)) or _user_defined_unit(entries, doubles) or horizontal
            )
        else:
            horizontal = horizontal or model
        vertical = _unit(keys.get(_VERTICAL_UNIT)) or vertical
    heights = parse_system(f"EPSG:{keys[_VERTICAL_CRS]}" if _VERTICAL_CRS in keys else "")
    vertical = vertical or _unit(keys.get(_VERTICAL_UNIT)) or axis_units(heights)[1]

    horizontal = horizontal or vertical
    units = Units.of(horizontal, vertical) if horizontal else None
    up = named.up or (up_axis(heights) if heights and heights.is_vertical else None)
    if named.wkt is None:
        named = next((crs for crs in described if crs.unreadable), Crs())
    agrees = named.units == units and (named.up or "z") == (up or "z")
    same_plan = named.units and units and named.units.horizontal == units.horizontal
    distorting = named.distorting if same_plan else None
    return replace(
        named,
        wkt=named.wkt if agrees else None,
        units=units,
        up=up,
        distorting=distorting,
        vertical_is_implied=not vertical,
    )


def crs_records(wkt: str, version: tuple[int, int]) -> dict[tuple[bytes, int], bytes]:
    """The VLRs that state a system. Before LAS 1.4, most programs look only at GeoTIFF keys."""
    records = dict.fromkeys([*WKT_RECORDS, GEO_KEYS], b"") | {WKT: as_wkt1(wkt).encode() + b"\0"}
    system = parse_system(wkt)
    if version >= (1, 4) or system is None:
        return records
    plan, *heights = system.sub_crs_list or [system]
    codes = [part.to_epsg() or 0 for part in (plan, *heights)]
    if all(0 < code < _USER_DEFINED for code in codes):
        keys = {_MODEL: _PROJECTED if plan.is_projected else _GEOGRAPHIC}
        places = [_PROJECTED_CRS if plan.is_projected else _GEODETIC_CRS, _VERTICAL_CRS]
        keys |= dict(zip(places, codes, strict=False))
        entries = [(1, 1, 0, len(keys)), *((key, 0, 1, value) for key, value in keys.items())]
        records[GEO_KEYS] = b"".join(_KEY.pack(*entry) for entry in entries)
    return records


def _user_defined_unit(entries: list[tuple[int, ...]], doubles: bytes) -> Unit | None:
    """A user-defined linear unit, which has a length in place of an EPSG code."""
    for key, place, _, index in entries:
        if key == _LINEAR_UNIT_SIZE and place == GEO_DOUBLES[1] and 8 * index + 8 <= len(doubles):
            (metres,) = struct.unpack_from("<d", doubles, 8 * index)
            return linear(f"{metres:g} m", metres) if 1e-6 <= metres <= 1e4 else None
    return None


@cache
def _unit(code: int | None) -> Unit | None:
    if code is None:
        return None
    from pyproj.database import get_units_map

    units = get_units_map("EPSG", "linear").values()
    return next((linear(u.name, u.conv_factor) for u in units if u.code == str(code)), None)
