"""OpenVINO, on the CPU or on an Intel GPU."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import openvino

from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import RefusalError, Setup, Spares
from pointmill.runtime.forms import Form, Format
from pointmill.runtime.tensors import Tensor


class OpenVINO:
    def __init__(self, form: Form, setup: Setup) -> None:
        core = openvino.Core()
        graph = form.file.parent if form.format is Format.SAVED_MODEL else form.file
        weights = [form.params] if form.format is Format.OPENVINO else []
        model = core.read_model(graph, *weights)
        if not model.inputs:
            raise RefusalError("openvino finds no inputs in it.")
        self.inputs = [_tensor(port) for port in model.inputs]
        self.outputs = [_tensor(port) for port in model.outputs]
        if form.format is Format.PADDLE:
            _open_image_sizes(model)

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
            }
        compiled = core.compile_model(model, target, config)
        self._requests = Spares(compiled.create_infer_request, compiled.create_infer_request())

    def run(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        request = self._requests.take()
        outputs: Sequence[np.ndarray] = request.infer(arrays, share_inputs=True).to_tuple()
        self._requests.give_back(request)
        return outputs


def _gpu(core: Any, device: Device) -> str:
    gpus: list[str] = [name for name in core.available_devices if name.startswith("GPU")]
    if device.index >= len(gpus):
        raise RefusalError(
            f"device {device} is not there: openvino sees {len(gpus)} GPUs. "
            "Install Intel's OpenCL driver, or use the CPU."
        )
    return gpus[device.index]


def _open_image_sizes(model: Any) -> None:
    """As Paddle itself does. A network that needs its one size keeps it."""
    shapes = {number: list(port.partial_shape) for number, port in enumerate(model.inputs)}
    any_size = [openvino.Dimension()] * 2
    images = {n: openvino.PartialShape(s[:2] + any_size) for n, s in shapes.items() if len(s) == 4}
    with suppress(RuntimeError):
        model.reshape(images)


def _tensor(port: Any) -> Tensor:
    shape, dtype = port.partial_shape, port.element_type.to_dtype()
    known = shape.rank.is_static
    lengths = tuple(d.get_length() if d.is_static else None for d in shape) if known else None
    name = port.any_name if port.names else ""
    return Tensor(name, lengths, "object" if dtype.kind in "US" else dtype.name)
