"""`import`: other tools' detectors give what those tools gave, by recordings of small ones."""

import json
import pickle
from itertools import chain

import numpy as np
import pytest
import torch
import yaml

import pointmill
from benchmarks.importing import MODELS, RECORDED, outputs_of, shrunk, unmatched
from benchmarks.peers.original_detectors import seeded
from pointmill import PointmillError
from pointmill.boxes import wrap_angle
from pointmill.compat.importing.configs import imported_spec
from pointmill.config.experiment import experiment_of
from pointmill.detection.features import MAPS, network_inputs
from pointmill.detection.inference import BoxInference, coder_of
from pointmill.detection.scans import LAG, scan_of
from pointmill.training.checkpoint import Checkpoint
from pointmill.training.task import get_training
from pointmill.training.weights import load_network


def recorded_state(name):
    saved = np.load(RECORDED / f"{name}.npz")
    state = {key: seeded(key, shape) for key, shape in json.loads(str(saved["shapes"])).items()}
    return state | {key[6:]: saved[key] for key in saved if key.startswith("state:")}


@pytest.fixture
def files(shared, tmp_path):
    def write(name, state=None, edit=lambda config: None):
        state = recorded_state(name) if state is None else state
        edit(config := shrunk(name, shared))
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        if name == "paddle3d":
            (weights := tmp_path / "model.pdparams").write_bytes(pickle.dumps(state, protocol=4))
        else:
            key = "model_state_dict" if name == "open3d" else "model_state"
            tensors = {own: torch.tensor(values) for own, values in state.items()}
            torch.save({key: tensors, "lr": np.float64(0.1)}, weights := tmp_path / "model.pth")
        return path, weights

    return write


@pytest.fixture
def imported(files, tmp_path, monkeypatch):
    """A network, without the time that its export takes."""
    monkeypatch.setattr("pointmill.training.export.write_bundle", lambda *_: None)

    def run(*arguments, **named):
        made = pointmill.import_model(
            *files(*arguments, **named), out=tmp_path / "run", overwrite=True
        )
        return load_network(made.folder / "checkpoints/best.pt")

    return run


def cloud_of(scan, gain=1):
    return pointmill.PointCloud(scan[:, :3], {"intensity": scan[:, 3] * gain})


def maps_of(network, cloud):
    spec = network.spec
    return network.run(network_inputs(scan_of(cloud), spec.whole_grid, spec))[MAPS][0, :, 1::3, ::3]


@pytest.mark.parametrize("name", MODELS)
def test_the_outputs_and_the_boxes_are_those_of_the_tool(imported, name):
    network, saved = imported(name), np.load(RECORDED / f"{name}.npz")
    spec, cloud = network.spec, cloud_of(saved["scan0"])
    np.testing.assert_allclose(maps_of(network, cloud), saved["maps0"], atol=1e-3)
    boxes = BoxInference(spec, network.run)(scan_of(cloud), spec.network.score_threshold)
    classes = [list(spec.classes).index(own) for own in boxes.names]
    assert len(saved["boxes0"]) >= 2
    assert not unmatched(np.column_stack([boxes.values, classes, boxes.scores]), saved["boxes0"])


@pytest.mark.parametrize("name", MODELS)
def test_the_targets_for_fine_tuning_decode_to_their_boxes(files, name):
    spec, _ = imported_spec(files(name)[0])
    coder, grid = coder_of(spec), spec.grid(3.2, -3.2, 9.6, 9.6).coarser(spec.network.output_stride)
    for yaw in np.linspace(-3, 3, 7):
        box = np.array([[7.3, 1.1, -0.7, *spec.usual[-1, 3:6] * 1.1, yaw]])
        box = np.hstack([box, [[2.5, -1]]]) if spec.network.velocity else box
        targets = coder.encode(box, np.array([len(spec.classes) - 1]), grid)
        codes = np.zeros((len(targets.scores) * coder.boxes, coder.width))
        codes[targets.rows] = targets.codes
        flat = np.hstack(
            [np.where(targets.scores == 1, 9, -9), codes.reshape(len(targets.scores), -1)]
        )
        canvas = np.ones((grid.rows * 2, grid.columns * 2))
        values, classes, _ = map(
            np.concatenate, zip(*coder.candidates(flat.T, grid, 0.5, canvas), strict=True)
        )
        assert {*classes} == {len(spec.classes) - 1}
        np.testing.assert_allclose(wrap_angle(values - box), 0, atol=1e-5)


def test_a_nuscenes_model_has_its_sweeps_and_the_velocities_of_its_maps(imported):
    network, scan = imported("centre_pillars"), np.load(RECORDED / "centre_pillars.npz")["scan0"]
    spec, scan = network.spec, scan_of(cloud_of(scan))
    assert (spec.sweeps.count, spec.sweeps.seconds) == (10, 0.45)
    scan[::2, LAG] = 0.05
    boxes = BoxInference(spec, network.run)(scan, spec.network.score_threshold)
    maps = network.run(network_inputs(scan, spec.whole_grid, spec))[MAPS][0]
    codes = np.moveaxis(maps[len(spec.classes) :].reshape(-1, 10, maps[0].size), 1, 2).reshape(
        -1, 10
    )
    for box in boxes[:3]:  # z is the third of a head's channels, and the velocity its last two
        own = codes[np.abs(codes[:, 2:4] - [box.center[2], np.log(box.size[0])]).sum(1).argmin()]
        np.testing.assert_allclose(box.velocity, own[8:], atol=1e-5)
    assert len(boxes)


