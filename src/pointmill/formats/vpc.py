"""Virtual point clouds: a STAC collection of LAS files, which QGIS and PDAL open as one cloud."""

import io
import json
import zipfile
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import laspy
import numpy as np

from pointmill.errors import FormatError
from pointmill.formats import open_cloud
from pointmill.formats.projection import as_registered, plan_system, to_degrees
from pointmill.formats.remote.places import LONGEST_DOCUMENT, Place, follow, parse_json, read_place
from pointmill.outputs import Output

_EXTENSIONS = [
    "https://stac-extensions.github.io/pointcloud/v1.0.0/schema.json",
    "https://stac-extensions.github.io/projection/v1.1.0/schema.json",
]
_KINDS = {
    laspy.DimensionKind.SignedInteger: "signed",
    laspy.DimensionKind.FloatingPoint: "floating",
}
_IRREGULAR_NAMES = {"scan_angle": "ScanAngleRank", "nir": "Infrared"}
SUFFIXES = ".vpc", ".vpz"  # the second is a zip of one


class Listing(NamedTuple):
    """Where a list says that a file's points lie, so that it can be passed over unopened."""

    box: np.ndarray  # 2 x 2
    wkt: str  # or a code


def read_vpc(place: Place) -> list[tuple[Place, Listing | None]]:
    """The files of a virtual point cloud, without its overviews."""
    content = read_place(place)[0]
    try:
        if content.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                [name] = (own for own in archive.namelist() if own.lower().endswith(".vpc"))
                content = archive.open(name).read(LONGEST_DOCUMENT)
        items = parse_json(content, place)["features"]
        links = [(str(_data_of(item["assets"])["href"]), _listing(item)) for item in items]
    except (LookupError, TypeError, ValueError, AttributeError, zipfile.BadZipFile):
        raise FormatError(
            f"{place}: it is no virtual point cloud, whose `features` each have a file in `assets`."
        ) from None
    if not links:
        raise FormatError(f"{place}: it lists no files.")
    return [(follow(place, link), listing) for link, listing in links]


def _data_of(assets: dict[str, Any]) -> Any:
    def rank(name: str) -> tuple[bool, bool, bool]:
        roles = assets[name].get("roles", ())
        return name != "data", "data" not in roles, "overview" in (name, *roles)

    return assets[min(assets, key=rank)]


def _listing(item: dict[str, Any]) -> Listing | None:
    facts = item.get("properties") or {}
    code = facts.get("proj:epsg") and f"EPSG:{facts['proj:epsg']}"
    system = facts.get("proj:wkt2") or facts.get("proj:code") or code
    if not (system and len(bounds := facts.get("proj:bbox") or ()) in (4, 6)):
        return None
    return Listing(np.array(bounds, float).reshape(2, -1)[:, :2], str(system))


def write_vpc(output: Output, paths: Sequence[Path]) -> None:
    """List those of the files that have points. They lie under the output's folder."""
    items = (_item(path, path.relative_to(output.path.parent)) for path in paths)
    collection = {"type": "FeatureCollection", "features": list(filter(None, items))}
    with output.open() as stream:
        stream.write(json.dumps(collection, indent=1).encode())


def _pdal_name(name: str) -> str:
    """PDAL's name for a standard field, by which QGIS finds the classes and the colours."""
    return _IRREGULAR_NAMES.get(name, name.title().replace("_", ""))


def _item(path: Path, link: Path) -> dict[str, Any] | None:
    with path.open("rb") as stream:
        header = laspy.LasHeader.read_from(stream)
    if not header.point_count:
        return None
    wkt = open_cloud(path).georeference.wkt
    (left, front, bottom), (right, back, top) = header.mins.tolist(), header.maxs.tolist()
    ring = [[left, front], [right, front], [right, back], [left, back], [left, front]]
    outline = {"type": "Polygon", "coordinates": [ring]}
    properties = {
        "datetime": f"{header.creation_date or date(1970, 1, 1)}T00:00:00Z",
        "pc:count": header.point_count,
        "pc:type": "lidar",
        "pc:encoding": path.suffix[1:],
        "pc:schemas": [
            {
                "name": _pdal_name(own.name) if own.is_standard else own.name,
                "size": -(-own.num_bits // 8),
                "type": _KINDS.get(own.kind, "unsigned"),
            }
            for own in header.point_format.dimensions
        ],
        "proj:bbox": [left, front, bottom, right, back, top],
        "proj:geometry": outline,
        "proj:wkt2": as_registered(wkt) if wkt else "",
    }
    item: dict[str, Any] = {
        "type": "Feature",
        "stac_version": "1.0.0",
        "stac_extensions": _EXTENSIONS,
    }
    # QGIS takes the extent from `geometry`, so one that has no degrees keeps its own coordinates.
    item |= {"id": path.stem, "geometry": outline, "properties": properties, "links": []}
    if wkt and plan_system(wkt):
        degrees = np.column_stack(to_degrees(wkt, *np.transpose(ring)))
        if np.isfinite(degrees).all():
            item["geometry"] = {"type": "Polygon", "coordinates": [degrees.tolist()]}
            item["bbox"] = [
                *degrees.min(axis=0).tolist(),
                bottom,
                *degrees.max(axis=0).tolist(),
                top,
            ]
    return item | {"assets": {"data": {"href": f"./{link.as_posix()}", "roles": ["data"]}}}
