"""What a segmentation network is built from, and the head that most of them end in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pointmill.networks.int8 import rows_of
from pointmill.networks.layers import added, normed


@dataclass(frozen=True)
class NetworkConfig:
    """The sizes that a network is built with, as `Network(cfg, **options)`.

    The tuples have one entry for each level, the finest first.
    """

    point_features: int  # the columns of `inputs["points"]`
    voxel_features: tuple[int, ...]  # those of `inputs["features0"]` and so on
    classes: int
    widths: tuple[int, ...]
    blocks: tuple[int, ...]
    neighbours: int
    head_width: int
    outputs: tuple[str, ...] = ()  # beside the logits


class PointHead(nn.Module):
    """The head that gives each point its logits, from its voxel's features and its own.

    If `cfg.outputs` has `offsets`, it gives a dict of the logits and those.
    """

    def __init__(self, cfg: NetworkConfig, voxel_width: int) -> None:
        super().__init__()
        width = cfg.head_width
        self.from_voxel = normed(voxel_width, width)
        self.from_point = nn.Linear(cfg.point_features, width, bias=False)
        self.hidden = nn.Sequential(
            nn.ReLU(inplace=True), nn.Linear(width, width), nn.ReLU(inplace=True)
        )
        self.classes = nn.Linear(width, cfg.classes)
        self.offsets = None
        if "offsets" in cfg.outputs:
            hidden = normed(voxel_width, 2 * width), nn.ReLU(True)
            self.offsets = nn.Sequential(*hidden, nn.Linear(2 * width, 3, bias=False))

    def forward(self, voxels: Tensor, inputs: Mapping[str, Tensor]) -> Any:
        context = rows_of(self.from_voxel(voxels), inputs["voxel"])
        logits = self.classes(self.hidden(added(context, self.from_point, inputs["points"])))
        if self.offsets is None:
            return logits
        return {"logits": logits, "offsets": rows_of(self.offsets(voxels), inputs["voxel"])}
