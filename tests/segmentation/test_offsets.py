"""An offset head parts objects that touch."""

import numpy as np
import pytest

import pointmill
from pointmill import PointCloud, PointmillError
from pointmill.formats import write


def row_of_balls(seed):
    """Pairs of touching domes on a floor."""
    rng, parts = np.random.default_rng(seed), []
    for n, middle in enumerate(np.indices((3, 3)).reshape(2, -1).T * 2.5 + 1):
        turn = rng.uniform(0, np.pi)
        for side in (0, 1):
            ways = rng.normal(size=(700, 3))
            ways[:, 2] = np.abs(ways[:, 2])
            centre = [*middle + (side - 0.5) * 0.8 * np.array([np.cos(turn), np.sin(turn)]), 0.05]
            xyz = centre + 0.4 * ways / np.linalg.norm(ways, axis=1, keepdims=True)
            parts.append(np.column_stack([xyz, np.full((700, 2), [2, 2 * n + side + 1])]))
    parts.append(np.column_stack([rng.uniform(0, 7, (9000, 2)), np.full((9000, 3), [0, 1, 0])]))
    rows = np.vstack(parts)
    fields = {
        "classification": rows[:, 3].astype(np.uint8),
        "instance": rows[:, 4].astype(np.uint32),
    }
    return PointCloud(rows[:, :3], fields)


def train(folder, steps, keep=("classification", "instance")):
    for seed, name in enumerate(("train/a", "train/b", "val/c")):
        cloud = row_of_balls(seed)
        write(
            folder / f"data/{name}.ply", PointCloud(cloud.xyz, {k: cloud.fields[k] for k in keep})
        )
    network = {"widths": [24, 32], "blocks": [1, 1], "outputs": "offsets"}
    settings = {"data.sensor": "indoor", "data.voxel_size": 0.08, "data.fields.color": "unused"}
    own = {"classes": {"floor": [1], "ball": [2]}, "network": network, "settings": settings}
    return pointmill.train(folder / "data", out=folder / "run", steps=steps, **own)


@pytest.mark.slow
def test_instances_of_touching_objects_are_parted(tmp_path):
    run, cloud = train(tmp_path, 200), row_of_balls(9)
    write(tmp_path / "a.ply", PointCloud(cloud.xyz, {}))
    pointmill.Predictor(run.folder, instances="ball").predict_files(
        tmp_path / "a.ply", tmp_path / "b.ply"
    )
    found, true = pointmill.read(tmp_path / "b.ply").fields["instance_id"], cloud.fields["instance"]
    usual = np.array([np.bincount(found[true == n]).argmax() for n in range(1, 19)])
    assert len({*usual} - {0}) >= 17  # with no offsets, each of the nine pairs is one
    assert (found == np.append(0, usual)[true])[true > 0].mean() > 0.85


def test_files_without_objects_are_refused(tmp_path, without_export):
    with pytest.raises(PointmillError, match="needs the objects' numbers"):
        train(tmp_path, 1, keep=["classification"])
