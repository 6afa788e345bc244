"""LAS files with known points, and comparing sets of points whatever their files and order."""

import json

import laspy
import numpy as np
import pyproj

CORNER = np.array([500_000.0, 5_700_000.0])


def write_tile(path, box, count=5000, seed=0, *, crs=32631, point_format=6, **header):
    """Random points in a box that is given from `CORNER`. Each has a GPS time of its own."""
    rng, (low, high) = np.random.default_rng(seed), np.reshape(box, (2, 2)) + CORNER
    las = laspy.create(point_format=point_format, file_version=header.pop("version", None))
    las.header.scales = header.pop("scales", [0.01] * 3)
    las.header.offsets = header.pop("offsets", [*low, 0])
    las.add_extra_dims([laspy.ExtraBytesParams(*own) for own in header.pop("extra", {}).items()])
    if crs:
        las.header.add_crs(pyproj.CRS(crs))
    las.xyz = np.column_stack([rng.uniform(low, high, (count, 2)), rng.uniform(90, 120, count)])
    las.classification, las.intensity = (
        rng.choice([1, 2, 5, 6, 14], count),
        rng.integers(0, 999, count),
    )
    las.return_number, las.number_of_returns = rng.integers(1, 3, count), np.full(count, 2)
    las.withheld = rng.random(count) < 0.1
    for name in {"gps_time", "red", "nir", *las.point_format.extra_dimension_names}:
        if name in las.point_format.dimension_names:
            las[name] = (
                np.arange(count) + seed * 10**6
                if name == "gps_time"
                else rng.integers(1, 99, count)
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    return path


def table(paths, *fields):
    """The points of some files as sorted rows of x, y, z and these fields."""
    files = [laspy.read(path) for path in paths]
    rows = np.vstack([np.column_stack([f.xyz.round(5), *(f[n] for n in fields)]) for f in files])
    return rows[np.lexsort(rows.T[::-1])]


def inside(rows, box):
    low, high = np.reshape(box, (2, 2))
    return rows[((rows[:, :2] >= low) & (rows[:, :2] < high)).all(axis=1)]


def assert_true_header(path):
    las = laspy.read(path)
    np.testing.assert_allclose([las.header.mins, las.header.maxs], [las.xyz.min(0), las.xyz.max(0)])
    returns = np.bincount(las.return_number, minlength=6)[1:6]
    assert las.header.number_of_points_by_return[:5].tolist() == returns.tolist()


def write_ept(folder, source, kind="laszip", depth=3):
    """An EPT set by its specification, with a page of hierarchy for each child of the root."""
    las = laspy.read(source)
    low, side = las.xyz.min(axis=0) - 1, np.ptp(las.xyz, axis=0).max() + 2
    levels = np.random.default_rng(0).choice(
        depth + 1, len(las), p=(p := 4.0 ** np.arange(depth + 1)) / p.sum()
    )
    keys = np.column_stack([levels, (las.xyz - low) / side * 2.0 ** levels[:, None]]).astype(int)
    names = {"Intensity": "intensity", "Classification": "classification", "GpsTime": "gps_time"}
    names |= {"ReturnNumber": "return_number", "Withheld": "withheld"}
    columns = {n: las[n] for n in "XYZ"} | {n: np.array(las[own]) for n, own in names.items()}
    rows = np.rec.fromarrays(
        [*columns.values(), np.full(len(las), 7, "u4")], names=[*columns, "OriginId"]
    )
    pages = {"0-0-0-0": {}}
    for part in ("data", "hierarchy"):
        (folder / f"ept-{part}").mkdir(parents=True)
    for key in np.unique(keys, axis=0):
        name, own = "-".join(map(str, key)), (keys == key).all(axis=1)
        page = "-".join(map(str, [1, *key[1:] >> key[0] - 1])) if key[0] else name
        pages["0-0-0-0"].setdefault(page, -1)
        pages.setdefault(page, {})[name] = int(own.sum())
        if kind == "laszip":
            las[own].write(folder / f"ept-data/{name}.laz")
        elif kind == "binary":
            (folder / f"ept-data/{name}.bin").write_bytes(rows[own].tobytes())
        else:
            import pyarrow

            packed = pyarrow.compress(rows[own].tobytes(), "zstd", asbytes=True)
            (folder / f"ept-data/{name}.zst").write_bytes(packed)
    for name, page in pages.items():
        (folder / f"ept-hierarchy/{name}.json").write_text(json.dumps(page))
    kinds = {"i": "signed", "u": "unsigned", "f": "float"}
    schema = [
        {"name": n, "type": kinds[rows[n].dtype.kind], "size": rows[n].itemsize}
        for n in rows.dtype.names
    ]
    for own, scale, offset in zip(schema, las.header.scales, las.header.offsets, strict=False):
        own |= {"scale": scale, "offset": offset}
    facts = {
        "bounds": [*low, *low + side],
        "boundsConforming": [*las.header.mins, *las.header.maxs],
    }
    facts |= {"dataType": kind, "points": len(las), "schema": schema, "hierarchyType": "json"}
    facts["srs"] = {"authority": "EPSG", "horizontal": str(las.header.parse_crs().to_epsg())}
    (folder / "ept.json").write_text(json.dumps(facts))
    return folder / "ept.json"
