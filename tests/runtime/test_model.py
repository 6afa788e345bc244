"""What holds for a `Model` on every engine."""

import ctypes
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from pointmill import PointmillError
from pointmill.runtime import Model
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.probes import random_inputs
from tests.models import write_onnx

A, B = np.ones((2, 3), "f"), np.arange(3, dtype="f")


@pytest.fixture
def opened(each_engine):
    return Model(*each_engine, device="cpu", threads=1, trust=True)


def test_eight_threads_get_the_answers_of_one(opened):
    base = random_inputs(opened.inputs)
    calls = [{name: array * n for name, array in base.items()} for n in range(-8, 16)]
    alone = [{name: a.copy() for name, a in opened.run(call).items()} for call in calls]
    assert any((a != b).any() for a, b in zip(alone[0].values(), alone[-1].values(), strict=True))
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(opened.run, calls * 5))
    np.testing.assert_equal(together, alone * 5)


def allocated():
    """By glibc's count. The resident size also grows as an old process reuses its free heap."""

    class Counts(ctypes.Structure):
        _fields_ = [(f"count{number}", ctypes.c_size_t) for number in range(10)]

    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Counts
    return (counts := mallinfo()).count4 + counts.count7  # mapped, and in use


def test_memory_is_flat_over_many_calls(opened, each_engine):
    inputs, process = random_inputs(opened.inputs), psutil.Process()

    def memory_after(calls):
        for _ in range(calls):
            opened.run(inputs)
        return np.array([allocated(), process.memory_info().rss])

    calls = 120 if "ppocr" in each_engine[0].name else 4000
    before = memory_after(calls // 10)
    heap, resident = memory_after(calls) - before
    assert heap < 2**17
    assert resident < 2**24


def test_outputs_are_as_described(opened):
    outputs = opened.run(random_inputs(opened.inputs))
    assert list(outputs) == [tensor.name for tensor in opened.outputs]
    for tensor, array in zip(opened.outputs, outputs.values(), strict=True):
        assert array.dtype == tensor.dtype
        assert all(n in (None, found) for n, found in zip(tensor.shape, array.shape, strict=True))


def test_an_empty_batch_gives_an_empty_answer_or_our_error(opened):
    first, *_ = opened.inputs
    inputs = random_inputs(opened.inputs)
    inputs[first.name] = inputs[first.name][:0]
    try:
        outputs = opened.run(inputs)
    except PointmillError:
        return
    assert [len(array) for array in outputs.values()] == [0] * len(outputs)


def test_a_model_that_is_cut_short_is_our_error(each_engine, tmp_path):
    artifact = Artifact.open(each_engine[0])
    for number, file in enumerate(artifact.forms[0].files):
        folder = shutil.copytree(
            artifact.folder, tmp_path / str(number), copy_function=shutil.copyfile
        )
        content = file.read_bytes()
        for kept in [len(content) // 2] + [len(content) - 4] * ("params" in file.suffix):
            (folder / file.name).write_bytes(content[:kept])
            with pytest.raises(PointmillError, match=str(folder)):
                Model(folder, each_engine[1], trust=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'a' is missing"),
        ({"a": A}, "'b' is missing"),
        ({"a": A, "b": B, "c": B}, "no input 'c'"),
        (A, "Give a dict"),
        ({"a": A.T, "b": B}, r"must have shape \(\?, 3\), not \(3, 2\)"),
        ({"a": A[0], "b": B}, "must have shape"),
        ({"a": A.astype(float), "b": B}, "must be float32, not float64"),
        ({"a": "words", "b": B}, "must be float32"),
        ({"a": [[1, 2, 3], [4]], "b": B}, "not an array"),
        ({"a": None, "b": B}, "must be float32"),
    ],
)
def test_inputs_are_checked_before_the_engine_sees_them(adder, inputs, message):
    with pytest.raises(PointmillError, match=message):
        Model(adder, "onnxruntime").run(inputs)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_views_and_read_only_arrays_are_taken(adder, engine):
    a = np.arange(12, dtype="f").reshape(3, 4).T[::-1]
    b = np.frombuffer(B.tobytes(), "f")
    assert_array_equal(Model(adder, engine).run({"b": b, "a": a})["sum"], a + b)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_a_failure_inside_the_engine_is_our_error_and_the_model_goes_on(engine, tmp_path):
    ports = {"x": ["n"]}, {"y": [2, 2]}
    path = write_onnx(tmp_path / "m.onnx", [("Reshape", "x to", "y")], *ports, to=[2, 2])
    model = Model(path, engine)
    with pytest.raises(PointmillError, match=rf"m.onnx: {engine} failed on inputs of shape \(3,\)"):
        model.run(B)
    assert model.run([1, 2, 3, 4])["y"].tolist() == [[1, 2], [3, 4]]


def test_a_device_that_is_not_there_is_an_error(each_engine):
    with pytest.raises(PointmillError, match="cuda:99"):
        Model(*each_engine, device="cuda:99", trust=True)


def test_an_engine_that_is_not_installed_gives_the_command(zoo, monkeypatch):
    monkeypatch.setattr("pointmill.runtime.engines.table.find_spec", lambda _: None)
    with pytest.raises(PointmillError, match=r"(?s)pointmill\[litert\].*pointmill\[openvino\]"):
        Model(zoo / "tflite/half_plus_two")
