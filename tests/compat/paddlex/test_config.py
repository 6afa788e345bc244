"""PaddleX's arguments, and tasks from other packages."""

import shutil
import subprocess
import sys

import pytest

from pointmill import PointmillError, Predictor
from pointmill.predict import PREDICTOR_REGISTRY
from tests.models import classifier_config, write_colour_onnx, write_config


def hpi(**config):
    return {"config": config}


def test_the_form_follows_use_onnx_model(colours, tmp_path):
    paddle, onnx = Predictor(colours), Predictor(colours, use_onnx_model=True)
    assert (paddle.engine, paddle.params_path) == ("paddle", colours / "inference.pdiparams")
    assert (onnx.model_path, onnx.params_path) == (colours / "inference.onnx", None)
    with pytest.raises(PointmillError, match=r"needs inference.pdmodel"):
        Predictor(write_colour_onnx(tmp_path), use_onnx_model=False)
    with pytest.raises(PointmillError, match="onnxruntime does not take Paddle JSON"):
        Predictor(colours, use_onnx_model=False, engine="onnx_runtime")


def test_without_paddle_the_onnx_form_is_used(colours, monkeypatch):
    found = lambda name: None if name == "paddle" else name  # noqa: E731
    monkeypatch.setattr("pointmill.runtime.engines.table.find_spec", found)
    assert Predictor(colours).model_path.suffix == ".onnx"


def test_hpi_params_merge_deeply_over_the_file(colours):
    threads = {"openvino": {"cpu_num_threads": 3}, "onnx_runtime": {"cpu_num_threads": 5}}
    config = classifier_config() | {
        "Hpi": {"selected_backends": {"cpu": "openvino"}, "backend_configs": threads}
    }

    def opened(**arguments):
        predictor = Predictor(colours, config, **arguments)
        return predictor.engine, predictor.model.session.threads

    more = {"paddle_infer": {"enable_new_ir": True}}
    assert opened() == opened(hpi_params=hpi(backend_configs=more)) == ("openvino", 3)
    assert opened(hpi_params=hpi(selected_backends={"cpu": "onnx_runtime"})) == ("onnxruntime", 5)
    assert opened(engine="paddle", threads=1) == ("paddle", 1)
    config["Hpi"]["backend_config"] = config["Hpi"].pop("backend_configs")
    assert opened(hpi_params=hpi(backend_configs=more)) == ("openvino", 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hpi_params": hpi(selected_backends={"cpu": "tensorrt"})}, "tensorrt cannot run on cpu"),
        ({"hpi_params": hpi(selected_backends={"cpu": "abacus"})}, "Unknown engine"),
        ({"hpi_params": hpi(selected_backends="openvino")}, "must be a mapping"),
        ({"hpi_params": hpi(selected_backends={"cpu": "openvino"}), "engine": "paddle"}, "one"),
        ({"hpi_params": hpi(backend_configs={"openvino": {"cpu_num_threads": 0}})}, "threads"),
        ({"device": "gpu:99"}, "cuda:99"),
        ({"batch_size": 0}, "batch_size"),
        ({"tile_size": 50}, "tile_size does not apply"),
    ],
)
def test_an_explicit_choice_is_never_ignored(colours, arguments, message):
    with pytest.raises(PointmillError, match=message):
        Predictor(colours, **arguments)


def test_settings_without_effect_and_further_devices_are_named(colours, caplog):
    Predictor(colours, None, "cpu,1", hpi_params={"serial_number": "x", **hpi(warm_up=3)})
    assert "no effect: serial_number, config.warm_up" in caplog.text
    assert "only cpu is used" in caplog.text


def test_a_bundle_is_opened_without_compat():
    program = "import sys, pointmill; pointmill.Predictor('aerial'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "pointmill.segmentation.predictor" in loaded
    assert "pointmill.compat" not in loaded


def test_a_bundle_takes_paddlexs_arguments_too():
    settings = {"openvino": {"cpu_num_threads": 3}}
    params = hpi(selected_backends={"cpu": "openvino"}, backend_configs=settings)
    predictor = Predictor("aerial", hpi_params=params)
    assert (predictor.engine, predictor._classifier.threads) == ("openvino", 3)
    with pytest.raises(PointmillError, match=r"needs inference.pdmodel"):
        Predictor("aerial", use_onnx_model=False)


def test_the_device_cannot_be_changed(colours, predictor, town):
    classifier = Predictor(colours, device="cpu")
    classifier.set_predictor(device="CPU")
    for change in (classifier.set_predictor, lambda device: predictor(town, device=device)):
        with pytest.raises(PointmillError, match=r"runs on cpu. Make another for cuda:0"):
            change(device="gpu")


def test_a_model_without_a_task_points_to_the_runtime(adder, tmp_path):
    with pytest.raises(PointmillError, match=r"no inference.yml .*pointmill.runtime.Model"):
        Predictor(adder)
    shutil.copy(adder, write_config(tmp_path, {"Global": {"model_name": "PicoDet-S"}}))
    with pytest.raises(PointmillError, match="PicoDet-S is not for a task"):
        Predictor(tmp_path)


def test_another_package_adds_a_task(adder, tmp_path, monkeypatch):
    (tmp_path / "sums.py").write_text("""
import pointmill

class Sums(pointmill.Predictor):
    def results(self, inputs, batch_size, plus=0):
        return (self.model.run({"a": [row], "b": [plus] * 3})["sum"].sum() for row in inputs)
""")
    (info := tmp_path / "sums-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sums\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[pointmill.predictors]\nsums = sums:Sums\n")
    assert "sums" not in PREDICTOR_REGISTRY
    monkeypatch.syspath_prepend(tmp_path)
    predictor = Predictor(adder, {"Global": {"task": "sums"}})
    assert list(predictor([[1, 2, 3]], plus=1)) == [9]


def test_a_clouds_result_prints_and_saves_like_the_others(
    predictor, town_file, town_labels, tmp_path
):
    result = next(predictor(town_file, batch_size=4))
    assert result.to_dict()["points"] == len(town_labels)
    assert len(result.save_to_csv(tmp_path).read_text().splitlines()) == 1 + len(town_labels)
    saved = {save(tmp_path).name for save in (result.save_to_json, result.save_to_img)}
    assert saved == {"town_res.json", "town_res.png"}
