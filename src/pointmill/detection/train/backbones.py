"""From the points in pillars or voxels to a map of features, as in PointPillars and SECOND."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pointmill.detection.config import Detector
from pointmill.networks.gathering import gather_max, gather_or_zero
from pointmill.networks.int8 import Sum
from pointmill.networks.layers import normed
from pointmill.networks.sparse_conv import SubmanifoldConv


@dataclass(frozen=True)
class DetectorConfig:
    """The sizes that a detector is built with, as `Network(cfg, **options)`."""

    network: Detector  # the settings of that name
    classes: int
    point_features: int  # the columns of `inputs["points"]`
    depth: int  # the columns of `inputs["stacks"]`, with voxels
    scores: int  # the first channels of the maps
    parts: tuple[int, ...]  # all of them, in the groups that may have a branch each

    @property
    def channels(self) -> int:
        return sum(self.parts)


def activated(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels)), nn.ReLU(True))


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return activated(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False))


def _on_canvas(rows: Tensor, canvas: Tensor) -> Tensor:
    return functional.embedding(canvas, functional.pad(rows, (0, 0, 1, 0)), 0).permute(0, 3, 1, 2)


class PillarEncoder(nn.Module):
    """Encodes the points of each pillar as one vector, and gives the map of those.

    A layer before the last gives half its width; the maximum over the pillar is the rest.
    """

    def __init__(self, cfg: DetectorConfig) -> None:
        super().__init__()
        *inner, self.width = cfg.network.encoder
        halves = [width // 2 for width in inner]
        inputs = [cfg.point_features, *(2 * half for half in halves)]
        self.layers = nn.ModuleList(map(normed, inputs, [*halves, self.width]))
        self._lists_members = cfg.network.conventions is None

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x, (*inner, last) = inputs["points"], self.layers
        for layer in inner:
            x = layer(x).relu()
            pooled = self._pooled(x, inputs).index_select(0, inputs["pillar"].long())
            x = torch.cat([x, pooled], dim=1)
        return _on_canvas(self._pooled(last(x).relu(), inputs), inputs["canvas"])

    def _pooled(self, x: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """Where pillars have very unequal numbers of points, `members` has only the first."""
        if self._lists_members:
            return gather_max(x, inputs["members"])
        first = x.index_select(0, inputs["members"][:, 0].long())
        return first.scatter_reduce(0, inputs["pillar"].long()[:, None].expand_as(x), x, "amax")


class _Submanifold(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.norm = SubmanifoldConv(inputs, outputs), nn.BatchNorm1d(outputs)

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        return self.norm(self.conv(x, table))


class _Block(nn.Module):
    """One convolution at the occupied voxels, or two that are added to their input."""

    def __init__(self, width: int, is_residual: bool) -> None:
        super().__init__()
        self.first = _Submanifold(width, width)
        self.second, self.sum = _Submanifold(width, width) if is_residual else None, Sum(relu=True)

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        y: Tensor = self.first(x, table).relu()
        return y if self.second is None else self.sum(x, self.second(y, table))


class VoxelEncoder(nn.Module):
    """SECOND's sparse convolutions (Yan et al., 2018). It stacks what is left of each column."""

    def __init__(self, cfg: DetectorConfig) -> None:
        super().__init__()
        size, widths = cfg.network, cfg.network.voxel_widths
        self.stem, self.width = (
            _Submanifold(cfg.point_features, widths[0]),
            size.voxel_output * cfg.depth,
        )
        self.levels = nn.ModuleList(
            nn.ModuleList(_Block(width, size.residual) for _ in range(blocks))
            for width, blocks in zip(widths, size.voxel_blocks, strict=True)
        )
        steps = [*((27 * a, b) for a, b in pairwise(widths)), (3 * widths[-1], size.voxel_output)]
        self.down = nn.ModuleList(nn.Sequential(normed(*own), nn.ReLU(True)) for own in steps)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x = self.stem(inputs["points"], inputs["kernel_map0"]).relu()
        for level, (blocks, down) in enumerate(zip(self.levels, self.down, strict=True)):
            for block in blocks.children():
                x = block(x, inputs[f"kernel_map{level}"])
            x = down(gather_or_zero(x, inputs[f"down{level}"]).flatten(1))
        return _on_canvas(gather_or_zero(x, inputs["stacks"]).flatten(1), inputs["canvas"])


class BevBackbone(nn.Module):
    """An encoder, the 2D backbone and its neck.

    Each level is brought to the head's stride, and all are stacked.
    """

    def __init__(self, cfg: DetectorConfig) -> None:
        super().__init__()
        size = cfg.network
        self.encoder = VoxelEncoder(cfg) if size.backbone == "voxels" else PillarEncoder(cfg)
        self.width, self.levels, self.neck = sum(size.neck), nn.ModuleList(), nn.ModuleList()
        for level, (before, width) in enumerate(pairwise([self.encoder.width, *size.widths])):
            blocks = (convolution(width, width) for _ in range(size.blocks[level]))
            first = convolution(before, width, size.strides[level])
            self.levels.append(nn.Sequential(first, *blocks))
            fine, coarse = sorted([size.scales[level], size.output_stride])
            kind = nn.ConvTranspose2d if size.scales[level] > size.output_stride else nn.Conv2d
            step = coarse // fine
            self.neck.append(activated(kind(width, size.neck[level], step, step, bias=False)))
        for layer in self.modules():
            if size.conventions and isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.eps = size.conventions.norm_epsilon

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x, maps = self.encoder(inputs), []
        for level, neck in zip(self.levels, self.neck, strict=True):
            maps.append(neck(x := level(x)))
        return torch.cat(maps, dim=1)
