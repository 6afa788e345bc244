"""ONNX Runtime, on the CPU or through its CUDA and TensorRT providers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime

from pointmill.cache import cache_root, private_folder
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import RefusalError, Setup
from pointmill.runtime.forms import Form
from pointmill.runtime.tensors import Tensor, shape_of

_CPU, _CUDA, _TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
_FATAL_ONLY = 4  # other failures are raised too
_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


class OnnxRuntime:
    """The ONNX Runtime engine, on the CPU or on CUDA."""

    def __init__(self, form: Form, setup: Setup) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = setup.threads
        options.log_severity_level = _FATAL_ONLY
        options.enable_mem_pattern = False  # it would keep a plan for every size of input

        providers = self._gpu_providers(setup.device)
        session = onnxruntime.InferenceSession(form.file, options, [*providers, _CPU])
        session.disable_fallback()
        on_gpu = bool(providers) and providers[0][0] in session.get_providers()
        if not on_gpu and (setup.device.kind == "cuda" or len(providers) > 1):
            raise RefusalError(
                f"onnxruntime could not start its {providers[0][0]} on {setup.device}. Check "
                "that the GPU, its driver and NVIDIA's libraries are there, or use --device cpu."
            )
        self.device = Device("cuda", setup.device.index) if on_gpu else Device("cpu")
        self.inputs = list(map(_tensor, session.get_inputs()))
        self.outputs = list(map(_tensor, session.get_outputs()))
        self._session, self._names = session, [tensor.name for tensor in self.inputs]
        self._wanted = [tensor.name for tensor in self.outputs]
        self._only_tensors = all(port.type.startswith("tensor") for port in session.get_outputs())

    def run(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        outputs = self._session.run(self._wanted, dict(zip(self._names, arrays, strict=True)))
        if self._only_tensors:
            return outputs
        return [o if isinstance(o, np.ndarray) else np.fromiter(o, object) for o in outputs]

    def _gpu_providers(self, device: Device) -> list[tuple[str, dict[str, Any]]]:
        if device.kind != "cpu" and _CUDA in onnxruntime.get_available_providers():
            onnxruntime.preload_dlls()  # finds CUDA libraries that pip installed
            # TF32 would round coordinates to about a thousandth of a tile.
            return [(_CUDA, {"device_id": device.index, "use_tf32": 0})]
        if device.kind == "cuda":
            raise RefusalError(
                f"device {device} needs onnxruntime's CUDA build. Run `pip uninstall onnxruntime` "
                "and `pip install onnxruntime-gpu`, or use --device cpu."
            )
        return []


class TensorRT(OnnxRuntime):
    """ONNX Runtime with its TensorRT provider.

    Operators that TensorRT lacks run on the CUDA provider.
    """

    def _gpu_providers(self, device: Device) -> list[tuple[str, dict[str, Any]]]:
        if _TENSORRT not in onnxruntime.get_available_providers():
            raise RefusalError(
                "tensorrt needs a GPU, TensorRT, and onnxruntime-gpu in place of onnxruntime. "
                "Install them, or choose another engine."
            )
        settings = {}
        if plans := private_folder(cache_root() / "tensorrt"):
            settings = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(plans)}
        cuda = super()._gpu_providers(Device("cuda", device.index))
        return [(_TENSORRT, {"device_id": device.index, **settings}), *cuda]


def _tensor(port: Any) -> Tensor:
    """Describe an input or output.

    ONNX Runtime reports a scalar and an unknown shape alike. Sequences and maps count as objects.
    """
    kind, _, element = port.type.rstrip(")").partition("(")
    dtype = _DTYPES.get(element, element) if kind == "tensor" else "object"
    return Tensor(port.name, shape_of(port.shape) if port.shape else None, dtype)
