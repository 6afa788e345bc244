"""The engines, with the formats and devices that each takes."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from pointmill import __version__
from pointmill.errors import ModelError
from pointmill.runtime.engines.protocol import Engine, Setup
from pointmill.runtime.engines.quiet import quietly
from pointmill.runtime.forms import PADDLE_FORMATS, Form, Format

AUTO = "auto"

_opening = threading.RLock()


@dataclass(frozen=True)
class Row:
    name: str  # also that of its extra
    home: str  # module:class, in this package
    formats: tuple[Format, ...]
    module: str | None  # the library that it needs
    packages: tuple[str, ...] = ()  # those that may provide it
    devices: tuple[str, ...] = ("cpu",)
    start_up: float = 1.0  # rough seconds to import it and load a model, until they are measured

    @property
    def installed(self) -> bool:
        return self.module is None or find_spec(self.module) is not None

    @property
    def version(self) -> str:
        for package in self.packages:
            with suppress(PackageNotFoundError):
                return version(package)
        return "unknown" if self.module else __version__

    def open(self, form: Form, setup: Setup) -> Engine:
        module, _, name = self.home.partition(":")
        with _opening, quietly():
            engine: Engine = getattr(import_module(f"{__package__}.{module}"), name)(form, setup)
        return engine


_GPU = ("cpu", "cuda")
_ORT = "onnxruntime", ("onnxruntime-gpu", "onnxruntime")
_PADDLE = "paddle", ("paddlepaddle-gpu", "paddlepaddle")
_TENSORFLOW = "tensorflow", ("tensorflow", "tensorflow-cpu")
_OPENVINO = "openvino", ("openvino",), ("cpu", "opencl")
_CONVERTIBLE = Format.ONNX, Format.OPENVINO, Format.PADDLE, Format.SAVED_MODEL, Format.TFLITE
_TREES = Format.XGBOOST, Format.LIGHTGBM

# The first that is installed and takes a format is its default.
ENGINES = (
    Row("onnxruntime", "onnxruntime:OnnxRuntime", (Format.ONNX,), *_ORT, _GPU),
    Row("paddle", "paddle:Paddle", PADDLE_FORMATS, *_PADDLE, _GPU, 3),
    Row("tensorflow", "tensorflow:TensorFlow", (Format.SAVED_MODEL,), *_TENSORFLOW, _GPU, 5),
    Row("litert", "litert:LiteRT", (Format.TFLITE,), "ai_edge_litert", ("ai-edge-litert",)),
    Row("openvino", "openvino:OpenVINO", _CONVERTIBLE, *_OPENVINO),
    Row("tensorrt", "onnxruntime:TensorRT", (Format.ONNX,), *_ORT, ("cuda",), 60),
    Row("tvm", "tvm.graph:GraphExecutor", (Format.TVM_GRAPH,), None),
    Row("tvm", "tvm.relax:Relax", (Format.TVM_RELAX,), "tvm", ("apache-tvm",)),
    Row("treelite", "treelite:Trees", _TREES, "treelite", ("treelite",)),
    Row("treelite", "treelite:CompiledTrees", (Format.COMPILED_TREES,), "tl2cgen", ("tl2cgen",)),
)
_OTHER_NAMES = {"onnx_runtime": "onnxruntime", "paddle_infer": "paddle", "tflite": "litert"}


def engine_name(text: object) -> str:
    """Ours, for one of ours or of PaddleX's, in any letter case."""
    name = str(text or AUTO).strip().lower()
    known = [AUTO, *dict.fromkeys(row.name for row in ENGINES)]
    if (name := _OTHER_NAMES.get(name, name)) not in known:
        raise ModelError(f"Unknown engine {text!r}. Use one of: {', '.join(known)}.")
    return name


def installed_engines() -> set[str]:
    return {row.name for row in ENGINES if row.installed}
