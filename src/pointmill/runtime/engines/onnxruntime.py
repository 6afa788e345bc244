"""ONNX Runtime, on the CPU or through its CUDA provider."""

import os
from pathlib import Path
from typing import Any

from pointmill.errors import ModelError
from pointmill.runtime.bundle import RESTORE, Arrays
from pointmill.runtime.device import Device

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ERRORS_ONLY = 3


class OnnxRuntime:
    def __init__(self, graph: Path, device: Device, threads: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _ERRORS_ONLY
        options.enable_mem_pattern = False  # it would keep a plan for every size of input

        providers: list[Any] = [_CPU]
        if device.kind != "cpu" and _CUDA in onnxruntime.get_available_providers():
            onnxruntime.preload_dlls()  # finds CUDA libraries that pip installed
            # TF32 would round coordinates to about a thousandth of a tile.
            providers.insert(0, (_CUDA, {"device_id": device.index, "use_tf32": 0}))
        elif device.kind == "cuda":
            raise ModelError(
                f"Device {device} needs onnxruntime's CUDA build. Run `pip uninstall onnxruntime` "
                "and `pip install onnxruntime-gpu`, or use --device cpu."
            )
        try:
            self._session = onnxruntime.InferenceSession(graph.read_bytes(), options, providers)
        except Exception as error:  # its errors share no base class
            raise ModelError(f"{graph}: onnxruntime cannot load it ({error}). {RESTORE}") from error
        self._session.disable_fallback()

        on_gpu = _CUDA in self._session.get_providers()
        if device.kind == "cuda" and not on_gpu:
            raise ModelError(
                f"onnxruntime could not start on {device}. Check that the GPU, its driver, CUDA "
                "and cuDNN are there, or use --device cpu."
            )
        self.device = Device("cuda", device.index) if on_gpu else Device("cpu")
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self._outputs, self._session.run(None, dict(inputs)), strict=True))
