"""From a trained network to an ONNX graph that takes inputs of any length."""

import copy
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from onnxscript.ir.passes.common import RemoveUnusedNodesPass

from pointmill.networks.int8 import freeze
from pointmill.networks.layers import fold_norms
from pointmill.networks.network import TaskNetwork, tensors_of
from pointmill.runtime.tensors import Arrays, Tensor

_OPSET = 18
_MOVES = (  # operators whose output has only values of their input
    *("DepthToSpace", "Reshape", "Squeeze", "Transpose", "Unsqueeze"),
    *("Gather", "MaxPool", "Pad", "ReduceMax"),
)


def write_graph(
    network: TaskNetwork, example: Arrays, inputs: Sequence[Tensor], path: Path
) -> None:
    """Export the network to an ONNX file.

    `inputs` say which axes are free. In the example, those must be longer than 1.
    """
    folded = fold_norms(copy.deepcopy(network).eval()).requires_grad_(False)
    freeze(folded, tensors_of(example))
    free_axes = {
        t.name: {axis: torch.export.Dim.DYNAMIC for axis, n in enumerate(t.shape or ()) if not n}
        for t in inputs
    }
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):  # they narrate every pass
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            folded,
            kwargs={"inputs": tensors_of(example)},
            input_names=list(example),
            output_names=list(network.outputs),
            dynamic_shapes={"inputs": free_axes},
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    _round_early(program.model.graph)
    RemoveUnusedNodesPass()(program.model)
    _shorten_names(program.model.graph)
    program.save(path, external_data=False)


def _round_early(graph: Any) -> None:
    """Move each QuantizeLinear before the gathers and maxima that feed it.

    Rounding keeps order, so it can go before a gather or a maximum, which then moves bytes.

    OpenVINO also miscomputes a maximum that is rounded straight afterwards.
    """
    for rounding in [node for node in graph if node.op_type == "QuantizeLinear"]:
        source = result = rounding.inputs[0]
        first = None
        while (node := source.producer()) and node.op_type in _MOVES and len(source.uses()) == 1:
            first, source = node, node.inputs[0]
            if node.op_type == "Pad":  # with zeros, which now have a level
                node.resize_inputs(3)
                node.replace_input_with(2, rounding.inputs[2])
        if first is None:
            continue
        for user, slot in list(rounding.outputs[0].uses()):
            user.replace_input_with(slot, result)
        if node and node.op_type == "DequantizeLinear" and node.inputs[1:] == rounding.inputs[1:]:
            first.replace_input_with(0, node.inputs[0])  # it has those levels already
            graph.remove(rounding, safe=True)
        else:
            rounding.replace_input_with(0, source)
            first.replace_input_with(0, rounding.outputs[0])
            graph.remove(rounding)
            graph.insert_before(first, rounding)


def _shorten_names(graph: Any) -> None:
    """Shorten the names of inner values, and drop their shapes.

    Names and shapes are a large part of a small int8 graph, and engines need neither.
    """
    inner = [value for node in graph for value in node.outputs if not value.is_graph_output()]
    for number, value in enumerate([*graph.initializers.values(), *inner]):
        value.name = f"_{number:x}"
        value.metadata_props.clear()
    for value in inner:
        value.type = value.shape = None
    for node in graph:
        node.name = None
