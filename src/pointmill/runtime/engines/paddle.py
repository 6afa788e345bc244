"""Paddle Inference, for `.pdmodel` files and for the JSON that Paddle 3 writes."""

import math
import struct
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base.data_feeder import convert_dtype
from paddle.base.proto.framework_pb2 import VarType

from pointmill.runtime.engines.protocol import RefusalError, Setup, cuda_or_cpu, require_trust
from pointmill.runtime.engines.quiet import STDOUT, muted
from pointmill.runtime.forms import Form, Format
from pointmill.runtime.limits import GRAPH_BYTES, parse_json, read_bytes
from pointmill.runtime.tensors import Tensor, shape_of

_BEYOND_ARITHMETIC = {"save", "save_combine", "load", "load_combine", "py_func"}
_PRINTING = {"mean", "reduce_mean"}  # on their first run, a line that would spoil --json
_JSON_KINDS = {"f": "float", "i": "int", "ui": "uint"}
_SHAPES_KEPT = 10  # by oneDNN, which would keep kernels for every size of input
_FIRST_GPU_MEGABYTES = 100

_TENSOR_START = struct.Struct("<4xQ4xi")  # its levels of offsets, and the size of its description

Program = tuple[dict[str, Tensor], set[str]]  # the inputs and outputs by name, and the operators


class Paddle:
    """The Paddle Inference engine."""

    def __init__(self, form: Form, setup: Setup) -> None:
        paddle.disable_signal_handler()  # it would take over SIGTERM
        is_json = form.format is Format.PADDLE_JSON
        content = read_bytes(form.file, GRAPH_BYTES) if is_json else form.file.read_bytes()
        tensors, operators = _read_json(content) if is_json else _read_protobuf(content)
        if unsafe := operators & _BEYOND_ARITHMETIC:
            require_trust(setup, f"it has {', '.join(sorted(unsafe))}, which can touch your files")

        assert form.params
        if not _is_whole(form.params):
            raise RefusalError(f"{form.params.name} is cut short. Copy it again.")

        config = paddle.inference.Config(str(form.file), str(form.params))
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(setup.threads)
        config.set_mkldnn_cache_capacity(_SHAPES_KEPT)
        new_ir = setup.options.get("paddle", {}).get("enable_new_ir", is_json)
        if is_json and not new_ir:
            raise RefusalError("a JSON model needs Paddle's new IR. Leave out enable_new_ir.")
        config.enable_new_ir(new_ir)
        config.enable_new_executor(new_ir)
        gpus = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
        self.device = cuda_or_cpu(setup.device, gpus, "paddle", "paddlepaddle-gpu")
        if self.device.kind == "cuda":
            config.enable_use_gpu(_FIRST_GPU_MEGABYTES, self.device.index)

        self._predictor = paddle.inference.create_predictor(config)
        self._lock = threading.Lock()
        self._will_print = new_ir and bool(operators & _PRINTING)
        self.inputs = [tensors[name] for name in self._predictor.get_input_names()]
        self.outputs = [tensors[name] for name in self._predictor.get_output_names()]
        self._feeds = [self._predictor.get_input_handle(tensor.name) for tensor in self.inputs]

    def run(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        with self._lock:
            for feed, array in zip(self._feeds, arrays, strict=True):
                feed.copy_from_cpu(array)
            with muted(STDOUT) if self._will_print else nullcontext():
                self._predictor.run()
            self._will_print = False
            return [self._predictor.get_output_handle(t.name).copy_to_cpu() for t in self.outputs]


def _is_whole(params: Path) -> bool:
    """Whether a file of weights is complete.

    Paddle fills the end of the last tensor with whatever is in memory.
    """
    core, size = paddle.base.core, params.stat().st_size
    with params.open("rb") as stream:
        while len(start := stream.read(_TENSOR_START.size)) == _TENSOR_START.size:
            levels, length = _TENSOR_START.unpack(start)
            if levels:  # not a plain weight
                return True
            tensor = VarType.TensorDesc.FromString(stream.read(length))
            width = core.size_of_dtype(core.VarDesc.VarType(tensor.data_type))
            if stream.seek(math.prod(tensor.dims) * width, 1) > size:
                return False
    return not start


def _read_protobuf(content: bytes) -> Program:
    program = paddle.base.core.ProgramDesc(content)
    blocks = [program.block(number) for number in range(program.num_blocks())]
    tensors = {}
    for name in [*program.get_feed_target_names(), *program.get_fetch_target_names()]:
        variable = blocks[0].find_var(name.encode())
        tensors[name] = Tensor(name, shape_of(variable.shape()), convert_dtype(variable.dtype()))
    return tensors, {block.op(n).type() for block in blocks for n in range(block.op_size())}


def _read_json(content: bytes) -> Program:
    """Read a graph in Paddle's JSON format.

    Every operator and type is an object whose `#` is `dialect.name`.
    """
    operators, tensors = set(), {}

    def note(node: dict[str, Any]) -> dict[str, Any]:
        operators.add(kind := str(node.get("#")).partition(".")[2])
        if kind in ("data", "feed", "fetch"):
            name = next(item["AT"]["D"] for item in node["A"] if item["N"] == "name")
            element, lengths, *_ = node["O"][0]["TT"]["D"]
            code = element["#"].removeprefix("0.t_")  # such as f32, or bool
            letters = code.rstrip("0123456789")
            dtype = _JSON_KINDS.get(letters, letters) + code[len(letters) :]
            tensors[name] = Tensor(name, shape_of(lengths), dtype)
        return node

    parse_json(content, object_hook=note)
    return tensors, operators
