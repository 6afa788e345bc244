"""TensorFlow, for the serving signature of a SavedModel."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from pointmill.runtime.engines.protocol import RefusalError, Setup, cuda_or_cpu, require_trust
from pointmill.runtime.engines.quiet import STDERR, muted
from pointmill.runtime.forms import Form
from pointmill.runtime.tensors import Tensor, shape_of

with muted(STDERR):  # on processors with AVX-512 it announces oneDNN, whatever the log level
    import tensorflow
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

_SERVING, _START = "serving_default", "__saved_model_init_op"
_is_beyond_arithmetic = re.compile(
    r"(?:Read|Write)File|Save(?:V2|Slices)?$|MergeV2Checkpoints|MatchingFiles|ImmutableConst|PrintV2"
    r"|.*(?:PyFunc|Rpc|DataService|Dataset|Reader|Writer)|Debug(?:Identity|NanCount|NumericSummary$)"
).match


class TensorFlow:
    """The engine for SavedModel folders."""

    def __init__(self, form: Form, setup: Setup) -> None:
        graph = _serving_graph(form.file)
        signature = _signature(graph)
        if unsafe := sorted(filter(_is_beyond_arithmetic, set(_operators(graph, signature)))):
            require_trust(setup, f"it has {', '.join(unsafe)}, which can reach files or run code")

        on_cpu, v1 = setup.device.kind == "cpu", tensorflow.compat.v1
        gpus = 0 if on_cpu else len(tensorflow.config.list_physical_devices("GPU"))
        self.device = cuda_or_cpu(setup.device, gpus, "tensorflow", "tensorflow[and-cuda]")
        config = v1.ConfigProto(intra_op_parallelism_threads=setup.threads)
        config.allow_soft_placement = config.gpu_options.allow_growth = True
        if self.device.kind == "cuda":
            config.gpu_options.visible_device_list = str(self.device.index)
        else:
            config.device_count["GPU"] = 0
        tensorflow.get_logger().setLevel("ERROR")
        session = v1.Session(graph=tensorflow.Graph(), config=config)
        with session.graph.as_default():
            v1.saved_model.load(session, graph.meta_info_def.tags, str(form.file.parent))

        self.inputs = _tensors(signature.inputs)
        self.outputs = _tensors(signature.outputs)
        self._call = session.make_callable(
            [signature.outputs[tensor.name].name for tensor in self.outputs],
            [signature.inputs[tensor.name].name for tensor in self.inputs],
        )

    def run(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        return list(map(np.asarray, self._call(*arrays)))


def _serving_graph(path: Path) -> Any:
    if path.with_suffix(".pb").exists():  # TensorFlow reads this one if both are there
        saved = SavedModel.FromString(path.with_suffix(".pb").read_bytes())
    else:
        saved = text_format.Parse(path.read_bytes(), SavedModel())
    graphs = [graph for graph in saved.meta_graphs if "serve" in graph.meta_info_def.tags]
    if not graphs:
        raise RefusalError("it has no graph that is tagged `serve`. Export it again for serving.")
    return min(graphs, key=lambda graph: len(graph.meta_info_def.tags))


def _signature(graph: Any) -> Any:
    names = sorted(set(graph.signature_def) - {_START})
    if _SERVING not in names and len(names) != 1:
        raise RefusalError(
            f"it has no signature {_SERVING} (found: {', '.join(names) or 'none'}). "
            "Export it again with one."
        )
    return graph.signature_def[_SERVING if _SERVING in names else names[0]]


def _operators(graph: Any, signature: Any) -> Iterator[str]:
    """The operators that loading and serving can reach.

    Every model has others, which save it.
    """
    nodes = {node.name: node for node in graph.graph_def.node}
    functions = {f.signature.name: f.node_def for f in graph.graph_def.library.function}
    ends = [*signature.outputs.values(), *graph.signature_def[_START].outputs.values()]
    names = [graph.saver_def.restore_op_name, *(end.name for end in ends)]
    for key in ("saved_model_main_op", "legacy_init_op"):
        names += graph.collection_def[key].node_list.value
    while names:
        name = names.pop().lstrip("^").partition(":")[0]  # from ^node, or node:output
        if (node := nodes.pop(name, None)) is not None:
            names += node.input
            yield from _operators_within(node, functions)


def _operators_within(node: Any, functions: dict[str, Any]) -> Iterator[str]:
    """The operator of a node, and those of the functions that it calls.

    Those functions are taken out of `functions`.
    """
    pending = [node]
    while pending:
        node = pending.pop()
        yield node.op
        called = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in (node.op, *called):
            pending += functions.pop(name, ())


def _tensors(ports: Mapping[str, Any]) -> list[Tensor]:
    return [_tensor(name, ports[name]) for name in sorted(ports)]


def _tensor(name: str, port: Any) -> Tensor:
    shape, dtype = port.tensor_shape, tensorflow.as_dtype(port.dtype).as_numpy_dtype
    lengths = None if shape.unknown_rank else shape_of(axis.size for axis in shape.dim)
    return Tensor(name, lengths, np.dtype(dtype).name)
