"""Linear layers with BatchNorm, and the folding of BatchNorm once training is over."""

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval


def normed(inputs: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    """A linear layer followed by BatchNorm, whose scale starts at `gain`."""
    norm = nn.BatchNorm1d(outputs)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), norm)


def added(base: torch.Tensor, layer: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """`base + layer(x)`, for a layer with no bias; in one operation if it is a plain one."""
    return base.addmm(x, layer.weight.T) if isinstance(layer, nn.Linear) else base + layer(x)


def freeze_norms(module: nn.Module) -> None:
    """Make each BatchNorm keep the statistics that it has, while the rest trains."""
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()


class _Affine(nn.Module):
    """A frozen BatchNorm. Engines run these two operations faster than theirs on N x C."""

    def __init__(self, norm: nn.BatchNorm1d) -> None:
        super().__init__()
        shift, one = norm(torch.arange(2.0)[:, None].expand(2, norm.num_features))
        self.scale = nn.Parameter((one - shift).detach())
        self.shift = nn.Parameter(shift.detach().clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim == 3:  # N x C x L
            return x * self.scale[:, None] + self.shift[:, None]
        return x * self.scale + self.shift


def fold_norms(module: nn.Module) -> nn.Module:
    """Fold each BatchNorm into the layer before it, in place. It needs evaluation mode."""
    match list(module) if type(module) is nn.Sequential else module:
        case [nn.Linear() as linear, nn.BatchNorm1d(affine=True, track_running_stats=True) as norm]:
            if linear.out_features == norm.num_features:
                return fuse_linear_bn_eval(linear, norm)
        case [
            nn.Conv2d() | nn.ConvTranspose2d() as layer,
            nn.BatchNorm2d(track_running_stats=True) as statistics,
        ]:
            return fuse_conv_bn_eval(layer, statistics, isinstance(layer, nn.ConvTranspose2d))
        case nn.BatchNorm1d(track_running_stats=True) as norm if type(norm) is nn.BatchNorm1d:
            return _Affine(norm)
    for name, child in module.named_children():
        setattr(module, name, fold_norms(child))
    return module
