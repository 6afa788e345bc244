"""Time and memory in every format at two sizes, and labels in other units than metres."""

import argparse
import tempfile
from pathlib import Path

import laspy
import numpy as np
import pye57
import pypcd4
import pyproj

import pointmill
from benchmarks.measure import POINTMILL, Measured, measure, print_header, print_machine, print_row
from benchmarks.speed import FOREST, VILLAGE, make_mosaic
from pointmill import PointCloud
from pointmill.crs import SURVEY_FOOT, Crs
from pointmill.formats import write

_PLY = "ply\nformat ascii 1.0\nelement vertex {0}\n{1}property ushort intensity\nend_header"
_PCD = "FIELDS x y z intensity\nSIZE 8 8 8 2\nTYPE F F F U\nPOINTS {0}\nDATA ascii"
_PTX = "{0}\n1\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1"


def write_every_format(folder: Path, points: int) -> dict[str, Path]:
    """The first points of the village mosaic, with their intensity alone."""
    make_mosaic(folder / "mosaic.laz", VILLAGE, points, round_trip=False)
    las = laspy.read(folder / "mosaic.laz")
    xyz = (las.xyz[:points] - las.header.mins.round()).round(3)
    cloud = PointCloud(xyz, {"intensity": np.array(las.intensity[:points])})
    table = np.column_stack([xyz, cloud.fields["intensity"]])
    names = {"LAS": "a.las", "LAZ": "a.laz", "Binary PLY": "a.ply", "Binary PCD": "a.pcd"}
    paths = {title: folder / name for title, name in (names | {"NumPy": "a.npy"}).items()}
    for path in paths.values():
        write(path, cloud)
    table.astype(np.float32).tofile(paths.setdefault("KITTI `.bin`", folder / "a.bin"))
    pcd = pypcd4.PointCloud.from_xyzi_points(table)
    pcd.save(
        paths.setdefault("Compressed PCD", folder / "c.pcd"), pypcd4.Encoding.BINARY_COMPRESSED
    )
    with pye57.E57(str(paths.setdefault("E57", folder / "a.e57")), "w") as file:
        columns = ["cartesianX", "cartesianY", "cartesianZ", "intensity"]
        file.write_scan_raw(dict(zip(columns, table.T.copy(), strict=True)))

    np.savetxt(folder / "rows", table, "%.3f %.3f %.3f %d")
    axes = "".join(f"property double {axis}\n" for axis in "xyz")
    texts = {"Text": ("a.xyz", "x y z intensity"), "PTS": ("a.pts", "{0}"), "PTX": ("a.ptx", _PTX)}
    texts |= {"ASCII PLY": ("t.ply", _PLY), "ASCII PCD": ("t.pcd", _PCD)}
    for title, (name, head) in texts.items():
        content = f"{head.format(points, axes)}\n".encode() + (folder / "rows").read_bytes()
        paths.setdefault(title, folder / name).write_bytes(content)
    table = b"x y z intensity\n" + (folder / "rows").read_bytes()
    paths.setdefault("CSV", folder / "a.csv").write_bytes(table.replace(b" ", b","))
    return paths


def predict(model: Path, path: Path) -> Measured:
    with tempfile.TemporaryDirectory() as out:
        return measure(POINTMILL, "predict", model, path, "--out", out, "--units", "m")


def print_scaling(model: Path, folder: Path, points: int) -> None:
    runs = []
    for size in (points // 10, points):
        paths = write_every_format(folder, size)
        measure(POINTMILL, "predict", model, FOREST, "--out", folder / "compiled.laz")
        runs.append({title: predict(model, path) for title, path in paths.items()})
    sizes = f"{points / 1e7:g} M points", f"{points / 1e6:g} M points"
    print_header("Format", *sizes, "Ratio", *(f"Memory, {size}" for size in sizes))
    for title in runs[0]:
        small, large = runs[0][title], runs[1][title]
        seconds = (f"{run.seconds:.1f} s" for run in (small, large))
        memory = (f"{run.peak_bytes / 1e6:.0f} MB" for run in (small, large))
        print_row(title, *seconds, f"{large.seconds / small.seconds:.1f}", *memory)


def print_units(model: Path, folder: Path) -> None:
    """Coordinates are rounded as deliveries are: to 0.01 ft, and to 1e-7 degrees."""
    predictor, shares = pointmill.Predictor(model), {}
    to_degrees = pyproj.Transformer.from_crs(2154, 4326, always_xy=True)
    for tile in (VILLAGE, FOREST):
        cloud = pointmill.read(tile)
        fields = {**cloud.fields, "classification": np.zeros(len(cloud), np.uint8)}
        usual = next(predictor(PointCloud(cloud.xyz, fields))).labels
        degrees = np.column_stack(to_degrees.transform(*cloud.xyz.T)).round(7)
        feet = (cloud.xyz / SURVEY_FOOT.metres).round(2)
        for title, xyz, code in (("US survey feet", feet, 2263), ("Degrees", degrees, 4326)):
            write(folder / "units.laz", PointCloud(xyz, fields, Crs(wkt=pyproj.CRS(code).to_wkt())))
            labels = next(predictor(folder / "units.laz")).labels
            shares.setdefault(title, []).append(f"{(labels == usual).mean():.2%}")
    print_header("Units", "Village", "Forest")
    for title, row in shares.items():
        print_row(title, *row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=Path("aerial"))
    parser.add_argument("--points", type=int, default=10_000_000, help="in the larger files")
    args = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        print_units(args.model, Path(name))
        print_scaling(args.model, Path(name), args.points)


if __name__ == "__main__":
    main()
