"""From a trained network to an ONNX graph that takes inputs of any length."""

import copy
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_linear_bn_eval

_OPSET = 18


def write_graph(network: nn.Module, example: Mapping[str, Tensor], output: str, path: Path) -> None:
    """The network takes `inputs`, a mapping of tensors whose first axes are free."""
    folded = _fold_norms(copy.deepcopy(network).eval())
    free_axes = {name: {0: torch.export.Dim.DYNAMIC} for name in example}
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):  # they narrate every pass
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            folded,
            kwargs={"inputs": dict(example)},
            input_names=list(example),
            output_names=[output],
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

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


def _fold_norms(module: nn.Module) -> nn.Module:
    match list(module) if isinstance(module, nn.Sequential) else module:
        case [nn.Linear() as linear, nn.BatchNorm1d() as norm]:
            return fuse_linear_bn_eval(linear, norm)
        case nn.BatchNorm1d() as norm:
            return _Affine(norm)
    for name, child in module.named_children():
        setattr(module, name, _fold_norms(child))
    return module
