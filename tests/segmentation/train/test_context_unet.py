import numpy as np
import pytest
import torch

from pointmill.config.experiment import experiment_of
from pointmill.datasets.simulated.scanner import scan
from pointmill.datasets.simulated.site import Scene
from pointmill.datasets.simulated.solids import Solid
from pointmill.datasets.simulated.terrain import Plot, Terrain
from pointmill.runtime.bundle import BUILT_IN
from pointmill.runtime.model import Model
from pointmill.segmentation.context_network import ODDS
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.segmentation.train import context_unet
from pointmill.segmentation.train.context_data import labelled_raster, random_crop
from tests.clouds import with_fields

CLASSES = {"ground": [2], "building": [6], "water": [9], "bridge": [17], "other": [1, 5]}
DATA = {"classes": CLASSES, "density": 25, "voxel_size": 0.625, "context_network": "context-1"}
SPEC = SegmentationSpec.for_experiment(experiment_of({"data": DATA}))


@pytest.fixture(scope="module")
def house():
    return scan(Scene(Terrain(60), [Solid(Plot(30, 30, 20, 20), 6)]), 4, np.random.default_rng(0))


def test_a_code_for_several_classes_leaves_those_targets_open(house):
    codes = house.fields["classification"]
    vague = with_fields(house, classification=np.where(codes == 6, 102, codes).astype(np.uint8))
    members = SPEC.scheme.members(CLASSES | {"building": [6, 102], "other": [102]})
    for cloud, roof in ((house, [0, 0, 0, 1]), (vague, [0, 0, 0, np.nan])):
        targets = labelled_raster(cloud, members, SPEC)[-len(ODDS) :]
        np.testing.assert_array_equal(targets[:, 12, 12], roof)
        np.testing.assert_array_equal(targets[:, 2, 2], [1, 0, 0, 0])


@pytest.mark.slow
def test_it_learns_and_exports_and_empty_space_changes_nothing(house, tmp_path, monkeypatch):
    raster = labelled_raster(house, SPEC.scheme.members(), SPEC)
    monkeypatch.setattr(context_unet, "prepare", lambda *_: ([raster], np.ones(1)))
    settings = {"data": DATA, "training": {"steps": 40}, "dataloader": {"batchsize": 1}}
    with torch.random.fork_rng():
        context_unet.train_context(experiment_of(settings), tmp_path)
    model = Model(tmp_path / "context.onnx", "onnxruntime")
    cells, targets = random_crop(raster, 32, np.random.default_rng(0))
    narrow, wide = (
        model.run(np.pad(cells, [(0, 0), (rim, rim), (rim, rim)])[None])["odds"][
            0, :, rim:-rim, rim:-rim
        ]
        for rim in (16, 64)
    )
    np.testing.assert_allclose(narrow, wide, atol=1e-4)
    assert narrow[-1][targets[-1] == 1].mean() > narrow[-1][targets[-1] == 0].mean() + 1


def test_training_can_go_on_from_a_released_network(house):
    raster, network = (
        labelled_raster(house, SPEC.scheme.members(), SPEC),
        context_unet.ContextUNet(),
    )
    crops = [random_crop(raster, 32, np.random.default_rng(seed))[0] for seed in range(4)]
    inputs, path = {"cells": torch.from_numpy(np.array(crops))}, BUILT_IN / "context-1.onnx"
    context_unet.load_context_graph(network, path, inputs)
    released = Model(path, "onnxruntime").run(crops[0][None])["odds"][0]
    filled = crops[0][0] > 0
    found = network(inputs)[0].detach().numpy()
    np.testing.assert_allclose(found[:, filled], released[:, filled], atol=0.01)
