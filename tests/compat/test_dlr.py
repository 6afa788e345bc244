import re

import numpy as np
import pytest

from pointmill import PointmillError
from pointmill.compat import DLRModel

A, B = np.ones((2, 3), "f"), np.arange(3, dtype="f")


def test_names_and_types(adder):
    model = DLRModel(str(adder.parent), "cpu", 0, use_default_dlr=True)
    assert (model.get_input_names(), model.get_output_names()) == (["a", "b"], ["sum", "product"])
    assert (model.get_input_name(1), model.get_output_name(1)) == ("b", "product")
    assert model.get_input_dtypes() == model.get_output_dtypes() == ["float32"] * 2
    assert model.get_input_dtype(0) == model.get_output_dtype(0) == "float32"
    assert model.has_metadata()
    assert re.fullmatch(r"\d+\.\d+\.\d+", model.get_version())
    with pytest.raises(ValueError, match="no output 2"):
        model.get_output_name(2)


def test_any_numbers_are_taken_and_the_last_are_kept(adder):
    model, a, b = DLRModel(adder), A.astype(np.uint8), B.tolist()
    assert model.get_input("a") is None
    total, product = model.run({"b": b, "a": a})
    assert (total.tolist(), product.tolist()) == ((A + B).tolist(), (A * B).tolist())
    a[0, 0] = b[0] = 7
    assert model.get_input("b").tolist() == B.tolist()
    assert model.get_input("a", shape=(6,)).tolist() == [1] * 6


def test_a_compiled_folder_is_trusted_and_takes_a_bare_array(zoo):
    model = DLRModel(zoo / "tvm_graph/dense")
    given, expected = np.load(zoo / "tvm_graph/dense_io.npz").values()
    [found] = model.run(given)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert not model.has_metadata()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({}, "missing"), ({"a": A, "x": B}, "no input 'x'"), ({"a": A.T, "b": B}, "must have shape")],
)
def test_bad_inputs_are_logged_and_raised(adder, inputs, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        DLRModel(adder, error_log_file=tmp_path / "errors.log").run(inputs)
    assert message in (tmp_path / "errors.log").read_text()


def test_what_is_not_there(adder):
    with pytest.raises(ValueError, match="no such model"):
        DLRModel("absent")
    with pytest.raises(ValueError, match="Unknown dev_type"):
        DLRModel(adder, "tpu")
    for kind, message in [("gpu", "cuda:9"), ("opencl", "opencl:9")]:
        with pytest.raises(PointmillError, match=message):
            DLRModel(adder, kind, 9)
