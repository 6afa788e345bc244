import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pointmill.geometry.neighbours import nearest_voxels
from pointmill.geometry.voxels import coarsen, local_shape, voxelize


@st.composite
def clouds(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    spread = [draw(st.sampled_from([0.01, 1, 4])) for _ in "xy"]
    spread.append(draw(st.sampled_from([0.01, 1, 4, 30])))  # taller than a column's word of bits
    return (rng.normal(size=(draw(st.integers(1, 500)), 3)) * spread).astype(np.float32)


@given(clouds(), st.sampled_from([0.25, 0.625, 2.0]))
def test_voxels_match_sorting_the_cells(xyz, size):
    voxels = voxelize(xyz, size)
    cells, owner = np.unique(np.floor(xyz.astype(float) / size), axis=0, return_inverse=True)
    np.testing.assert_array_equal(voxels.cells, cells)
    np.testing.assert_array_equal(voxels.owner, owner)
    means = [xyz[owner == voxel].mean(axis=0) for voxel in range(len(cells))]
    np.testing.assert_allclose(voxels.centroids, means, atol=1e-4)


@given(clouds())
def test_coarsening_equals_voxelizing_at_twice_the_size(xyz):
    fine = voxelize(xyz, 0.5)
    (coarse, children), direct = coarsen(fine), voxelize(xyz, 1.0)
    np.testing.assert_array_equal(coarse.cells, direct.cells)
    np.testing.assert_allclose(coarse.moments, direct.moments, atol=1e-9)
    for voxel, row in enumerate(children):
        assert set(row) == set(np.flatnonzero(coarse.owner == voxel))


def test_a_point_far_overhead_costs_one_voxel():
    assert len(voxelize(np.float32([[0, 0, 0], [0, 0, 1e7]]), 0.25)) == 2


@given(clouds(), st.sampled_from([2, 9, 24]))
def test_neighbours_match_brute_force(xyz, k):
    voxels = voxelize(xyz, 0.5)
    table = nearest_voxels(voxels.cells, voxels.centroids, k)
    np.testing.assert_array_equal(table[:, 0], np.arange(len(voxels)))
    for voxel, row in enumerate(table):
        steps = np.abs(voxels.cells - voxels.cells[voxel]).max(axis=1)
        reachable = steps <= (1 if 2 * (steps <= 1).sum() > k else 2)
        distances = np.linalg.norm(voxels.centroids - voxels.centroids[voxel], axis=1)
        assert reachable[row].all()
        np.testing.assert_allclose(
            np.sort(distances[np.unique(row)]), np.sort(distances[reachable])[:k], rtol=1e-4
        )


def test_shape_matches_the_eigenvalues_of_each_neighbourhood():
    xy = np.random.default_rng(0).uniform(-3, 3, (3000, 3))
    xyz = np.float32([xy[:, 0], xy[:, 1], 0.7 * xy[:, 0] + 0.03 * xy[:, 2]]).T.copy()
    voxels = voxelize(xyz, 1.0)
    table = nearest_voxels(voxels.cells, voxels.centroids, 9)
    for row, shape in zip(table, local_shape(voxels.moments, table, 1.0), strict=True):
        values, vectors = np.linalg.eigh(np.cov(xyz[np.isin(voxels.owner, row)].T, bias=True))
        thickness = np.sqrt(values[0])
        expected = [thickness / (thickness + 0.1), vectors[2, 0] ** 2]
        np.testing.assert_allclose(shape[:2], expected, atol=0.02)
