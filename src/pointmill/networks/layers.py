"""What the segmentation networks share."""

from collections.abc import Mapping

from torch import Tensor, nn

from pointmill.networks.network import Net
from pointmill.tasks.segmentation.inputs import OUTPUT, feature_widths
from pointmill.tasks.segmentation.spec import SegmentationSpec


def normed(inputs: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    norm = nn.BatchNorm1d(outputs)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), norm)


class PointHead(nn.Module):
    """Logits for each point, from its voxel's features and its own."""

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
        context = self.from_voxel(voxels).index_select(0, inputs["voxel"].long())
        return self.classes(self.hidden(context.addmm(inputs["points"], self.from_point.weight.T)))


class Segmenter(Net):
    """Takes the arrays of `tasks.segmentation.inputs`, and gives N x classes logits."""

    outputs = (OUTPUT,)
    spec: SegmentationSpec
    head: PointHead
