"""The default segmentation network: a U-Net over voxels, then a small head for each point.

Its aggregation follows DeLA (Chen et al., "Decoupled Local Aggregation for Point Cloud Learning"):
points are projected first, and only a maximum runs over neighbours.
"""

from collections.abc import Mapping
from itertools import pairwise

from torch import Tensor, nn

from pointmill.config.experiment import Network
from pointmill.networks.gather import gather_max
from pointmill.tasks.segmentation.inputs import feature_widths
from pointmill.tasks.segmentation.spec import SegmentationSpec


def _normed(inputs: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    norm = nn.BatchNorm1d(outputs)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), norm)


class Block(nn.Module):
    """Mixes neighbours, then channels. The first block of a level also reads positions."""

    def __init__(self, width: int, first: bool) -> None:
        super().__init__()
        self.project = nn.Linear(width, width, bias=False)
        self.place = nn.Linear(3, width, bias=False) if first else None
        self.norm = nn.BatchNorm1d(width)
        nn.init.constant_(self.norm.weight, 0.5)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(inplace=True), _normed(2 * width, width, 0.5)
        )

    def forward(self, x: Tensor, xyz: Tensor, neighbours: Tensor) -> Tensor:
        y = self.project(x)
        if self.place is not None:
            y = y.addmm(xyz, self.place.weight.T)  # the subtraction leaves only offsets
        x = x + self.norm(gather_max(y, neighbours) - y)
        return x + self.mlp(x)


class DeLA(nn.Module):
    """Takes the arrays of `tasks.segmentation.inputs`, and gives N x classes logits."""

    def __init__(self, spec: SegmentationSpec, settings: Network) -> None:
        super().__init__()
        widths, head = settings.widths, settings.head_width
        point_width, level_widths = feature_widths(spec)
        self.embed = nn.ModuleList(map(_normed, level_widths, widths))
        self.levels = nn.ModuleList(
            nn.ModuleList(Block(width, first=not block) for block in range(blocks))
            for width, blocks in zip(widths, settings.blocks, strict=True)
        )
        self.down = nn.ModuleList(_normed(fine, coarse) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(_normed(coarse, fine) for fine, coarse in pairwise(widths))
        self.from_voxel = _normed(widths[0], head)
        self.from_point = nn.Linear(point_width, head, bias=False)
        self.head = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Linear(head, head),
            nn.ReLU(inplace=True),
            nn.Linear(head, len(spec.classes)),
        )

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        skips: list[Tensor] = []
        for level, blocks in enumerate(self.levels):
            x = self.embed[level](inputs[f"features{level}"])
            if level:
                x = x + self.down[level - 1](gather_max(skips[-1], inputs[f"children{level}"]))
            x = x.relu()
            for block in blocks.children():
                x = block(x, inputs[f"xyz{level}"], inputs[f"neighbours{level}"])
            skips.append(x)
        for level in range(len(skips) - 1, 0, -1):
            above = self.up[level - 1](x).index_select(0, inputs[f"parent{level}"].long())
            x = (skips[level - 1] + above).relu()
        context = self.from_voxel(x).index_select(0, inputs["voxel"].long())
        return self.head(context.addmm(inputs["points"], self.from_point.weight.T))
