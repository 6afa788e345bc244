"""Predicting with onnxruntime's CUDA build, checked against the CPU. `make test-gpu` runs these."""

import json
import subprocess
import sys

import numpy as np
import pytest

import pointmill
from pointmill.errors import ModelError
from pointmill.runtime.model import Model
from tests.gpu.agreement import share_alike

pytestmark = pytest.mark.gpu


def predict(source, out, *options):
    """The report, which fails to parse if an engine prints to stdout."""
    words = sys.executable, "-m", "pointmill", "predict", "aerial", source, "--out", out, *options
    done = subprocess.run([*map(str, words), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("options", [(), ("--device", "cuda", "--scheduler", "local")])
def test_the_built_in_model_gives_the_classes_of_the_cpu(options, survey, tmp_path):
    assert predict(survey / "train", tmp_path / "cuda", *options)["device"] == "cuda:0"
    assert predict(survey / "train", tmp_path / "cpu", "--device", "cpu")["device"] == "cpu"
    for tile in (survey / "train").glob("*.laz"):
        clouds = [pointmill.read(tmp_path / device / tile.name) for device in ("cuda", "cpu")]
        assert np.mean(np.equal(*(cloud.fields["classification"] for cloud in clouds))) > 0.999


def test_tensorrt_gives_the_classes_of_the_cpu(town):
    pytest.importorskip("tensorrt")
    assert share_alike("aerial", town, "cuda:0", "tensorrt") > 0.999


def test_a_gpu_that_is_not_there_is_an_error(adder):
    with pytest.raises(ModelError, match="cuda:99"):
        Model(adder, "onnxruntime", "cuda:99")
