import json
import shutil

import numpy as np
import pytest
import torch
import yaml

import pointmill
from pointmill import PointmillError, Predictor
from pointmill.datasets.simulated import simulate
from pointmill.formats import write
from pointmill.training.checkpoint import Checkpoint
from tests.clouds import CLASSES, TINY, codes_in, labels, moved, random_las, with_fields


def test_the_model_learns_the_simulated_survey(run, survey):
    assert run.metrics["miou"] > 90
    assert pointmill.evaluate(run.folder, survey / "test").miou > 90


def test_a_run_saves_what_it_derived(run):
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert config["format_version"] == 1
    assert config["data"]["classes"]["vegetation"] == [5, 3, 4]
    assert config["data"]["voxel_size"] == 0.78125
    split = json.loads((run.folder / "split.json").read_text())
    assert (len(split["train"]), len(split["val"])) == (5, 1)
    assert list((run.folder / "logs").glob("events.out.tfevents.*"))


@pytest.fixture(scope="module")
def odd_model(tmp_path_factory):
    """From one flat file with codes 2, 6, 9 and 65, no --class, and colour required."""
    folder, cloud = tmp_path_factory.mktemp("odd"), simulate(90, 5)
    table = np.arange(256, dtype=np.uint8)
    table[[1, 5]] = 9, 65
    codes = table[cloud.fields["classification"]]
    red = np.where(codes == 9, 60_000, 20_000)
    cloud = with_fields(cloud, classification=codes, red=red, green=0 * red + 20_000, blue=red)
    write(folder / "data/a.laz", cloud)
    settings = {**TINY, "data.fields.color": "required"}
    return pointmill.train(folder / "data", out=folder / "run", steps=150, settings=settings), cloud


def test_output_uses_the_codes_that_the_data_had(odd_model, tmp_path):
    run, cloud = odd_model
    predictor = Predictor(run.folder)
    assert predictor.classes == {"ground": [2], "building": [6], "water": [9], "class_65": [65]}
    written = codes_in(next(predictor(cloud)).save(tmp_path / "a.laz"))
    assert set(written) - {7, 18} == {2, 6, 9, 65}
    assert (written == cloud.fields["classification"]).mean() > 0.9


def test_a_model_that_needs_colour_refuses_a_file_without(odd_model, town_file):
    predictor = Predictor(odd_model[0].folder)
    with pytest.raises(PointmillError, match=r"town\.laz: the model needs color.*Add it"):
        predictor(town_file)
    black = np.zeros(len(odd_model[1]))
    with pytest.raises(PointmillError, match="all zero"):
        labels(predictor, with_fields(odd_model[1], red=black, green=black, blue=black))


def test_a_code_too_high_for_the_file_is_refused_before_any_work(odd_model, tmp_path, monkeypatch):
    random_las(tmp_path / "old.las", 3)
    monkeypatch.setattr("pointmill.segmentation.classifier.Classifier.classify", None)
    report = Predictor(odd_model[0].folder).predict_files(tmp_path / "old.las", tmp_path / "out")
    assert "writes 65. Convert the file to LAS 1.4" in report.failed[0].error
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
def test_ignoring_a_middle_class_shifts_no_names(survey, tmp_path):
    classes = {"ground": 2, "building": 6}
    pointmill.train(survey, out=tmp_path, classes=classes, steps=60, settings=TINY)
    iou = Checkpoint.load(tmp_path / "checkpoints/best.pt").metrics["iou"]
    assert list(iou) == ["ground", "building"]
    assert iou["ground"] > 90
    assert iou["building"] > 70


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
def test_a_run_in_steps_repeats_exactly(small_survey, tmp_path):
    def weights(seed, data=small_survey):
        pointmill.train(data, out=tmp_path, steps=4, seed=seed, device="cpu", overwrite=True)
        saved = Checkpoint.load(tmp_path / "checkpoints/last.pt").weights
        return torch.cat([tensor.ravel() for tensor in saved.values()])

    first = weights(1)
    assert torch.equal(weights(1), first)
    assert torch.equal(weights(None, tmp_path / "config.yaml"), first)
    assert not torch.equal(weights(2), first)


