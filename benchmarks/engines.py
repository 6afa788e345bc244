"""What `Model.run` adds to each engine, and how good a choice `auto` makes."""

import argparse
import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import bare
from benchmarks.measure import SHARED, print_header, print_row, run_parts
from pointmill.runtime import Model
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.probes import enlarged_probe, random_inputs
from pointmill.runtime.tensors import Arrays
from tests.models import write_relax

_MODELS = SHARED / "data/models"
_CHOICES = {
    "Small convolution": (_MODELS / "onnx/test_Conv2d", "onnxruntime"),
    "Pillar encoder": (_MODELS / "onnx/pointpillars_kitti_pfn.onnx", "onnxruntime"),
    "`aerial`": (Path("aerial"), "onnxruntime"),
    "Text direction": (_MODELS / "paddle/ch_ppocr_mobile_v2.0_cls", "paddle"),
    "Housing": (_MODELS / "tf2_savedmodel/sagemaker_california_housing_model.tar.gz", "tensorflow"),
    "Sine": (_MODELS / "tflite/hello_world_float.tflite", "litert"),
}
_ROUNDS, _SECONDS = 11, 0.1


def microseconds(calls: Sequence[bare.Call]) -> list[float]:
    """The best of the rounds, in which they take turns."""

    def mean(call: bare.Call) -> float:
        time.sleep(_SECONDS)  # the threads of the engine before go on spinning for a while
        call()
        count, started = 0, time.perf_counter()
        while (spent := time.perf_counter() - started) < _SECONDS:
            call()
            count += 1
        return 1e6 * spent / count

    rounds = [list(map(mean, calls)) for _ in range(_ROUNDS)]
    return list(map(min, zip(*rounds, strict=True)))


def sample(artifact: Artifact, model: Model) -> Arrays:
    return enlarged_probe(artifact.bundle) if artifact.bundle else random_inputs(model.inputs)


def overhead(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    cases = [(name, *case) for name, case in _CHOICES.items()]
    cases += [(name, path, "openvino") for name, path, _ in cases[:2]]
    cases += [("Add and square", write_relax(out / "relax.so"), "tvm")]
    cases += [("LightGBM", _MODELS / "lightgbm", "treelite")]
    print_header("Model", "Engine", "Bare, µs", "`Model.run`, µs", "Added")
    for name, path, engine in cases:
        model = Model(path, engine, "cpu", threads=1, trust=True)
        artifact = Artifact.open(path)
        inputs = sample(artifact, model)
        direct = getattr(bare, engine)(artifact.forms[0], inputs)
        floor, ours = microseconds([direct, partial(model.run, inputs)])
        added = f"{ours - floor:+.1f} µs" if floor < 400 else f"{ours / floor - 1:+.1%}"
        print_row(name, engine, f"{floor:,.1f}", f"{ours:,.1f}", added)


def choice(out: Path) -> None:
    os.environ["POINTMILL_CACHE"] = str(out / "cache")
    print_header("Model", "Default, µs", "OpenVINO, µs", "`auto`, µs", "It chose", "In")
    for name, (path, default) in _CHOICES.items():
        models = [Model(path, engine, "cpu") for engine in (default, "openvino")]
        inputs = sample(Artifact.open(path), models[0])
        started = time.perf_counter()
        (auto := Model(path, device="cpu")).run(inputs)
        seconds = time.perf_counter() - started
        times = microseconds([partial(model.run, inputs) for model in (*models, auto)])
        print_row(name, *(f"{t:,.1f}" for t in times), auto.engine, f"{seconds:.1f} s")


def main() -> None:
    run_parts(argparse.ArgumentParser(description=__doc__), [overhead, choice], "runs/engines")


if __name__ == "__main__":
    main()
