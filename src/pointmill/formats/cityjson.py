"""Writing buildings as CityJSON 2.0 (https://www.cityjson.org/specs/2.0.1/)."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pointmill.formats.projection import parse_system, unbound
from pointmill.geometry.prisms import Corner, Solid

SCALE = 0.01  # the side of the grid, in the files' units

_SURFACES = {"floor": "GroundSurface", "roof": "RoofSurface", "wall": "WallSurface"}


class Building(NamedTuple):
    name: str
    attributes: Mapping[str, Any]
    parts: Sequence[Mapping[str, Solid]]  # of each part that stands alone, by level of detail


def write_cityjson(stream: BinaryIO, buildings: Iterable[Building], wkt: str | None) -> None:
    """Write one building at a time. The vertices, which come last, are held as arrays."""
    vertices, count, numbers = [np.empty((0, 3), np.int64)], 0, dict[Corner, int]()

    def geometry(lod: str, solid: Solid) -> dict[str, Any]:
        shell = [
            [[numbers.setdefault(own, count + len(numbers)) for own in ring] for ring in face]
            for kind in _SURFACES
            for face in solid[kind]
        ]
        values = [number for number, kind in enumerate(_SURFACES) for _ in solid[kind]]
        semantics = {"surfaces": [{"type": own} for own in _SURFACES.values()], "values": [values]}
        return {"type": "Solid", "lod": lod, "boundaries": [shell], "semantics": semantics}

    stream.write(b'{"type":"CityJSON","version":"2.0","CityObjects":{')
    for name, attributes, parts in buildings:
        solids = [[geometry(*own) for own in part.items()] for part in parts]
        objects: dict[str, Any] = {name: {"type": "Building", "attributes": attributes}}
        if len(solids) == 1:
            objects[name]["geometry"] = solids[0]
        for number, own in enumerate(solids if solids[1:] else (), 1):
            objects[name].setdefault("children", []).append(child := f"{name}-{number}")
            objects[child] = {"type": "BuildingPart", "parents": [name], "geometry": own}
        stream.write(b"," * bool(vertices[1:]) + _encoded(objects)[1:-1])
        vertices.append(np.array([*numbers], np.int64).reshape(-1, 3))
        count += len(numbers)
        numbers.clear()
    corners = np.concatenate(vertices)
    ends = np.array([corners.min(axis=0), corners.max(axis=0)]) if count else np.zeros((2, 3), int)
    stream.write(b'},"vertices":[')
    for start in range(0, count, 100_000):
        rows = (corners[start : start + 100_000] - ends[0]).tolist()
        stream.write(b"," * bool(start) + _encoded(rows)[1:-1])
    extent = (ends * SCALE).round(2).ravel().tolist()
    metadata = {"geographicalExtent": extent} | _reference(wkt)
    rest = {"transform": {"scale": [SCALE] * 3, "translate": extent[:3]}, "metadata": metadata}
    stream.write(b"]," + _encoded(rest)[1:])


def epsg_code(wkt: str | None) -> int | None:
    """The code of a system or, if it has none, of its horizontal part. CityJSON holds no other."""
    if (system := parse_system(wkt or "")) is None:
        return None
    return unbound(system).to_epsg() or unbound(system.to_2d()).to_epsg()


def _reference(wkt: str | None) -> dict[str, str]:
    code = epsg_code(wkt)
    return {"referenceSystem": f"https://www.opengis.net/def/crs/EPSG/0/{code}"} if code else {}


def _encoded(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