@pytest.mark.slow
def test_a_failed_run_spares_the_model_that_it_would_replace(run, survey, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    settings = {**TINY, "training.learning_rate": 1e30}
    with pytest.raises(PointmillError, match=r"became (nan|NaN)"):
        pointmill.train(survey, out=folder, steps=9, settings=settings, overwrite=True)
    assert Predictor(folder).classes == Predictor(run.folder).classes


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize(("size", "density"), [(400, 0.2), (60, 80)])
def test_the_defaults_suit_sparse_and_dense_surveys(size, density, tmp_path):
    for seed, name in enumerate(["train/a.laz", "train/b.laz", "val/c.laz"]):
        write(tmp_path / name, moved(simulate(size, density, seed), 1000 * seed, 0))
    pointmill.train(tmp_path, out=tmp_path / "run", classes=CLASSES, steps=70)
    assert Checkpoint.load(tmp_path / "run/checkpoints/best.pt").metrics["miou"] > 85


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
def test_real_tiles_thinned_to_a_fraction_of_a_point_per_square_metre(shared, tmp_path):
    rng = np.random.default_rng(0)
    for path in sorted((shared / "data/aerial/train").glob("0[678]*.laz")):
        cloud, split = pointmill.read(path), "val" if "montpellier" in path.name else "train"
        write(tmp_path / "data" / split / path.name, cloud[rng.random(len(cloud)) < 0.01])
    pointmill.train(tmp_path / "data", out=tmp_path / "run", classes=CLASSES, steps=80)
    checkpoint = Checkpoint.load(tmp_path / "run/checkpoints/best.pt")
    assert checkpoint.spec["voxel_size"] >= 2
    assert checkpoint.metrics["iou"]["ground"] > 80


@pytest.mark.usefixtures("without_export")
def test_a_short_budget_starts_before_the_folder_is_read(survey, tmp_path, caplog):
    pointmill.train(survey, out=tmp_path, classes=CLASSES, time=0.001, settings=TINY)
    assert "in 1 of 5 files" in caplog.text
    assert "Starting with 1 of 5 training files" in caplog.text
    assert Checkpoint.load(tmp_path / "checkpoints/best.pt").step == 1


@pytest.mark.usefixtures("without_export")
def test_fine_tuning_starts_from_the_weights_of_classes_it_knows(
    run, model, survey, tmp_path, caplog
):
    classes = {"roof": 6, "other": 1, "Ground": 2}
    settings = {"training.learning_rate": 1e-9}
    pointmill.train(survey, out=tmp_path, init=model, classes=classes, steps=1, settings=settings)
    old, new = (Checkpoint.load(f / "checkpoints/best.pt") for f in (run.folder, tmp_path))
    rows = [checkpoint.weights["head.classes.weight"] for checkpoint in (old, new)]
    torch.testing.assert_close(rows[1][[0, 2]], rows[0][[2, 0]])
    assert new.metrics["iou"]["Ground"] > 90
    assert "starts from: other" in caplog.text
    with pytest.raises(PointmillError, match=r"is a DeLA of widths.*leave out --init"):
        pointmill.train(survey, out=tmp_path / "b", init=run.folder, settings=TINY)


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
def test_a_dataset_with_coarser_codes_teaches_what_it_knows(survey, tmp_path, caplog):
    """There 40 is a building and 41 is ground or vegetation. The other dataset has no buildings."""
    for path in survey.glob("train/[01].laz"):
        cloud = pointmill.read(path)
        codes = cloud.fields["classification"]
        write(tmp_path / "fine" / path.name, cloud[codes != 6])
        write(tmp_path / "coarse" / path.name, with_fields(cloud, classification=41 - (codes == 6)))
    coarse = {"building": [40], "ground": [41], "vegetation": [41]}
    data = {"train": [tmp_path / "fine", {"path": tmp_path / "coarse", "classes": coarse}]}
    config = {"data": {**data, "val": [survey], "warmup": [tmp_path / "fine"]}}
    pointmill.train(config, out=tmp_path / "run", classes=CLASSES, steps=150, settings=TINY)
    checkpoint = Checkpoint.load(tmp_path / "run/checkpoints/last.pt")
    assert min(checkpoint.metrics["iou"].values()) > 70
    assert checkpoint.training["progress"]["taken"] == {"warmup": 15, "train": 135}
    assert caplog.text.count("Samples for train") == 1


@pytest.mark.usefixtures("without_export")
def test_mixed_precision_learns_too(survey, tmp_path):
    settings = {**TINY, "training.precision": "bfloat16", "training.consistency": 0}
    pointmill.train(survey, out=tmp_path, classes=CLASSES, steps=40, settings=settings)
    assert Checkpoint.load(tmp_path / "checkpoints/best.pt").metrics["iou"]["ground"] > 85