def test_the_scale_of_a_scans_intensity_does_not_matter(imported):
    network, saved = imported("pillars"), np.load(RECORDED / "pillars.npz")
    for gain in (255, 65535):
        found = maps_of(network, cloud_of(saved["scan0"], gain))
        np.testing.assert_allclose(found, saved["maps0"], atol=1e-3)
    stray = maps_of(network, cloud_of(np.vstack([saved["scan0"], np.float32([900, 0, 0, 3])])))
    np.testing.assert_allclose(stray, saved["maps0"], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("pillars", ["Cyclist", "Pedestrian", "Car"]),
        ("open3d", ["car"]),
        ("centre_pillars", ["truck"]),
    ],
)
def test_fine_tuning_on_its_own_classes_keeps_the_head(imported, name, classes):
    old, scan = imported(name), scan_of(cloud_of(np.load(RECORDED / f"{name}.npz")["scan0"]))
    shapes = dict.fromkeys(classes, (1, 1, 1, 0))
    data = {"data": {"classes": classes, "ignored": [], "shapes": shapes, "range": old.spec.range}}
    experiment = experiment_of(
        {"task": "detection", "network": old.spec.network.model_dump(), **data}
    )
    new = get_training("detection").init_network(experiment, old).eval()
    had, found = (
        own.run(network_inputs(scan, own.spec.whole_grid, own.spec))[MAPS][0] for own in (old, new)
    )
    rows = [[*chain(*old.coding.channels)].index(own) for own in chain(*new.coding.channels)]
    np.testing.assert_allclose(found, had[rows], atol=1e-5)
    assert len(BoxInference(new.spec, new.run)(scan, 0.1))


@pytest.mark.parametrize("order", [(1, 2, 3, 4, 0), (1, 2, 3, 0, 4)])
def test_the_kernels_of_older_spconv_are_read(imported, order):
    state = {
        k: v.transpose(order) if v.ndim == 5 else v for k, v in recorded_state("second").items()
    }
    saved = np.load(RECORDED / "second.npz")
    found = maps_of(imported("second", state), cloud_of(saved["scan0"]))
    np.testing.assert_allclose(found, saved["maps0"], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dense_head.conv_box.bias": None}, "lacks the tensor dense_head.conv_box.bias"),
        ({"dense_head.conv_cls.bias": np.zeros(2)}, r"conv_cls.bias has the shape \[2\].*\[18\]"),
        ({"dense_head.conv_cls.bias": np.full(18, np.nan)}, "conv_cls.bias is not finite"),
        ({"roi_head.fc.weight": np.zeros(2)}, "another architecture.*roi_head.fc.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(imported, tmp_path, change, message):
    state = {
        key: own for key, own in (recorded_state("pillars") | change).items() if own is not None
    }
    with pytest.raises(PointmillError, match=message):
        imported("pillars", state)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c["MODEL"].update(NAME="PVRCNN"), "no network PVRCNN"),
        (lambda c: c["MODEL"]["DENSE_HEAD"].update(NAME="AnchorHeadMulti"), "no head AnchorHeadM"),
        (lambda c: c["MODEL"]["DENSE_HEAD"].update(NUM_DIR_BINS=4), "NUM_DIR_BINS 4"),
        (lambda c: c.update(CLASS_NAMES=["Van", "Pedestrian", "Cyclist"]), "the anchors of Car"),
        (lambda c: c["DATA_CONFIG"].update(DATASET="WaymoDataset"), "WaymoDataset"),
        (lambda c: c["MODEL"].pop("BACKBONE_2D"), "wrong form"),
        (lambda c: c["DATA_CONFIG"].update(_BASE_CONFIG_="cfgs/a.yaml"), "cfgs/a.yaml, is in no"),
        (lambda c: c.clear() or c.update(data={}), "no model's config"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(imported, edit, message):
    with pytest.raises(PointmillError, match=message):
        imported("pillars", edit=edit)


@pytest.mark.parametrize("name", ["pillars", "paddle3d"])
def test_loading_runs_no_code(files, tmp_path, name):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    config, weights = files(name)
    with weights.open("wb") as stream:
        (pickle.dump if name == "paddle3d" else torch.save)({"model_state": Touches()}, stream)
    with pytest.raises(PointmillError, match=r"a Python object, \S*open"):
        pointmill.import_model(config, weights, out=tmp_path / "run")
    assert not (tmp_path / "touched").exists()


def test_a_foreign_checkpoint_is_not_called_damaged(files):
    with pytest.raises(PointmillError, match=r"not a pointmill checkpoint\. If .*pointmill import"):
        Checkpoint.load(files("pillars")[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["centre_pillars", "second"])
def test_the_run_predicts_exports_quantises_and_starts_another(cli, files, shared, tmp_path, name):
    run, saved = tmp_path / "run", np.load(RECORDED / f"{name}.npz")
    assert cli("import", *files(name), "--out", run)[0] == 0
    assert "a run here already" in cli("import", *files(name), "--out", run)[2]
    bundle = pointmill.export(run, tmp_path / "bundle")
    assert not unmatched(
        outputs_of(pointmill.Predictor(bundle), saved["scan0"])[1], saved["boxes0"]
    )
    with pytest.raises(PointmillError, match="no scans to calibrate on"):
        pointmill.quantize(run, out=tmp_path / "int8")
    data = {"data.path": str(shared / "data/kitti"), "dataloader.batchsize": 1}
    data["data.train"] = data["data.val"] = [{"options": {"frames": [10]}}]
    small = pointmill.quantize(
        run, out=tmp_path / "int8", settings=data | {"quantization.batches": 1}
    )
    assert pointmill.Predictor(small.folder).spec.int8.layers
    tuned = pointmill.train(
        data.pop("data.path"), out=tmp_path / "tuned", init=run, steps=1, settings=data
    )
    assert pointmill.Predictor(tuned.folder).spec.network == pointmill.Predictor(run).spec.network
