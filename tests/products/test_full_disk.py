"""Wherever the disk fills, a product is whole, or the command fails and the old one stays."""

from contextlib import contextmanager

import numpy as np
import pyogrio.raw
import pytest
import rasterio

from pointmill import PointmillError
from pointmill.formats import write
from pointmill.outputs import Output
from pointmill.products.cog import write_cog

resource = pytest.importorskip("resource")


@contextmanager
def no_file_over(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def content(path):
    if path.suffix != ".tif":
        return [
            list(pyogrio.raw.read(path, layer=name)[2]) for name, _ in pyogrio.list_layers(path)
        ]
    with rasterio.open(path) as file:
        return file.read().tobytes(), file.read(out_shape=(1, 60, 60)).tobytes()


@pytest.mark.parametrize(
    ("command", "out", "name", "old", "new"),
    [
        ("trees", "a.geojson", "a_crowns.geojson", "--min-height=15", "--min-height=3"),
        ("trees", "a.gpkg", "a.gpkg", "--min-height=15", "--min-height=3"),
        ("trees", "a.shp", "a_crowns.shp", "--min-height=15", "--min-height=3"),
        ("contours", "a.dxf", "a.dxf", "--interval=5", "--interval=1"),
        ("raster", "out", "out/dtm/a.tif", "--resolution=5", "--resolution=0.5"),
    ],
)
def test_a_full_disk_leaves_the_old_file(cli, site, tmp_path, command, out, name, old, new):
    write(source := tmp_path / "a.laz", site[::3])

    def run(option, folder):
        return cli(command, source, option, "--out", tmp_path / folder / out)

    assert run(new, "whole")[0] == run(old, "cut")[0] == 0
    whole, path = tmp_path / "whole" / name, tmp_path / "cut" / name
    size, statuses = whole.stat().st_size, []
    # A raster's draft is larger than the file, and a GeoPackage's journal adds to it.
    larger = [*np.geomspace(size, 8 * size, 7), 2**22]  # the last has room for the cache
    for limit in [size // 3, size - 4000, size - 100, size - 1, *larger]:
        before = path.read_bytes()
        with no_file_over(max(int(limit), 300)):
            status, _, said = run(new, "cut")
        statuses.append(status)
        if status:
            assert (status, path.read_bytes()) == (2, before)
            assert "space" in said
        else:
            assert content(path) == content(whole)
    assert (statuses[3], statuses[-1]) == (2, 0)


def test_a_raster_with_overviews_is_whole_or_refused_wherever_it_is_cut(tmp_path):
    cells = np.random.default_rng(0).integers(0, 256, (600, 512), np.uint8)
    band = {"description": "", "unit": "", "dtype": "uint8", "crs": "EPSG:2154"}

    def made(name):
        output = Output.unrecorded(tmp_path / f"{name}.tif")
        write_cog(output, [(0, 0, cells)], np.array([512, 600]), (1, 1, 0, 1, 0, -1), **band)
        return output.path

    whole, refused = made("whole").read_bytes(), 0
    for limit in [*range(0, len(whole), 20_000), *(len(whole) - n for n in (3000, 5, 1, 0))]:
        try:
            with no_file_over(limit):
                path = made(limit)
        except PointmillError:
            refused += 1
        else:
            assert path.read_bytes() == whole, limit
    assert refused > 15


def test_no_room_for_one_tile_does_not_shrink_a_product(cli, site, tmp_path):
    write(tmp_path / "in/large.laz", site)
    write(tmp_path / "in/small.laz", site[:2000])
    command = "trees", tmp_path / "in", "--out", (out := tmp_path / "a.geojson")
    assert cli(*command)[0] == 0
    before = out.read_bytes()
    with no_file_over(300_000):
        status, _, said = cli(*command, "--ignore-codes", "20")
    assert (status, out.read_bytes()) == (2, before)
    assert "space" in said
