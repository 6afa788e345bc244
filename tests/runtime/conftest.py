import pytest

from tests import models

_REFERENCE = {
    "onnxruntime": "onnx/test_Conv2d",
    "openvino": "onnx/test_Conv2d",
    "paddle": "paddle/ch_ppocr_mobile_v2.0_cls",
    "tensorflow": "tf2_savedmodel/sagemaker_california_housing_model.tar.gz",
    "litert": "tflite/hello_world_float.tflite",
    "tvm:graph": "tvm_graph/cnn",
    "treelite": "lightgbm/lg_dart_breast_cancer.model",
}


@pytest.fixture(scope="session")
def relax_library(tmp_path_factory):
    return models.write_relax(tmp_path_factory.mktemp("relax") / "model.so")


@pytest.fixture(scope="session")
def tree_library(zoo, tmp_path_factory):
    path = tmp_path_factory.mktemp("trees") / "model.so"
    return models.write_tree_library(path, zoo / _REFERENCE["treelite"])


@pytest.fixture(params=[*_REFERENCE, "paddle:json", "tvm:relax", "treelite:compiled"])
def each_engine(request):
    """A model, and the name of an engine for it."""
    made = {"paddle:json": "colours", "tvm:relax": "relax_library"}
    if request.param in _REFERENCE:
        path = request.getfixturevalue("zoo") / _REFERENCE[request.param]
    else:
        path = request.getfixturevalue(made.get(request.param, "tree_library"))
    return path, request.param.partition(":")[0]
