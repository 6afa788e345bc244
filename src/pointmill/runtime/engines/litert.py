"""LiteRT, for `.tflite` files."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from pointmill.runtime.device import Device
from pointmill.runtime.engines.object_pool import ObjectPool
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.engines.quiet import STDERR, muted
from pointmill.runtime.forms import Form
from pointmill.runtime.tensors import Tensor, shape_of


class LiteRT:
    """The engine for TFLite models."""

    def __init__(self, form: Form, setup: Setup) -> None:
        make = partial(_Interpreter, form.file.read_bytes(), setup.threads)
        with muted(STDERR):  # the first one announces its delegate
            first = make()
        self.device, self._spares = Device("cpu"), ObjectPool(make, first)
        self.inputs = list(map(_tensor, first.inputs))
        self.outputs = list(map(_tensor, first.outputs))

    def run(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        interpreter = self._spares.take()
        outputs = interpreter.run(arrays)
        self._spares.give_back(interpreter)
        return outputs


class _Interpreter:
    """An interpreter with room for inputs of one size, made anew when that changes."""

    def __init__(self, content: bytes, threads: int) -> None:
        self._own = Interpreter(model_content=content, num_threads=threads)
        self._own.allocate_tensors()
        self.inputs = self._own.get_input_details()
        self.outputs = self._own.get_output_details()
        self._shapes = [tuple(port["shape"].tolist()) for port in self.inputs]

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        own, shapes = self._own, [array.shape for array in arrays]
        if shapes != self._shapes:
            for port, shape in zip(self.inputs, shapes, strict=True):
                own.resize_tensor_input(port["index"], shape)
            own.allocate_tensors()
            self._shapes = shapes
        for port, array in zip(self.inputs, arrays, strict=True):
            own.set_tensor(port["index"], array)
        own.invoke()
        return [own.get_tensor(port["index"]) for port in self.outputs]


def _tensor(port: dict[str, Any]) -> Tensor:
    dtype = np.dtype(port["dtype"])
    name = "object" if dtype.kind in "US" else dtype.name
    return Tensor(port["name"], shape_of(port["shape_signature"]), name)
