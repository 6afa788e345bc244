"""OpenVINO, on the CPU or on an Intel GPU."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import openvino
from openvino.frontend import FrontEndManager

from pointmill.runtime.device import Device
from pointmill.runtime.engines.object_pool import ObjectPool
from pointmill.runtime.engines.protocol import RefusalError, Setup
from pointmill.runtime.forms import Form, Format
from pointmill.runtime.tensors import Shape, Tensor

_SIZES_KEPT = 8


class OpenVINO:
    """The OpenVINO engine, which converts the formats of other tools as it reads them."""

    def __init__(self, form: Form, setup: Setup) -> None:
        core = _core()
        graph = form.file.parent if form.format is Format.SAVED_MODEL else form.file
        weights = [form.params] if form.format is Format.OPENVINO else []
        model = core.read_model(graph, *weights)
        if not model.inputs:
            raise RefusalError("openvino finds no inputs in it.")
        self.inputs = [_tensor(port) for port in model.inputs]
        self.outputs = [_tensor(port) for port in model.outputs]

        # It would use bfloat16 wherever the processor has it.
        config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32"}
        if setup.device.kind == "opencl":
            self.device, target = setup.device, _gpu(core, setup.device)
        else:
            self.device, target = Device("cpu"), "CPU"
            config |= {
                "NUM_STREAMS": str(setup.callers),
                "INFERENCE_NUM_THREADS": setup.threads * setup.callers,
                "ENABLE_CPU_PINNING": False,  # other work shares the cores
                # Or it keeps kernels for each shape that it meets, and every tile has its own.
                "CPU_RUNTIME_CACHE_CAPACITY": "0",
            }

        def requests_for(model: Any) -> ObjectPool[Any]:
            compiled = core.compile_model(model, target, config)
            return ObjectPool(compiled.create_infer_request, compiled.create_infer_request())

        self._requests, self._is_paddle = requests_for(model), form.format is Format.PADDLE
        self._declared = [tensor.shape for tensor in self.inputs]
        self._resized = lru_cache(_SIZES_KEPT)(
            lambda *sizes: requests_for(_read_paddle(form, sizes))
        )

    def run(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        requests = self._requests
        if self._is_paddle:
            shapes = list(map(_fitted, self._declared, [array.shape for array in arrays]))
            requests = requests if shapes == self._declared else self._resized(*shapes)
        request = requests.take()
        feeds = dict(enumerate(arrays))  # a list takes it twice as long to sort out
        outputs: Sequence[np.ndarray] = request.infer(feeds, share_inputs=True).to_tuple()
        requests.give_back(request)
        return outputs


@cache
def _core() -> Any:
    """The one OpenVINO core of the process.

    Each core sets a stack for signals. If two are freed out of order, the next signal crashes.
    """
    return openvino.Core()


def _gpu(core: Any, device: Device) -> str:
    gpus: list[str] = [name for name in core.available_devices if name.startswith("GPU")]
    if device.index >= len(gpus):
        raise RefusalError(
            f"device {device} is not there: openvino sees {len(gpus)} GPUs. "
            "Install Intel's OpenCL driver, or use the CPU."
        )
    return gpus[device.index]


def _read_paddle(form: Form, shapes: Sequence[Shape]) -> Any:
    """Convert a Paddle model.

    Conversion fits pooling windows to the sizes, so reshaping it later gives wrong answers.
    """
    frontend = FrontEndManager().load_by_framework("paddle")
    program = frontend.load(str(form.file))
    for place, shape in zip(program.get_inputs(), shapes, strict=True):
        lengths = [-1 if length is None else length for length in shape]
        program.set_partial_shape(place, openvino.PartialShape(lengths))
    return frontend.convert(program)


def _fitted(declared: Shape | None, actual: Shape) -> Shape:
    """The `actual` shape, with the axes that were declared open left open."""
    pairs = zip(declared or [None] * len(actual), actual, strict=True)
    return tuple(None if length is None else given for length, given in pairs)


def _tensor(port: Any) -> Tensor:
    shape, dtype = port.partial_shape, port.element_type.to_dtype()
    known = shape.rank.is_static
    lengths = tuple(d.get_length() if d.is_static else None for d in shape) if known else None
    name = port.any_name if port.names else ""
    return Tensor(name, lengths, "object" if dtype.kind in "US" else dtype.name)
