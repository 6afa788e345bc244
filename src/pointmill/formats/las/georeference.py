"""The coordinate system of a LAS file, from its WKT and its GeoTIFF keys (OGC 19-008r4)."""

import struct

from pointmill.crs import DEGREE, Crs, Unit, Units
from pointmill.formats.projection import GEOCENTRIC, axis_units, linear, parse_system

WKT, GEO_KEYS = (b"LASF_Projection", 2112), (b"LASF_Projection", 34735)

_MODEL, _GEODETIC_CRS, _PROJECTED_CRS, _LINEAR_UNIT = 1024, 2048, 3072, 3076
_VERTICAL_CRS, _VERTICAL_UNIT = 4096, 4099
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3
_KEY = struct.Struct("<4H")  # id, where the value is (0 for here), count, value


def read_crs(wkt: bytes, directory: bytes, wkt_rules: bool) -> Crs:
    """Keys for units overrule the system that other keys name; files in feet often rely on that.

    They also overrule WKT, unless the header says that the WKT rules. Nonsense is passed over.
    """
    entries = _KEY.iter_unpack(directory[_KEY.size : len(directory) // _KEY.size * _KEY.size])
    keys = {key: value for key, place, _, value in entries if place == 0}
    projected = keys.get(_MODEL) == _PROJECTED or bool(keys.get(_PROJECTED_CRS))
    code = keys.get(_PROJECTED_CRS if projected else _GEODETIC_CRS)
    written = parse_system(wkt.split(b"\0")[0].decode(errors="replace"))
    system = written or parse_system(f"EPSG:{code}" if code else "")
    stated = horizontal, vertical = axis_units(system)

    if not (written and wkt_rules and horizontal):
        model = {_GEOGRAPHIC: DEGREE, _GEOCENTRIC: GEOCENTRIC}.get(keys.get(_MODEL, 0))
        if projected or (model is None and horizontal != DEGREE):
            horizontal = _unit(keys.get(_LINEAR_UNIT)) or horizontal
        else:
            horizontal = horizontal or model
        vertical = _unit(keys.get(_VERTICAL_UNIT)) or vertical
    vertical = vertical or _unit(keys.get(_VERTICAL_UNIT))
    if vertical is None and _VERTICAL_CRS in keys:
        vertical = axis_units(parse_system(f"EPSG:{keys[_VERTICAL_CRS]}"))[1]

    horizontal = horizontal or vertical
    units = Units.of(horizontal, vertical) if horizontal else None
    if system is None:
        return Crs("unreadable" if wkt.strip(b"\0 '\"") else None, None, units)
    agrees = stated[0] is not None and Units.of(stated[0], stated[1]) == units
    return Crs(system.name, system.to_wkt() if agrees else None, units)


def _unit(code: int | None) -> Unit | None:
    if code is None:
        return None
    from pyproj.database import get_units_map

    units = get_units_map("EPSG", "linear").values()
    return next((linear(u.name, u.conv_factor) for u in units if u.code == str(code)), None)
