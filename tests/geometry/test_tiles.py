import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pointmill.geometry.tiles import TileStore


def filled_store(xyz, chunks, margin):
    store, ids = TileStore(10.0, margin, 1), np.arange(len(xyz), dtype=np.uint16)[:, None]
    for part in np.array_split(np.arange(len(xyz)), chunks):
        store.cores.add(store.sort_cores(xyz[part], ids[part]))
        store.margins.add(store.sort_margins(xyz[part], ids[part]))
    return store


@given(st.integers(1, 400), st.integers(1, 6), st.sampled_from([0.0, 2.0, 10.0]))
def test_tiles_and_margins_match_brute_force(count, chunks, margin):
    xyz = np.random.default_rng(count).uniform(-25, 25, (count, 3))
    xyz[0, 0] = 1e11
    store, seen = filled_store(xyz, chunks, margin), []
    for tile in store.cores.runs:
        offset = xyz[:, :2] - np.multiply(tile, 10)
        core = ((offset >= 0) & (offset < 10)).all(axis=1)
        around = ((offset >= -margin) & (offset < 10 + margin)).all(axis=1) & ~core
        for shelf, wanted in ((store.cores, core), (store.margins, around)):
            points, ids = shelf.read(tile, 0, 1)
            np.testing.assert_array_equal(ids.ravel(), np.flatnonzero(wanted))
            np.testing.assert_array_equal(points, xyz[wanted])
        seen += list(np.flatnonzero(core))
    assert sorted(seen) == list(range(count))


def test_parts_interleave_across_chunks():
    xyz = np.random.default_rng(0).uniform(0, 10, (101, 3))
    cores = filled_store(xyz, 7, 0.0).cores
    for part in range(4):
        np.testing.assert_array_equal(cores.read((0, 0), part, 4)[0], xyz[part::4])
