"""From a trained network to an ONNX graph that takes inputs of any length."""

import copy
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from pointmill.networks.network import Net, tensors_of
from pointmill.runtime.tensors import Arrays, Tensor

_OPSET = 18


def write_graph(network: Net, example: Arrays, inputs: Sequence[Tensor], path: Path) -> None:
    """`inputs` say which axes are free. In the example, those must be longer than 1."""
    folded = _fold_norms(copy.deepcopy(network).eval()).requires_grad_(False)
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
    program.save(path, external_data=False)


class _Affine(nn.Module):
    """A settled BatchNorm. Engines run these two operations faster than theirs on N x C."""

    def __init__(self, norm: nn.BatchNorm1d) -> None:
        super().__init__()
        shift, one = norm(torch.arange(2.0)[:, None].expand(2, norm.num_features))
        self.scale, self.shift = nn.Parameter(one - shift), nn.Parameter(shift.clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale + self.shift


def _fold_norms(module: nn.Module) -> nn.Module:
    match list(module) if isinstance(module, nn.Sequential) else module:
        case [nn.Linear() as linear, nn.BatchNorm1d() as norm]:
            return fuse_linear_bn_eval(linear, norm)
        case [nn.Conv2d() | nn.ConvTranspose2d() as layer, nn.BatchNorm2d() as statistics]:
            return fuse_conv_bn_eval(layer, statistics, isinstance(layer, nn.ConvTranspose2d))
        case nn.BatchNorm1d() as norm:
            return _Affine(norm)
    for name, child in module.named_children():
        setattr(module, name, _fold_norms(child))
    return module
