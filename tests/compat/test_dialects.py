import json

import pytest

from pointmill import PointmillError
from pointmill.compat.dialects import read_request
from pointmill.config.experiment import experiment_of

DATASETS = ["Folder", "SemanticKITTI"]


@pytest.fixture(scope="module")
def published(shared):
    return {path.stem: path for path in shared.glob("data/configs/**/*.yml")}


def test_every_published_file_is_described(published, cli):
    answers = {name: cli("inspect", path, "--json") for name, path in published.items()}
    assert {status for status, *_ in answers.values()} == {0}
    assert json.loads(answers["randlanet_semantickitti"][1])["trainable"]
    assert "KPFCNN" in cli("inspect", published["kpconv_semantickitti"])[1]


def test_randlanet_keeps_its_published_settings(published, caplog):
    overrides = {"dataset.dataset_path": "scans", "training.seed": 3}
    request = read_request(published["randlanet_semantickitti"], overrides, DATASETS)
    ours = experiment_of(request)
    assert (ours.data.path, ours.data.voxel_size, ours.training.seed) == ("scans", 0.06, 3)
    assert (ours.network.widths, ours.network.subsampling) == ((16, 64, 128, 256), (4, 4, 4, 4))
    assert (ours.dataloader.batchsize, ours.training.epochs) == (4, 100)
    assert (ours.training.optimizer.type, ours.training.schedule.gamma) == ("Adam", 0.9886)
    assert not ours.training.augmentation.rotate
    unused = next(line for line in caplog.messages if "no effect" in line)
    assert all(
        key in unused for key in ("dataset.cache_dir", "dataset.sampler", "model.in_channels")
    )
    assert "grid_size" not in unused


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("kpconv_semantickitti", r"no network KPFCNN \(it has DeLA, RandLANet\)"),
        ("randlanet_s3dis", r"no dataset S3DIS \(it has Folder"),
        (
            "squeezesegv3_rangenet21_semantickitti",
            "SqueezeSegV3.*no transform LoadSemanticKITTIRange",
        ),
    ],
)
def test_what_we_lack_is_named(published, name, message):
    with pytest.raises(PointmillError, match=f"{name}.yml: .*{message}"):
        read_request(published[name], {}, DATASETS)


def test_a_paddle3d_config_with_our_network(published, tmp_path):
    (path := tmp_path / "c.yml").write_text(f"""
        _base_: {published["squeezesegv3_rangenet21_semantickitti"]}
        model: {{_inherited_: false, type: DeLA, pretrained: runs/first}}
        train_dataset: {{transforms: [{{type: GlobalScale}}, {{type: RandomVerticalFlip}}]}}
        val_dataset: {{transforms: []}}
    """)
    ours = experiment_of(read_request(path, {"batch_size": 3}, DATASETS))
    training = ours.training
    assert (training.init, training.steps, ours.dataloader.batchsize) == ("runs/first", 179250, 3)
    assert (training.optimizer.type, training.optimizer.weight_decay) == ("Momentum", 0.0008)
    assert training.schedule.learning_rate.type == "ExponentialDecay"
    assert (training.augmentation.scale, training.augmentation.rotate) == (0.05, False)
    assert (ours.data.val[0].name, ours.data.val[0].options) == (
        "SemanticKITTI",
        {"sequences": [8]},
    )
