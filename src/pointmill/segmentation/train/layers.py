"""What the segmentation networks share."""

from collections.abc import Mapping

from torch import Tensor, nn

from pointmill.networks.int8 import rows_of
from pointmill.networks.layers import normed
from pointmill.networks.network import TaskNetwork
from pointmill.segmentation.features import OUTPUT, feature_widths
from pointmill.segmentation.spec import SegmentationSpec


def added(base: Tensor, layer: nn.Module, x: Tensor) -> Tensor:
    """`base + layer(x)`, for a layer with no bias; in one operation if it is a plain one."""
    return base.addmm(x, layer.weight.T) if isinstance(layer, nn.Linear) else base + layer(x)


class PointHead(nn.Module):
    """The head that gives each point its logits, from its voxel's features and its own."""

    def __init__(self, spec: SegmentationSpec, voxel_width: int) -> None:
        super().__init__()
        width = spec.network.head_width
        self.from_voxel = normed(voxel_width, width)
        self.from_point = nn.Linear(feature_widths(spec)[0], width, bias=False)
        self.hidden = nn.Sequential(
            nn.ReLU(inplace=True), nn.Linear(width, width), nn.ReLU(inplace=True)
        )
        self.classes = nn.Linear(width, len(spec.classes))

    def forward(self, voxels: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        context = rows_of(self.from_voxel(voxels), inputs["voxel"])
        return self.classes(self.hidden(added(context, self.from_point, inputs["points"])))


class Segmenter(TaskNetwork):
    """The base of segmentation networks: from `features.network_inputs` to N x classes logits."""

    outputs = (OUTPUT,)
    spec: SegmentationSpec
    head: PointHead

    def discrepancy(self, found: Tensor, expected: Tensor) -> Tensor:
        logs = found.float().log_softmax(dim=1), expected.float().log_softmax(dim=1)
        return nn.functional.kl_div(*logs, reduction="batchmean", log_target=True)
