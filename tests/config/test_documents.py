from pathlib import Path

import pytest

from pointmill import PointmillError
from pointmill.config.documents import parse_overrides, to_yaml
from pointmill.config.loading import read_request
from pointmill.config.stacking import experiment_of
from pointmill.config.tree import Tree

EXAMPLES = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


def load(path, *overrides):
    return experiment_of(read_request(path, parse_overrides(list(overrides)), ()))


def saved(folder, **files):
    for name, text in files.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name / "c.yaml"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_loads_and_saves_unchanged(path, tmp_path):
    experiment = load(path, "data.path=1e3x", "training.optimizer.epsilon=1e-9", "data.units=ft")
    assert load(saved(tmp_path, a=to_yaml(Tree.of(experiment)))) == experiment


def test_inheritance_then_overrides(tmp_path):
    path = saved(
        tmp_path,
        a="data: {classes: {sol: 2, forêt: [5, 3]}, train: [x/]}\ntraining: {time: 1m, seed: 4}",
        b="_base_: ../a/c.yaml\ndata: {classes: {toit: 6}}\nnetwork: {widths: [8], blocks: [1]}",
        c="_base_: ../b/c.yaml\ntraining: {steps: 9}\ndata: {train: [{path: z/}]}",
    )
    experiment = load(path, "data.train.0.weight=2", "network.preset=large")
    assert experiment.data.classes == {"sol": [2], "forêt": [5, 3], "toit": [6]}
    assert [(entry.path, entry.weight) for entry in experiment.data.train] == [("z/", 2)]
    training = experiment.training
    assert (training.time, training.steps, training.seed) == (None, 9, 4)
    assert experiment.network.widths == (64, 128, 256, 512)
    assert load(path, "data.classes={a: 1, b: 2}").data.classes == {"a": [1], "b": [2]}


def test_a_misspelt_key_is_traced_to_its_file(tmp_path):
    path = saved(
        tmp_path, a="training: {learnig_rate: 1}", b="_base_: ../a/c.yaml\ntraining: {seed: 1}"
    )
    message = r"a/c.yaml: Unknown key 'training.learnig_rate'. Did you mean training.learning_rate"
    with pytest.raises(PointmillError, match=message):
        load(path)


@pytest.mark.parametrize(
    "text",
    [
        "data:\r\n  classes:\r\n    a: 10, 3\r\ntraining: {learning_rate: 1e-3}\r\n".encode(
            "utf-16"
        ),
        "\ufeff---\ndata: {classes: {a: [010, '3']}}  # codes\ntraining: {learning_rate: '.001'}",
    ],
)
def test_yaml_as_people_save_it(tmp_path, text):
    experiment = load(saved(tmp_path, a=text))
    assert (experiment.data.classes, experiment.training.learning_rate) == ({"a": [10, 3]}, 0.001)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n\tpath: a", "line 2 has a tab"),
        ("a: 1\ndata:\xa0x\nb: 2", "line 2 has a no-break space"),
        ("training: {seed: 1}\ntraining: {steps: 2}", "line 2: training is given twice"),
        ("training: {time: 1:30}", "with its unit"),
        ("training:\n  learning_rate: 0,01", "learning_rate='0,01'"),
        ('data: {path: "C:\\Users"}', "single quotes"),
        ("data: {path: é}".encode("cp1252"), "Save it as UTF-8"),
        ("data: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("_base_: c.yaml", "goes in a circle"),
        ("_base_: gone.yaml", "gone.yaml, is not there"),
        ("", "it is empty"),
    ],
)
def test_faulty_yaml_is_explained(tmp_path, text, message):
    with pytest.raises(PointmillError, match=f"c.yaml: .*{message}"):
        load(saved(tmp_path, a=text))
