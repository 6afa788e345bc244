"""The share of labels that stay the same under changes which should not matter."""

import tempfile
from pathlib import Path

import laspy
import numpy as np

import pointmill
from benchmarks.measure import print_header, print_row
from pointmill import PointCloud, Predictor
from pointmill.runtime.bundle import Bundle
from pointmill.segmentation.spec import SegmentationSpec


def agreements(model: Path, tile: Path) -> dict[str, float]:
    predictor = Predictor(model)
    cloud = pointmill.read(tile)
    rng = np.random.default_rng(0)
    half = SegmentationSpec.of(Bundle.open(model)).tile_size() / 2

    def labels(xyz: np.ndarray, points: slice | np.ndarray = np.s_[:]) -> np.ndarray:
        return next(predictor(PointCloud(xyz, cloud[points].fields))).labels

    order, count = rng.permutation(len(cloud)), len(cloud)
    with_strays = np.r_[:count, rng.integers(count, size=20)]
    strays = cloud.xyz[with_strays]
    strays[-20:-10, 0] += 100_000
    strays[-10:, 2] -= 200
    changed = {
        "Points shuffled": labels(cloud.xyz[order], order)[np.argsort(order)],
        "Shifted by (500,000, 6,600,000)": labels(np.add(cloud.xyz, [500_000, 6_600_000, 0])),
        "Shifted by (3,141,592.65, 2,718,281.83, 14.14)": labels(
            np.add(cloud.xyz, [3_141_592.65, 2_718_281.83, 14.14])
        ),
        "Ten strays 100 km away and ten 200 m below": labels(strays, with_strays)[:count],
        "Tile size halved": next(Predictor(model, tile_size=half)(cloud)).labels,
        "Cut into four files": _in_quarters(predictor, tile, None),
        "The four files on Dask": _in_quarters(predictor, tile, "local"),
    }
    usual = labels(cloud.xyz)
    return {name: 100 * (found == usual).mean() for name, found in changed.items()}


def _in_quarters(predictor: Predictor, tile: Path, scheduler: str | None) -> np.ndarray:
    las = laspy.read(tile)
    quarter = 2 * (np.median(las.X) < las.X) + (np.median(las.Y) < las.Y)
    labels = np.zeros(len(las), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(4):
            las[quarter == number].write(Path(folder, f"{number}.laz"))
        report = predictor.predict_files(folder, Path(folder, "out"), scheduler=scheduler)
        for number, file in enumerate(report.files):
            labels[quarter == number] = laspy.read(file.output).classification
    return labels


def print_stability(model: Path, tiles: list[Path]) -> None:
    columns = [agreements(model, tile) for tile in tiles]
    print_header("Change", *(tile.stem for tile in tiles))
    for name in columns[0]:
        print_row(name, *(f"{column[name]:.2f}%" for column in columns))
