"""From points in pillars to a map of features, as in PointPillars and SECOND."""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn

from pointmill.detection.config import Detector
from pointmill.detection.features import POINT_FEATURES
from pointmill.networks.gather import gather_max
from pointmill.networks.layers import normed


def activated(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels)), nn.ReLU(True))


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return activated(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False))


class PillarEncoder(nn.Module):
    """Encodes the points of each pillar as one vector.

    A layer before the last gives half its width; the maximum over the pillar is the rest.
    """

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        halves = [width // 2 for width in widths[:-1]]
        inputs = [POINT_FEATURES, *(2 * half for half in halves)]
        self.layers = nn.ModuleList(map(normed, inputs, [*halves, widths[-1]]))

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x, (*inner, last) = inputs["points"], self.layers
        for layer in inner:
            x = layer(x).relu()
            pooled = gather_max(x, inputs["members"]).index_select(0, inputs["pillar"].long())
            x = torch.cat([x, pooled], dim=1)
        pillars = nn.functional.pad(gather_max(last(x).relu(), inputs["members"]), (0, 0, 1, 0))
        return nn.functional.embedding(inputs["canvas"], pillars, 0).permute(0, 3, 1, 2)


class Backbone(nn.Module):
    """The 2D backbone and its neck.

    Each level is brought to the head's stride, and all are stacked.
    """

    def __init__(self, size: Detector) -> None:
        super().__init__()
        self.encoder, self.width = PillarEncoder(size.encoder), sum(size.neck)
        self.levels, self.neck = nn.ModuleList(), nn.ModuleList()
        for level, (before, width) in enumerate(pairwise([size.encoder[-1], *size.widths])):
            blocks = (convolution(width, width) for _ in range(size.blocks[level]))
            first = convolution(before, width, size.strides[level])
            self.levels.append(nn.Sequential(first, *blocks))
            fine, coarse = sorted([size.scales[level], size.output_stride])
            kind = nn.ConvTranspose2d if size.scales[level] > size.output_stride else nn.Conv2d
            step = coarse // fine
            self.neck.append(activated(kind(width, size.neck[level], step, step, bias=False)))

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x, maps = self.encoder(inputs), []
        for level, neck in zip(self.levels, self.neck, strict=True):
            maps.append(neck(x := level(x)))
        return torch.cat(maps, dim=1)
